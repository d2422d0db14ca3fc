"""Checking each source's environments before a model loads, and recording their experts' play for `covey sft`."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from covey.chat_format.renderer import ChatRenderer
from covey.config.schema import Config
from covey.data.images.column import as_text
from covey.data.images.parts import map_images
from covey.envs import tools as built_in_tools
from covey.envs.adapter import EnvOptions, MakeEnv, NativeAdapter
from covey.envs.base import Environment
from covey.envs.tools import MAX_CALLS_PER_REPLY, ToolEnv
from covey.errors import InputError, RunError
from covey.rewards.environment import Succeeded
from covey.rewards.failures import Watchdog
from covey.rollout.client import ExpertBackend
from covey.rollout.config import RolloutConfig
from covey.rollout.episode import EnvFactory, EpisodeState, run_episodes
from covey.tasks.loading import TaskData, load_data
from covey.tasks.spec import DatasetSpec
from covey.training.console import Progress
from covey.types import Problem, Response, Row
from covey.utils.sandbox import Sandbox, SandboxError
from covey.utils.seeds import derive_seeds

_DEFAULT_CONCURRENCY = 64
_TRIES = 3  # an environment that fails now and then may still be trained on


def open_environments(
    data: TaskData,
    config: RolloutConfig,
    renderer: ChatRenderer,
    progress: Progress,
    watchdog: Watchdog,
    processes: int,
) -> dict[str, EnvFactory]:
    """Return a factory for each source that has environments, after checking that one of them starts."""
    envs, notes = {}, set()
    for source, problems in _first_problems(data):
        spec = data.specs[source]
        if source in envs or not spec.has_turns:
            continue
        max_calls = MAX_CALLS_PER_REPLY
        if spec.schemas(problems[0].columns):
            template, is_templated = renderer.template, renderer.render(problems[0])[1]
            if is_templated:
                _check_tool_format(renderer, "task.environment" if spec.environment else "task.tools")
            if not (is_templated and template.shows_tools):
                notes.add("The chat template does not show tools, so the prompt describes them.")
            max_calls = MAX_CALLS_PER_REPLY if template.takes_parallel_calls or not is_templated else 1
        if (adapter := spec.adapter) is None:
            factory = _probe(
                partial(ToolEnv, tools=spec.tools, max_calls=max_calls, watchdog=watchdog), problems, config
            )
        else:
            options = EnvOptions(
                timeout=config.environment_timeout,
                max_open=config.max_environments,
                processes=processes,
                tools=spec.tools,
                max_calls=max_calls,
                watchdog=watchdog,
                warn=progress.warn,
            )
            factory = _probe(adapter.open(problems[0], options), problems, config)
            factory = replace(factory, max_open=adapter.max_open, lives_until_graded=adapter.lives_until_graded)
        envs[source] = replace(factory, watchdog=watchdog)
        _check_sandbox(spec)
    for note in notes:
        progress.say(note)
    return envs


def _probe(make: MakeEnv, problems: Sequence[Problem], config: RolloutConfig) -> EnvFactory:
    """Reset and close an environment, and return its factory. Raise `InputError` if it starts on none of `problems`."""
    created: list[Environment] = []

    def make_and_keep(problem: Problem, seed: int) -> Environment:
        created.append(make(problem, seed))
        return created[-1]

    for problem in problems:
        [state] = run_episodes(
            [(problem, 0)], {problem.source: EnvFactory(make=make_and_keep)}, ExpertBackend(), config, 1, max_turns=0
        )
        if state.finished is not None:
            state.finished.release()
        if state.fault is None:
            max_turns = config.max_turns or created[-1].max_turns
            if not isinstance(max_turns, int) or max_turns < 1:
                raise InputError(f"{type(created[-1]).__name__}.max_turns: should be 1 or more, not {max_turns!r}")
            instant, has_score = created[-1].instant, type(created[-1]).score is not Environment.score
            return EnvFactory(make=make, instant=instant, max_turns=max_turns, scores_steps=instant or has_score)
    assert state.fault is not None
    raise InputError(f"{problem.id}: the environment does not start: {state.fault.summary}")


def _first_problems(data: TaskData) -> Iterator[tuple[str, list[Problem]]]:
    for problems in (*data.training.values(), *data.tests.values()):
        yield problems.source, problems[:_TRIES]


def _check_sandbox(spec: DatasetSpec) -> None:
    if any(tool.function is built_in_tools.python for tool in spec.tools):
        try:
            Sandbox().check()
        except SandboxError as error:
            raise InputError(f"task.tools: python needs a sandbox, and {error}. Install bubblewrap 0.8+") from None


def _check_tool_format(renderer: ChatRenderer, key: str = "task.tools") -> None:
    """Raise `InputError` unless a call that the chat template writes is read back, and its result is shown."""
    if not renderer.template.shows_results or not renderer.parser.reads_own_calls:
        raise InputError(
            f"{key}: the model's chat template writes tool calls or their results in a way that Covey cannot "
            "follow; upgrade transformers, give the tokenizer a response_template, or set model.chat_template to a "
            "template without tools"
        )


def expert_rows(config: Config, episodes: int) -> Iterator[Row]:
    """Yield the expert's episodes on training problems as SFT rows.

    An episode that was lost by chance is kept, since its replies were still the right ones.
    """
    progress = Progress()
    data = load_data(config.task, seed=config.seed, rewards=config.rewards, need_test=config.eval.every > 0)
    envs, rollout = _expert_envs(data, config), config.rollout
    concurrency, successes, failures = rollout.max_environments or _DEFAULT_CONCURRENCY, [], []
    for first in range(0, episodes, concurrency):
        problems = data.take(first, min(concurrency, episodes - first))
        starts = list(zip(problems, derive_seeds(len(problems), config.seed, "expert", first), strict=True))
        for state in run_episodes(starts, envs, ExpertBackend(), rollout, concurrency, rollout.max_turns):
            if state.fault is None:
                successes.append(Succeeded().score(Response(problem=state.problem, text="", steps=state.steps)) or 0)
                yield _as_row(state)
            else:
                failures.append(f"{state.problem.id}: {state.fault.summary}")
        if not successes:
            raise RunError(f"the expert or its environment failed in every episode. The first is {failures[0]}")
    if failures:
        progress.warn(f"left out {len(failures)} episodes that failed; the first is {failures[0]}")
    progress.say(f"Wrote {len(successes):,} episodes. The expert succeeded in {sum(successes) / len(successes):.1%}.")


def _as_row(state: EpisodeState) -> dict[str, Any]:
    """Return the problem's own row, so that the same config can read it, with the conversation as its `response`."""
    messages = [*state.opening, *state.messages]
    last = max(index for index, message in enumerate(messages) if message["role"] == "assistant")
    return {**map_images(state.problem.columns, as_text), "response": messages[: last + 1]}


def _expert_envs(data: TaskData, config: Config) -> dict[str, EnvFactory]:
    envs = {}
    for source, problems in data.training.items():
        if not isinstance(adapter := data.specs[source].adapter, NativeAdapter):
            lack = "no environment" if adapter is None else "no covey.Environment"
            raise InputError(f"task: has {lack}, and so no expert; try task.name=frozenlake")
        envs[source] = _probe(adapter.make, problems[:1], config.rollout)
    return envs
