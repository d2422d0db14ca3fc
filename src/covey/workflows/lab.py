"""Building a lab model: demonstrations, a vocabulary, a blank model, and its warm start."""

import random
import shutil
from collections.abc import Iterable, Sequence
from pathlib import Path

from covey.config import Config
from covey.configure import configure
from covey.errors import InputError, Stopped, unknown
from covey.lab.recipes import RECIPES, LabSpec
from covey.model.identity import note_of
from covey.model.source import silence_transformers
from covey.run import files
from covey.run.reader import Run
from covey.run.result import new_model
from covey.run.writer import holds_a_run
from covey.tasks.load import load_data
from covey.tasks.prompts import text_of
from covey.types import Problem, Row
from covey.workflows.sft import sft

_WARM_START_SETTINGS = ("seed", "train.", "eval.", "rollout.prompts", "model.device", "log.")
_MARK = ".covey-lab"


def build_lab(task: str, out: Path, overrides: Sequence[str] = ()) -> Run:
    """Fill `out` with `model/` and `run.toml`, going on from where an earlier call stopped. Returns the warm start."""
    if (recipe := RECIPES.get(task.lower())) is None:
        raise InputError(unknown("lab task", task, RECIPES))
    for override in overrides:
        if not override.startswith(_WARM_START_SETTINGS):
            raise InputError(f"{override}: only the warm start can be changed: {', '.join(_WARM_START_SETTINGS)}")
    out = out.expanduser().absolute()
    table = recipe.warm_start()
    problems = configure(table, overrides)
    _claim(out, recipe)
    paths = {"train": str(out / "demonstrations.jsonl"), "test": str(out / "validation.jsonl")}
    if not (out / "blank").is_dir():
        _prepare(recipe, problems, out)
    table |= {"model": {"name": str(out / "blank")}, "task": table["task"] | paths | {"test_size": 200}}
    try:
        run = sft(configure(table, overrides), out=out / "warm-start", resume=holds_a_run(out / "warm-start"))
    except Stopped:
        raise Stopped("Stopped. The same command goes on from here.") from None
    with new_model(out / "model", note_of(run.model_path)) as folder:
        shutil.copytree(run.model_path, folder, dirs_exist_ok=True)
    if not (out / "run.toml").exists():
        files.write_text(out / "run.toml", recipe.run_toml)
    return run


def _claim(out: Path, recipe: LabSpec) -> None:
    mark = out / _MARK
    if mark.is_file() and (built := mark.read_text()) != recipe.task:
        raise InputError(f"{out} holds the lab model for {built}; choose another --out")
    if not mark.is_file() and out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out} exists and is not an empty folder; choose another --out")
    out.mkdir(parents=True, exist_ok=True)
    mark.write_text(recipe.task)


def _prepare(recipe: LabSpec, config: Config, out: Path) -> None:
    """The warm start is watched on the validation split, so the test split stays unseen."""
    silence_transformers()
    from covey.lab.blank import save_blank_model

    data, rng = load_data(config.task, seed=0, rewards=config.rewards), random.Random(config.seed)
    assert data.validation is not None
    [training] = data.training.values()
    _write_demonstrations(out / "validation.jsonl", recipe, data.validation, rng)
    rows = _write_demonstrations(out / "demonstrations.jsonl", recipe, training, rng)
    texts = [*(text_of(problem.prompt) for problem in training), *(text_of(row["response"]) for row in rows)]
    with files.new_folder(out / "blank") as folder:
        save_blank_model(folder, texts, width=recipe.width, layers=recipe.layers, seed=config.seed)


def _write_demonstrations(path: Path, recipe: LabSpec, problems: Iterable[Problem], rng: random.Random) -> list[Row]:
    rows = [row for problem in problems for row in recipe.write(problem.columns, rng)]
    files.write_text(path, "".join(files.to_json(row) + "\n" for row in rows))
    return rows
