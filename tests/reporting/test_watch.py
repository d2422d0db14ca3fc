import json

import pytest
from reporting.made_up import Written, metrics, write_run
from runs import command

from covey.reporting import watch
from covey.run.writer import is_being_written, locked


@pytest.fixture
def growing(tmp_path):
    """A run at step 2 of 4, and the lock that its process would hold."""
    run = write_run(tmp_path / "run", steps=2, config={"train": {"steps": 4}}, evals=[])
    with locked(run.path) as held:
        yield run, held


def on_page(run):
    page = run.path / "report.html"
    return list(Written(page).points("Entropy")), "<body data-refresh" in page.read_text()


def test_the_page_follows_the_run_and_the_watch_ends_with_it(growing, monkeypatch):
    (run, held), seen, versions = growing, [], []

    def wait(_):
        seen.append(on_page(run))
        versions.append((run.path / "report.html").stat().st_mtime_ns)
        if len(seen) > 1:  # nothing happens during the first wait
            with (run.path / "metrics.jsonl").open("a") as log:
                print(json.dumps(metrics(len(seen) + 1)), file=log)
        if len(seen) == 3:
            held.close()

    monkeypatch.setattr(watch, "sleep", wait)
    assert command("report", run.path, "--watch").exit_code == 0
    assert seen == [([1, 2], True), ([1, 2], True), ([1, 2, 3], True)]
    assert versions[0] == versions[1] != versions[2]
    assert on_page(run) == ([1, 2, 3, 4], False)


def test_an_interrupted_watch_leaves_a_page_that_does_not_refresh(growing, monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    monkeypatch.setattr(watch, "sleep", interrupt)
    assert command("report", growing[0].path, "--watch").exit_code == 1
    assert on_page(growing[0]) == ([1, 2], False) and is_being_written(growing[0].path)


def test_a_run_that_was_killed_is_not_waited_for(tmp_path, monkeypatch):
    run = write_run(tmp_path / "run", steps=2, config={"train": {"steps": 4}})
    (run.path / ".lock").touch()
    monkeypatch.setattr(watch, "sleep", pytest.fail)
    assert command("report", run.path, "--watch").exit_code == 0
    assert on_page(run) == ([1, 2], False)
