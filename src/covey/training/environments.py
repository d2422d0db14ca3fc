"""Checking each source's environments before a model loads, and recording their experts' play for `covey sft`."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from covey.chat.renderer import ChatRenderer
from covey.chat.tool_calls import requests_in
from covey.config.schema import Config
from covey.data.images.column import as_text
from covey.data.images.parts import map_images
from covey.envs import tools as built_in_tools
from covey.envs.base import Environment
from covey.envs.tools import Tool, ToolEnv
from covey.errors import InputError, RunError
from covey.rewards.environment import Succeeded
from covey.rewards.failures import Watchdog
from covey.rollout.client import ExpertBackend
from covey.rollout.config import RolloutConfig
from covey.rollout.episode import EnvFactory, EpisodeState, MakeEnv, run_episodes
from covey.tasks.loading import TaskData, load_data
from covey.tasks.spec import DatasetSpec
from covey.training.console import Progress
from covey.types import Problem, Response, Row
from covey.utils.sandbox import Sandbox, SandboxError
from covey.utils.seeds import derive_seeds

_TRIES = 3  # an environment that fails now and then may still be trained on


def open_environments(
    data: TaskData, config: RolloutConfig, renderer: ChatRenderer, progress: Progress, watchdog: Watchdog
) -> dict[str, EnvFactory]:
    worlds, notes = {}, set()
    for source, problems in _first_problems(data):
        recipe = data.specs[source]
        if source in worlds or not recipe.has_turns:
            continue
        make = recipe.make_environment
        if recipe.tools:
            native = _template_takes_tools(renderer, problems[0], recipe.tools)
            make = partial(ToolEnv, tools=recipe.tools, native=native, watchdog=watchdog)
            notes |= set() if native else {"The chat template does not show tools, so the prompt describes them."}
        worlds[source] = replace(tried(make, problems, config), watchdog=watchdog)
        _check_sandbox(recipe)
    for note in notes:
        progress.say(note)
    return worlds


def tried(make: MakeEnv, problems: Sequence[Problem], config: RolloutConfig) -> EnvFactory:
    """Open an episode, and close it before its first turn."""
    made: list[Environment] = []

    def remembering(problem: Problem, seed: int) -> Environment:
        made.append(make(problem, seed))
        return made[-1]

    for problem in problems:
        [play] = run_episodes(
            [(problem, 0)], {problem.source: EnvFactory(make=remembering)}, ExpertBackend(), config, 1, max_turns=0
        )
        if play.fault is None:
            most = config.max_turns or made[-1].max_turns
            if not isinstance(most, int) or most < 1:
                raise InputError(f"{type(made[-1]).__name__}.max_turns: should be 1 or more, not {most!r}")
            return EnvFactory(make=make, instant=made[-1].instant, max_turns=most)
    assert play.fault is not None
    raise InputError(f"{problem.id}: the environment does not start: {play.fault.summary}")


def _first_problems(data: TaskData) -> Iterator[tuple[str, list[Problem]]]:
    for problems in (*data.training.values(), *data.tests.values()):
        yield problems.source, problems[:_TRIES]


def _check_sandbox(recipe: DatasetSpec) -> None:
    if any(tool.function is built_in_tools.python for tool in recipe.tools):
        try:
            Sandbox().check()
        except SandboxError as error:
            raise InputError(f"task.tools: python needs a sandbox, and {error}. Install bubblewrap 0.8+") from None


def _template_takes_tools(renderer: ChatRenderer, problem: Problem, tools: Sequence[Tool]) -> bool:
    """Whether it shows the tools. If it does, it must also teach calls that we can read, and show their results."""
    question, answer, name = "a short question", "a short result", tools[0].name
    asked: list[Any] = [{"role": "user", "content": question}]
    without, text = (renderer.render(replace(problem, prompt=asked, tools=given))[0] for given in (None, problem.tools))
    if text == without or not renderer.render(problem)[1]:
        return False
    result = ToolEnv(problem, 0, tools, native=True).result_message(name, answer)
    call = {"type": "function", "id": result["tool_call_id"], "function": {"name": name, "arguments": {"key": "value"}}}
    called = [*asked, {"role": "assistant", "content": "", "tool_calls": [call]}, result]
    written = renderer.render(replace(problem, prompt=called))[0]
    shown = requests_in(written.rpartition(question)[2], [name])
    # Some templates only ask for JSON, and leave it to the caller to write past calls.
    readable = any(request.arguments == {"key": "value"} for request in shown) or '"arguments"' in text
    said = [*asked, {"role": "assistant", "content": json.dumps(call["function"])}, result]
    if not readable or answer not in renderer.render(replace(problem, prompt=said))[0]:
        raise InputError(
            "task.tools: the model's chat template writes tool calls or their results in a way that Covey cannot "
            "follow; give one that uses JSON or <function=...> tags as model.chat_template"
        )
    return True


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
        for play in run_episodes(starts, worlds, ExpertBackend(), rollout, at_once, rollout.max_turns):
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
        if not data.specs[source].has_turns or data.specs[source].tools:
            raise InputError("task: has no environment, and so no expert; try task.name=frozenlake")
    return {
        source: tried(data.specs[source].make_environment, problems[:1], config.rollout)
        for source, problems in data.training.items()
    }
