"""An environment's scripted expert at play, as rows for `covey sft`."""

from collections.abc import Iterator
from typing import Any

from covey.config import Config
from covey.display.progress import Progress
from covey.errors import InputError, RunError
from covey.images.cells import as_text
from covey.images.parts import map_images
from covey.rewards.environment import Succeeded
from covey.rollout.expert import ExpertClient
from covey.rollout.play import EpisodeState
from covey.rollout.player import EnvFactory, run_episodes
from covey.rollout.seeds import derive_seeds
from covey.tasks.data import TaskData
from covey.tasks.load import load_data
from covey.types import Response, Row
from covey.workflows.worlds import tried

_AT_ONCE = 64


def expert_rows(config: Config, episodes: int) -> Iterator[Row]:
    """On training problems only. An episode that chance spoils is kept, since its replies were still the right ones."""
    progress = Progress()
    data = load_data(config.task, seed=config.seed, rewards=config.rewards, need_test=config.eval.every > 0)
    worlds, rollout = _worlds(data, config), config.rollout
    at_once, successes, failures = rollout.max_environments or _AT_ONCE, [], []
    for first in range(0, episodes, at_once):
        problems = data.take(first, min(at_once, episodes - first))
        starts = list(zip(problems, derive_seeds(len(problems), config.seed, "expert", first), strict=True))
        for play in run_episodes(starts, worlds, ExpertClient(), rollout, at_once, rollout.max_turns):
            if play.fault is None:
                successes.append(Succeeded().score(Response(problem=play.problem, text="", steps=play.steps)) or 0)
                yield as_row(play)
            else:
                failures.append(f"{play.problem.id}: {play.fault.summary}")
        if not successes:
            raise RunError(f"the expert or its environment failed in every episode. The first is {failures[0]}")
    if failures:
        progress.warn(f"left out {len(failures)} episodes that failed; the first is {failures[0]}")
    progress.say(f"Wrote {len(successes):,} episodes. The expert succeeded in {sum(successes) / len(successes):.1%}.")


def as_row(play: EpisodeState) -> dict[str, Any]:
    """The problem's own row, so that the same config reads it, and as its response all that was said."""
    said = [*play.opening, *play.messages]
    last = max(place for place, message in enumerate(said) if message["role"] == "assistant")
    return {**map_images(play.problem.columns, as_text), "response": said[: last + 1]}


def _worlds(data: TaskData, config: Config) -> dict[str, EnvFactory]:
    for source in data.train_sources:
        if not data.recipes[source].has_turns or data.recipes[source].tools:
            raise InputError("task: has no environment, and so no expert; try task.name=frozenlake")
    return {
        source: tried(data.recipes[source].make_environment, problems[:1], config.rollout)
        for source, problems in data.training.items()
    }
