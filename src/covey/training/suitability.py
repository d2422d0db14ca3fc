"""Checks that a task and a model give an algorithm's parts something to work on."""

from collections.abc import Sequence

from covey.algorithm.adapters import Dart
from covey.algorithm.config import AlgorithmConfig
from covey.algorithm.rollouts import Slate
from covey.algorithm.weights import InverseFrequency
from covey.errors import InputError
from covey.tasks.loading import TaskData
from covey.training.console import Progress
from covey.training.task import PreparedTask
from covey.types import Group

_UNTAGGED_CALLS = ("to=functions.", '{"name":')  # how gpt-oss and Llama 3 start a call, which a stop token ends


def check_parts(algorithm: AlgorithmConfig, task: PreparedTask, progress: Progress) -> None:
    """Refuse a part that cannot work on the training sources, and warn of one that would have no effect."""
    rollout, adapters, weights = algorithm.rollout, algorithm.adapters, algorithm.weights
    if isinstance(rollout, Slate) and rollout.asks_environment:
        for source in (name for name in task.data.training if name in task.envs and not task.envs[name].scores_steps):
            lack = (
                "an agent cannot" if task.data.specs[source].has_agent else "the environment has no `score` method to"
            )
            raise InputError(
                f"algorithm.rollout: {lack} score {rollout.name}'s steps; set scorer or judge, "
                f'as in algorithm.rollout.scorer = "steps.py:score"'
            )
    if isinstance(adapters, Dart) and may_call_tools(task.data):
        check_call_tags(adapters, task.renderer.template.written_call)
    if type(weights) is InverseFrequency and weights.by is None and not may_call_tools(task.data):
        progress.warn(
            f"{weights.name} labels a response by whether it called a tool, but the task has no tools, so every weight "
            f"is 1; set algorithm.weights.by to a reward whose value is the label"
        )


def may_call_tools(data: TaskData) -> bool:
    """Return whether a training source has an agent, or tools in its first row."""
    return any(data.specs[source].has_agent or problems[0].tools for source, problems in data.training.items())


def check_call_tags(part: Dart, call: str) -> None:
    """Refuse the default tags if none of them opens `call`, which is how the chat template writes a tool call."""
    if call and part.opening == Dart().opening and not any(tag in call for tag in part.opening):
        start = next((mark for mark in _UNTAGGED_CALLS if mark in call), None)
        advice = f"[{start!r}]" if start else f"the text that starts one, as in {call[:80]!r}"
        raise InputError(
            f"algorithm.adapters.opening: the model's chat template writes a tool call with none of the default tags, "
            f"so {part.name} would route nothing; set it to {advice}"
        )


def check_forks(task: PreparedTask, sampled: Sequence[Group], trains: bool, progress: Progress) -> None:
    """Warn if a first batch that should fork does not. If nothing of it `trains` either, raise `InputError`."""
    episodes = [episode for group in sampled for episode in group.episodes]
    if task.part is None or not task.part.forks_at or any(turn.overlapped for e in episodes for turn in e.turns):
        return
    fact = f"none of {len(episodes):,} responses forked at {task.part.forks_at}"
    advice = f"teach the model to fork first, with `covey sft` and algorithm.rollout = {task.part.name!r}"
    if not trains:
        raise InputError(f"algorithm.rollout: {fact}, and the filter left nothing to train on; {advice}")
    progress.warn(f"{fact}, so training is unlikely to shorten the critical path; {advice}")
