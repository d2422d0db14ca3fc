"""The README's and the docs' examples, links and generated pages.

A block that starts with a comment such as `# guess.py` is that file, for every page. Some pages' examples are followed
further in algorithm/test_new_method.py, rollout/test_episodes.py and training/test_critic.py.
"""

import contextlib
import re
import runpy
import shlex
import tomllib
from functools import cache
from pathlib import Path
from urllib.parse import urlsplit

import pytest
import runs
import typer
from markdown_it import MarkdownIt

import covey
from covey.cli.commands import app
from covey.comparison.plan import plan_arms
from covey.config.loading import configure, read_table
from covey.lab_models.build import LAB_SPECS
from covey.recall.config import TeacherConfig
from covey.recall.plan import RecallSettings
from covey.utils.settings import Section

ROOT = Path(__file__).parents[1]
PATTERNS = ("*.md", "docs/*.md", "examples/**/README.md", "studies/**/README.md")
PAGES = [page for pattern in PATTERNS for page in sorted(ROOT.glob(pattern))]
COVEY = typer.main.get_command(app)
COMMAND_LINE = re.compile(r"(?:^|[ /])covey ([^#>&|\n]*)", re.MULTILINE)


@cache
def parsed(page):
    return MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))


def blocks(page, *languages):
    return [token.content for token in parsed(page) if token.type == "fence" and token.info in languages]


def spans(page, *kinds):
    return [span for token in parsed(page) for span in token.children or () if span.type in kinds]


def each_page(*languages):
    pages = [page for page in PAGES if not languages or blocks(page, *languages)]
    return pytest.mark.parametrize("page", pages, ids=lambda page: str(page.relative_to(ROOT)))


@pytest.fixture(scope="module")
def readers_files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reader")
    for block in (block for page in PAGES for block in blocks(page, "python", "toml")):
        if named := re.match(r"# (\w+\.(?:py|toml))\n", block):
            (folder / named[1]).write_text(block, encoding="utf-8")
    for name in ("examples", "studies"):
        (folder / name).symlink_to(ROOT / name)
    (folder / "runs/lab-countdown").mkdir(parents=True)
    (folder / "runs/lab-countdown/run.toml").write_text(LAB_SPECS["countdown"].run_toml, encoding="utf-8")
    return folder


@pytest.fixture
def as_a_reader(readers_files, monkeypatch):
    monkeypatch.chdir(readers_files)


@each_page("toml")
def test_toml_blocks_are_configs(page, as_a_reader):
    for block in blocks(page, "toml"):
        Path("block.toml").write_text(block, encoding="utf-8")
        read = RecallSettings.read if "recall" in tomllib.loads(block) else configure
        read("block.toml")


def find_command(words):
    command, path = COVEY, []
    while hasattr(command, "commands") and words and not words[0].startswith("-"):
        path.append(words[0])
        command, words = command.commands[words[0]], words[1:]
    return command, " ".join(path), words


def read_settings(name, words, vary=(), tune=()):
    """As the command would. Runs and files that no page shows stand for the defaults."""
    overrides = [word for word in words if "=" in word]
    files = [Path(word) for word in words if word.endswith(".toml") and "=" not in word]
    assert all(file.exists() for file in files if file.parts[0] in ("examples", "studies"))
    file = next((file for file in files if file.exists()), None)
    if name == "recall prepare" and overrides:
        TeacherConfig.read(dict(word.removeprefix("teacher.").split("=") for word in overrides))
    elif name == "recall train" and file and "recall" in read_table(str(file)):
        RecallSettings.read(file, overrides)
    elif vary or tune:
        plan_arms([file] if file else [], overrides, vary=vary, tune=tune, configure=configure)
    else:
        configure(file, overrides)


@each_page("sh", "console")
def test_command_lines_parse_and_their_settings_are_valid(page, as_a_reader):
    for line in COMMAND_LINE.findall("".join(blocks(page, "sh", "console"))):
        command, name, words = find_command(shlex.split(line))
        given = command.make_context(name, words).params
        positional = [*(given.get("settings") or ()), *(given.get("arguments") or ())]
        read_settings(name, positional, given.get("vary") or (), given.get("tune") or ())


@each_page()
def test_commands_in_running_text_have_such_flags_and_keys(page):
    """These may be fragments or synopses, so they need not parse."""
    for line in (span.content for span in spans(page, "code_inline") if span.content.startswith("covey ")):
        command, name, words = find_command(line.replace("[", " ").replace("]", " ").split()[1:])
        flags = {flag for parameter in command.params for flag in parameter.opts} | {"--help"}
        assert {word for word in words if word.startswith("--")} <= flags, line
        settings = [word.replace("=N", "=1") for word in words if "=" in word and not word.startswith("key")]
        read_settings(name, settings)


def made_small(real, model):
    """`covey.train` or `covey.Trainer`, with a tiny model and short steps in place of the page's."""
    small = runs.config(model, train={"steps": 1}, eval={"every": 1, "samples": 1})

    def call(config, **arguments):
        covey.Config.read(config)
        return real(config | {key: config.get(key, {}) | section for key, section in small.items()}, **arguments)

    return call


@pytest.fixture(scope="module")
def small_train(tiny_model):
    return made_small(covey.train, tiny_model)


@pytest.fixture(scope="module")
def readers_run(readers_files, small_train):
    """`runs/mine`, trained with the task, rewards and part that the pages define."""
    functions = {}
    exec("".join(blocks(ROOT / "docs/rewards.md", "python")), functions)
    config = {
        "task": {"name": "my_task.py:Doubling", "largest": 20},
        "algorithm": {"advantage": "parts.py:median"},
    }
    rewards = [{"name": functions[name], "in_process": True} for name in ("exact", "compute_score")]
    with contextlib.chdir(readers_files):
        return small_train(config, rewards=rewards, out="runs/mine")


def test_the_pages_task_rewards_and_part_train(readers_run):
    [step] = readers_run.metrics
    assert {"spread", "reward/exact", "reward/compute_score"} <= {key for key in step if step[key] is not None}


@each_page("python")
def test_python_blocks_run(page, as_a_reader, readers_run, small_train, tiny_model, monkeypatch):
    monkeypatch.setattr(covey, "train", small_train)
    monkeypatch.setattr(covey, "Trainer", made_small(covey.Trainer, tiny_model))
    names = {"covey": covey, "rows": runs.ROWS, "held_out": runs.TEST_ROWS[:2], "other_rows": runs.TEST_ROWS[2:4]}
    for block in blocks(page, "python"):
        exec(compile(block, str(page), "exec"), names)


def anchors(page):
    """As GitHub makes them: a heading that comes again gets a number."""
    tokens, found = parsed(page), []
    for place in (place for place, token in enumerate(tokens) if token.type == "heading_open"):
        title = "".join(span.content for span in tokens[place + 1].children)
        found.append(re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-"))
    return {f"{name}-{n}" if (n := found[:place].count(name)) else name for place, name in enumerate(found)}


@each_page()
def test_links_and_anchors_resolve(page):
    for span in spans(page, "link_open", "image"):
        link = urlsplit(span.attrGet("href") or span.attrGet("src"))
        target = (page.parent / link.path).resolve() if link.path else page
        assert link.scheme or target.exists(), link.geturl()
        assert link.scheme or not link.fragment or link.fragment in anchors(target), link.geturl()


def test_every_page_is_linked_from_the_readme_or_the_list_of_studies():
    indexes = [ROOT / "README.md", ROOT / "studies/README.md"]
    linked = {
        (page.parent / urlsplit(span.attrGet("href")).path).resolve()
        for page in indexes
        for span in spans(page, "link_open")
    }
    assert set(PAGES) - linked == {ROOT / "README.md"}


def test_the_tutorial_leads_from_a_jsonl_file_to_an_exported_model(tiny_model, tmp_path, monkeypatch):
    """To be quick, a tiny model stands in for the page's, with fewer steps and test problems."""
    page = ROOT / "docs/tutorial.md"
    monkeypatch.chdir(tmp_path)
    for block in blocks(page, "python", "toml"):
        small = block.replace("HuggingFaceTB/SmolLM2-135M-Instruct", str(tiny_model)).replace("steps = 40", "steps = 1")
        Path(block.split()[1]).write_text(small.replace("[task]", "[task]\ntest_size = 2"), encoding="utf-8")
    runpy.run_path("make_data.py")
    for line in COMMAND_LINE.findall("".join(blocks(page, "sh"))):
        result = runs.command(*shlex.split(line.replace("steps=60", "steps=2")))
        assert result.exit_code == 0, result.stderr

    run = covey.load_run("runs/tutorial")
    assert [step["reward/brevity"] < 0 for step in run.metrics] == [True, True]
    assert (run.path / "report.html").exists()
    assert runs.same_weights(Path("my-model"), run.model_path)
    assert not runs.same_weights(Path("my-model"), Path(tiny_model))


class Undescribed(Section):
    described: int = 1
    """Its meaning."""
    bare: int = 2


def test_the_reference_is_current_and_has_a_meaning_for_every_key():
    script = runpy.run_path(str(ROOT / "scripts/write_reference.py"))
    assert script["PAGE"].read_text(encoding="utf-8") == script["page"](), "run scripts/write_reference.py"
    assert script["meaning"](Undescribed, "described") == "Its meaning."
    with pytest.raises(LookupError, match=r"Undescribed\.bare"):
        script["meaning"](Undescribed, "bare")


def test_the_api_reference_is_current_and_has_every_field():
    script = runpy.run_path(str(ROOT / "scripts/write_api.py"))
    page = script["PAGE"].read_text(encoding="utf-8")
    assert page == script["page"](), "run scripts/write_api.py"
    for name in covey.__all__:
        section = page.split(f"### `{name}`\n")[1].split("\n##")[0]
        fields = {key for key in getattr(getattr(covey, name), "__dataclass_fields__", ()) if not key.startswith("_")}
        assert fields <= set(re.findall(r"^- `(\w+): ", section, re.MULTILINE))


def test_the_tests_that_contributing_names_exist():
    tests = Path(__file__).parent
    page = (tests.parent / "CONTRIBUTING.md").read_text(encoding="utf-8")
    named = re.findall(r"`([\w/]+\.py)::(\w+)`", page)
    assert len(named) == page.count("::") > 30
    assert [name for file, name in named if f"\ndef {name}(" not in (tests / file).read_text(encoding="utf-8")] == []
