import json
import random
from itertools import pairwise

import pytest
import runs
from reporting.made_up import Written, gated, group, played, write_run

import covey
from covey.reporting.run_report import write_report


@pytest.fixture
def page(tmp_path):
    def write(name="run", **run):
        write_report([write_run(tmp_path / name, **run)], tmp_path / "page.html")
        return Written(tmp_path / "page.html")

    return write


def marks(written, title="Groups using the critic"):
    return [(mark["x"], mark["up"]) for mark in written.charts[title]["marks"]]


def test_a_trained_run_shows_its_own_critic(tiny_model, tmp_path):
    config = runs.config(tiny_model, algorithm={"preset": "evpo"}, log={"report": True})
    run = covey.train(config, data=runs.ROWS, test=runs.TEST_ROWS, rewards=[runs.coin], out=tmp_path / "run")
    written = Written(run.path / "report.html")
    for title, name, key in [
        ("Explained variance", "", "explained_variance"),
        ("Groups using the critic", "", "gate"),
        ("Advantage variance", "critic", "variance"),
        ("Advantage variance", "mean", "variance_mean_baseline"),
        ("Advantage variance", "chosen", "variance_chosen"),
    ]:
        assert written.points(title, name) == pytest.approx({m["step"]: m[f"critic/{key}"] for m in run.metrics}, 1e-5)
    shown = [response["gate"] for own in written.groups[0] for response in own["responses"]]
    assert shown == [episode["gate"] for episode in run.episodes]
    totals = [response["total"] for own in written.groups[0] for response in own["responses"]]
    assert totals == [episode["rewards"]["coin"] for episode in run.episodes]


def test_the_critics_curves_have_every_switch_marked(page):
    shares = [0.5, 0.25, 0.5, 0.25, 0.5, 0.75, 0.5, 1.0, None, 0.0, 0.5]
    written = page(metrics=[gated(step, share) for step, share in enumerate(shares, 1)])
    for title in ("Explained variance", "Groups using the critic", "Advantage variance"):
        assert marks(written, title) == [(6, True), (10, False)]
    assert list(written.points("Groups using the critic").values()) == shares
    assert [written.points("Advantage variance", name)[1] for name in ("critic", "mean")] == [0.125, 0.25]
    assert (written.points("Turns")[1], written.points("Invalid actions")[1]) == (3.5, 0.125)
    assert written.charts["Groups using the critic"]["percent"] and written.charts["Invalid actions"]["percent"]
    assert "crosses one half 2 times" in written.text
    assert [title for title in written.charts if title.startswith("critic/")] == ["critic/loss"]


def test_without_a_critic_or_turns_nothing_is_said_of_them(page):
    assert not {"Critic", "critic", "Turns", "Invalid"} & set(page().text.split())


def test_of_thousands_of_switches_only_real_and_lasting_ones_are_marked(page):
    toss = random.Random(0).random
    chances = (0.65 if 3000 <= step < 8000 else 0.35 for step in range(1, 10_001))
    shares = [sum(toss() < chance for _ in range(5)) / 5 for chance in chances]
    crossings = [(step, now > 0.5) for step, (was, now) in enumerate(pairwise(shares), 2) if (was > 0.5) != (now > 0.5)]
    written = page(metrics=[gated(step, share) for step, share in enumerate(shares, 1)])
    assert f"crosses one half {len(crossings):,} times" in written.text
    assert set(marks(written)) <= set(crossings) and len(marks(written)) <= 12 < 3000 < len(crossings)
    for change, opens in ((3000, True), (8000, False)):
        assert any(abs(step - change) < 20 and up == opens for step, up in marks(written))


def test_a_terrible_first_step_does_not_flatten_the_critics_curves(page):
    def bounds(name, explained):
        figures = [{"critic/explained_variance": value, "critic/variance": 0.25 * (1 - value)} for value in explained]
        charts = page(name, metrics=[gated(step, 0.0, **own) for step, own in enumerate(figures, 1)]).charts
        return [charts[title]["bounds"] for title in ("Explained variance", "Advantage variance")]

    assert bounds("soon-good", [-80, 0.1, 0.3]) == [[-1, 1], [0, 0.5]]
    assert bounds("always-bad", [-80, -9, -4]) == bounds("always-good", [0.1, 0.2, 0.3]) == [None, None]


def test_a_long_episode_keeps_its_first_and_last_turns_and_stays_small(page):
    [episode, *_] = played(1, said=lambda _: "o" * 5000)
    turns = [episode["turns"][0] | {"text": f"{number} {'x' * 5000}"} for number in range(1, 301)]
    [[shown]] = page(episodes=[episode | {"turns": turns}] * 4).groups
    response = shown["responses"][0]
    numbers = [*range(1, 51), *range(251, 301)]
    assert [step["number"] for step in response["replay"]["steps"]] == numbers
    assert [int(text.split()[0]) for text in response["turns"]] == numbers
    assert len(json.dumps(shown)) < 400_000


@pytest.mark.parametrize("nothing", [None, {"right": None, "tidy": None}])
def test_a_failed_episode_does_not_make_a_groups_rewards_differ(page, nothing):
    first, *rest = group(1, rewards={"right": 0.0, "tidy": 0.5})
    failed = first | {"rewards": nothing, "outcome": None, "advantage": None, "ending": "failed", "turns": []}
    [[shown]] = page(episodes=[failed, *rest]).groups
    assert not shown["varied"] and shown["responses"][0]["replay"]["ending"] == "failed"
