"""Episodes as coroutines, and the scheduler that runs many of them at once.

An episode awaits `client.chat` for each reply. A problem without an environment is an episode of one turn.

The scheduler resumes the coroutines itself, in the calling thread and in index order, instead of leaving that to
asyncio. The engine therefore receives the same requests in the same order whenever the environments are instant or
`rollout.lockstep` is set, which makes a run repeatable bit for bit.
"""

import types
from collections import deque
from collections.abc import Callable, Coroutine, Generator, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Protocol

from covey.data import prompts
from covey.envs.base import Environment
from covey.envs.executor import EnvCall, EnvExecutor
from covey.errors import InputError, short_repr
from covey.rewards.failures import Watchdog
from covey.rewards.results import ENVIRONMENT, Fault, as_reward
from covey.rollout.config import RolloutConfig
from covey.types import Ending, Message, Problem, Step, Turn
from covey.utils.output import user_code
from covey.utils.seeds import derive_seeds

MAX_OBSERVATION_BYTES = 1_000_000
_NO_ROOM = "the prompt leaves no room for a reply, in the context or rollout.max_episode_tokens"

MakeEnv = Callable[[Problem, int], Environment]


@dataclass(frozen=True, kw_only=True)
class EnvFactory:
    """Creates the environments for one source of problems."""

    make: MakeEnv
    instant: bool = False
    """See `Environment.instant`."""
    max_turns: int = 0
    """The turn limit of the first environment that was created. It is used only for estimates."""
    watchdog: Watchdog | None = None
    """Is told of each failure at once, so that it can stop a batch whose environments never work."""


@dataclass(kw_only=True)
class EpisodeState:
    """An episode that is running, or that has ended and is not yet graded."""

    problem: Problem
    turns: list[Turn] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)
    opening: Sequence[Message] = ()
    ending: Ending | None = None
    fault: Fault | None = None
    environment: Environment | None = None
    """Set while the environment is open."""

    @property
    def messages(self) -> list[Message]:
        """The replies and observations that followed the prompt and the opening. A reply's content is its text."""
        return [m for turn in self.turns for m in ({**turn.message, "content": turn.text}, *turn.observation)]


class EpisodeFailed(Exception):
    """Ends one episode as failed. The other episodes continue."""

    def __init__(self, fault: Fault) -> None:
        self.fault = fault


class PolicyClient(Protocol):
    """One episode's connection to the policy."""

    async def chat(self, messages: str | Sequence[Message]) -> Turn | None:
        """Get a reply to the whole conversation so far, and append it to the episode's turns.

        Returns None if there can be no further reply, as when the context is full.
        """


class PolicyBackend(Protocol):
    """Serves the clients of one batch of episodes, from a model or from a scripted expert."""

    @property
    def busy(self) -> bool:
        """Whether any client is waiting for a result."""

    def client(self, index: int, state: EpisodeState, seed: int) -> PolicyClient: ...

    def advance(self) -> Sequence[tuple[int, Any]]:
        """Do some work, and return the results that are ready, each with the index of the episode that awaits it."""

    def release(self, index: int) -> None:
        """Free what is held for an episode that has ended."""


def run_episodes(
    starts: Sequence[tuple[Problem, int]],
    envs: Mapping[str, EnvFactory],
    backend: PolicyBackend,
    config: RolloutConfig,
    concurrency: int,
    max_turns: int | None,
) -> list[EpisodeState]:
    """Run an episode for each problem and seed, at most `concurrency` at a time.

    `envs` has the factories by source. With `max_turns=0`, each environment is only reset and closed.
    """
    executor = EnvExecutor(config.environment_timeout)
    states = [EpisodeState(problem=problem) for problem, _ in starts]

    def episode(index: int) -> Coroutine[Any, Any, None]:
        state, seed = states[index], starts[index][1]
        client = backend.client(index, state, seed)
        if (factory := envs.get(state.problem.source)) is None:
            return _single_turn(state.problem, client)
        return _EnvEpisode(index, state, client, factory, executor).run(seed, max_turns)

    waiting = deque(range(len(starts)))
    running: dict[int, Coroutine[Any, Any, None]] = {}

    def resume(index: int, result: Any) -> None:
        try:
            running[index].send(result)
        except StopIteration:
            del running[index]
            executor.release(index)
            backend.release(index)

    try:
        with user_code():
            while waiting or running:
                while waiting and len(running) < concurrency:
                    index = waiting.popleft()
                    running[index] = episode(index)
                    resume(index, None)
                results = executor.results(at_least=executor.pending if config.lockstep else int(not backend.busy))
                # Environments go first, so that as many turns as possible share the model's next forward pass.
                for index, result in results or backend.advance():
                    resume(index, result)
    finally:
        for index, coroutine in running.items():  # left by an interrupt or an error
            coroutine.close()
            environment = states[index].environment
            executor.release(index, None if environment is None else environment.close)
    return states


@types.coroutine
def next_result() -> Generator[None, Any, Any]:
    """Suspend an episode until the backend or the executor has a result under its index, and return that result."""
    return (yield)


async def _single_turn(problem: Problem, client: PolicyClient) -> None:
    if await client.chat(problem.prompt) is None:
        raise InputError(f"{problem.id}: the prompt leaves no room for a reply in the model's context")


@dataclass(frozen=True)
class _EnvEpisode:
    """An episode in which the policy and an environment take turns."""

    index: int
    state: EpisodeState
    client: PolicyClient
    factory: EnvFactory
    executor: EnvExecutor

    async def run(self, seed: int, max_turns: int | None) -> None:
        """Fill in the state. If the environment fails, its fault is recorded there instead of being raised."""
        state = self.state
        try:
            [env_seed] = derive_seeds(1, seed, "environment")
            environment = await self._call(partial(self.factory.make, state.problem, env_seed))
            if not isinstance(environment, Environment):
                raise InputError(f"is {short_repr(environment)}, not a covey.Environment")
            state.environment = environment
            environment.max_turns = max_turns or environment.max_turns  # so that it can plan by the limit
            state.ending = await self._take_turns(environment, 0 if max_turns == 0 else environment.max_turns)
        except EpisodeFailed as failure:
            state.fault = failure.fault
        except InputError as error:
            state.fault = Fault("wrong-type", str(error))
        await self._close()
        if state.fault is not None:
            state.ending = "failed"
            self._report(state.fault)

    async def _take_turns(self, environment: Environment, max_turns: int) -> Ending:
        if not isinstance(max_turns, int) or max_turns < 0:
            raise InputError(f"max_turns should be a whole number, not {short_repr(max_turns)}")
        state, prompt = self.state, self.state.problem.prompt
        opening = await self._call(environment.reset)
        if opening is not None and (messages := _as_messages(opening, "reset")):
            state.opening = messages
            prompt = prompts.with_opening(prompt, messages)
        for _ in range(max_turns):
            turn = await self.client.chat(prompt)
            if turn is None and not state.turns:
                raise InputError(_NO_ROOM)
            if turn is None:
                return "tokens"
            environment.message = deepcopy(turn.message)  # a tool may change its arguments
            step = _checked_step(await self._call(partial(environment.step, turn.text)))
            observation = _as_messages(step.observation, "step") if step.observation or not step.done else ()
            state.turns[-1] = replace(turn, observation=observation, invalid=step.invalid)
            state.steps.append(replace(step, observation=observation))
            # Each turn counts as a success. Whole episodes would mislead, since those that fail are the first to end.
            self._report(None)
            if step.done:
                return "done"
            prompt = [*prompts.as_messages(prompt), turn.message, *observation]
        return "turns"

    async def _close(self) -> None:
        state = self.state
        if state.environment is not None and (state.fault is None or state.fault.kind != "timeout"):
            try:
                await self._call(state.environment.close)
            except EpisodeFailed as failure:
                state.fault = state.fault or failure.fault
        state.environment = None

    async def _call(self, function: EnvCall) -> Any:
        self.executor.submit(self.index, function, self.factory.instant)
        if isinstance(result := await next_result(), Fault):
            raise EpisodeFailed(result)
        return result

    def _report(self, fault: Fault | None) -> None:
        if self.factory.watchdog is not None:
            self.factory.watchdog.record(ENVIRONMENT, self.state.problem.id, fault)


def _checked_step(step: Any) -> Step:
    """Validate what `Environment.step` returned, and convert NumPy or torch scalars to Python's types."""
    if not isinstance(step, Step):
        raise InputError(f"step returned {short_repr(step)}, not a covey.Step")
    if not isinstance(reward := as_reward(step.reward), float):
        raise InputError(f"step gave the reward {short_repr(step.reward)}, not a finite number")
    success = None if step.success is None else bool(step.success)
    return Step(step.observation, reward=reward, done=bool(step.done), success=success, invalid=bool(step.invalid))


def _as_messages(observation: Any, method: str) -> list[Message]:
    given = [{"role": "user", "content": observation}] if isinstance(observation, str) else observation
    if not isinstance(given, list | tuple):
        raise InputError(f"{method} gave the observation {short_repr(observation)}, not text or a list of messages")
    messages = [prompts.validate_message(message, number) for number, message in enumerate(given, 1)]
    if prompts.size_of(Problem(id="", prompt=messages)) > MAX_OBSERVATION_BYTES:
        raise InputError(f"{method} gave an observation of more than {MAX_OBSERVATION_BYTES:,} bytes, the limit")
    return messages
