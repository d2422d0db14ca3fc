"""Evaluating a model."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from covey.config import Config
from covey.errors import RunError
from covey.model.memory import reusing_memory
from covey.rollout.sampler import RolloutWorker
from covey.run.reader import Run
from covey.workflows.assessment import evaluate_set, fingerprint_of
from covey.workflows.held_out import held_out
from covey.workflows.pairing import run_of, trained_model
from covey.workflows.provenance import edited_files
from covey.workflows.setup import Setup, set_up


def evaluate(config: Config, test: Any = None, run: Run | None = None) -> dict[str, dict[str, Any]]:
    with set_up_test(without_training(config), run, test) as setup:
        if config.eval.guide is None:
            _, sampler = setup.load(trained=False)
        else:
            sampler = setup.guided_sampler(setup.load_pair(), config.eval.guide)
        progress = setup.progress
        lines: dict[str, dict[str, Any]] = {}
        for name, problems in setup.data.tests.items():
            progress.say(f"Evaluating on {name}, {len(problems)} problems: {setup.judge.describe(name)}.")
            with progress.live(len(lines), len(setup.data.tests)), reusing_memory():
                lines[name] = graded_line(setup, sampler, name)
        return lines


@contextmanager
def set_up_test(config: Config, run: Run | None, test: Any = None, validate: bool = False) -> Iterator[Setup]:
    """Set up an evaluation on held-out problems only, and say where it differs from the run's own."""
    with set_up(config, training=False, test=test, validate=validate) as whole:
        setup = held_out(whole)
        if not validate and (run := run or run_of(config.model.name)):
            if files := edited_files(run, config, algorithm=False):
                setup.progress.warn(
                    f"{', '.join(files)} changed since {run.path} was trained, so these figures cannot be compared "
                    f"with the run's own"
                )
            own = {line["set"]: line["fingerprint"] for line in run.evals}
            for name in own.keys() & setup.data.tests.keys():
                if own[name] != fingerprint_of(list(setup.data.tests[name])):
                    setup.progress.say(f"The problems of {name!r} are not those that {run.path} was evaluated on.")
        yield setup


def without_training(config: Config) -> Config:
    """No adapter is added, and one that is loaded is merged."""
    return config.model_copy(update={"model": config.model.model_copy(update={"lora_rank": 0})})


def graded_line(setup: Setup, sampler: RolloutWorker, name: str) -> dict[str, Any]:
    line = evaluate_set(setup, sampler, name, step=0)
    line["left_out"] = setup.data.left_out.get(name, 0)
    if line["avg"] is None or (not line["avg"] and line.get("failed") == line["problems"] * line["samples"]):
        raise RunError(f"no response on {name} could be graded by {line['rule']['reward']!r}")
    return line


def settings_of_trained(run: Run) -> dict[str, Any]:
    """A run's config, with its trained model in place of the one that it started from."""
    config = run.config
    config["model"] |= {"name": trained_model(run.path), "revision": None}
    config["model"].pop("chat_template", None)  # the result has it as it was in training
    del config["algorithm"], config["rollout"]["group_size"]  # they play no part, and may need the author's script
    return config
