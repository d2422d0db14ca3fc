"""Evaluating a model."""

from typing import Any

from covey.config import Config
from covey.errors import RunError
from covey.model.memory import reusing_memory
from covey.rollout.sampler import Sampler
from covey.run.reader import Run
from covey.workflows.assessment import assess
from covey.workflows.pairing import trained_model
from covey.workflows.setup import Setup, set_up


def evaluate(config: Config, test: Any = None, run: Run | None = None) -> dict[str, dict[str, Any]]:
    with set_up(without_training(config), training=False, test=test) as setup:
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


def without_training(config: Config) -> Config:
    """No adapter is added, and one that is loaded is merged."""
    return config.model_copy(update={"model": config.model.model_copy(update={"lora_rank": 0})})


def graded_line(setup: Setup, sampler: Sampler, name: str) -> dict[str, Any]:
    line = assess(setup, sampler, name, step=0)
    if line["avg"] is None:
        raise RunError(f"no response on {name} could be graded by {line['rule']['reward']!r}")
    return line


def settings_of_trained(run: Run) -> dict[str, Any]:
    """A run's config, with its trained model in place of the one that it started from."""
    config = run.config
    config["model"] |= {"name": trained_model(run.path), "revision": None}
    del config["algorithm"], config["rollout"]["group_size"]  # they play no part, and may need the author's script
    return config
