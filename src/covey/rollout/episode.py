"""Running episodes against environments, many at a time, with a model or an expert as the policy."""

import sys
from collections import deque
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from covey.chat.conversation import Conversation
from covey.chat.renderer import ChatRenderer
from covey.data import prompts
from covey.engine.protocol import Completion, Engine, Sampling, token_limit
from covey.envs.base import Environment
from covey.envs.executor import EnvCall, EnvExecutor
from covey.errors import InputError, brief
from covey.rewards.failures import Watchdog
from covey.rewards.results import ENVIRONMENT, Fault, as_reward
from covey.rollout.config import RolloutConfig
from covey.types import Ending, Message, Problem, Step, Turn
from covey.utils.seeds import derive_seeds

MAX_OBSERVATION_BYTES = 1_000_000

Make = Callable[[Problem, int], Environment]


@dataclass(frozen=True)
class TurnRequest:
    """Asks for the next turn. The answer is a `Turn`, or None if there is no room for one."""

    problem: Problem
    """With the environment's opening in its prompt."""
    last: Turn | None


@dataclass(kw_only=True)
class EpisodeState:
    """An episode before it is graded."""

    problem: Problem
    turns: list[Turn] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)
    opening: Sequence[Message] = ()
    ending: Ending | None = None
    fault: Fault | None = None
    environment: Environment | None = None

    @property
    def messages(self) -> list[Message]:
        """All that followed the prompt and the opening."""
        return [m for turn in self.turns for m in ({"role": "assistant", "content": turn.text}, *turn.observation)]


EpisodeCoroutine = Generator[EnvCall | TurnRequest, Any, None]


class _Broken(Exception):
    def __init__(self, fault: Fault) -> None:
        self.fault = fault


def run_episode(play: EpisodeState, make: Make, seed: int, max_turns: int | None) -> EpisodeCoroutine:
    """Fills in `play`. Any answer may be a `Fault`, which ends the episode. With 0 turns it only opens and closes."""
    try:
        play.environment = environment = _unless_fault((yield lambda: make(play.problem, seed)))
        if not isinstance(environment, Environment):
            play.environment = None
            raise InputError(f"is {brief(environment)}, not a covey.Environment")
        environment.max_turns = max_turns or environment.max_turns  # so that it can plan by the limit
        play.ending = yield from _turns(play, environment, 0 if max_turns == 0 else environment.max_turns)
    except _Broken as broken:
        play.fault = broken.fault
    except InputError as error:
        play.fault = Fault("wrong-type", str(error))
    if play.environment is not None and (play.fault is None or play.fault.kind != "timeout"):
        closed = yield play.environment.close
        play.fault = play.fault or (closed if isinstance(closed, Fault) else None)
    play.environment = None
    if play.fault is not None:
        play.ending = "failed"


def _turns(play: EpisodeState, environment: Environment, most: int) -> Generator[EnvCall | TurnRequest, Any, Ending]:
    if not isinstance(most, int) or most < 0:
        raise InputError(f"max_turns should be a whole number, not {brief(most)}")
    problem, opening = play.problem, _unless_fault((yield environment.reset))
    if opening is not None and (messages := _as_messages(opening, "reset")):
        play.opening = messages
        problem = replace(problem, prompt=prompts.with_opening(problem.prompt, messages))
    for _ in range(most):
        turn: Turn | None = _unless_fault((yield TurnRequest(problem, play.turns[-1] if play.turns else None)))
        if turn is None and not play.turns:
            raise InputError("the prompt leaves no room for a reply, in the context or rollout.max_episode_tokens")
        if turn is None:
            return "tokens"
        play.turns.append(turn)
        step = _checked(_unless_fault((yield lambda reply=turn.text: environment.step(reply))))  # type: ignore[misc]
        said = step.observation or not step.done
        observation = _as_messages(step.observation, "step") if said else ()
        play.turns[-1] = replace(turn, observation=observation, invalid=step.invalid)
        play.steps.append(replace(step, observation=observation))
        if step.done:
            return "done"
    return "turns"


def _unless_fault(answer: Any) -> Any:
    if isinstance(answer, Fault):
        raise _Broken(answer)
    return answer


def _checked(step: Any) -> Step:
    """In Python's own types, whatever library the environment computed them with."""
    if not isinstance(step, Step):
        raise InputError(f"step returned {brief(step)}, not a covey.Step")
    if not isinstance(reward := as_reward(step.reward), float):
        raise InputError(f"step gave the reward {brief(step.reward)}, not a finite number")
    success = None if step.success is None else bool(step.success)
    return Step(step.observation, reward=reward, done=bool(step.done), success=success, invalid=bool(step.invalid))


def _as_messages(observation: Any, method: str) -> list[Message]:
    given = [{"role": "user", "content": observation}] if isinstance(observation, str) else observation
    if not isinstance(given, list | tuple):
        raise InputError(f"{method} gave the observation {brief(observation)}, not text or a list of messages")
    messages = [prompts.checked_message(message, number) for number, message in enumerate(given, 1)]
    if prompts.size_of(Problem(id="", prompt=messages)) > MAX_OBSERVATION_BYTES:
        raise InputError(f"{method} gave an observation of more than {MAX_OBSERVATION_BYTES:,} bytes, the limit")
    return messages


@dataclass(frozen=True, kw_only=True)
class EnvFactory:
    """The environments of one source of problems."""

    make: Make
    instant: bool = False
    max_turns: int = 0
    """As the first of them had it, or as set. For estimates only."""
    watchdog: Watchdog | None = None
    """Told how the environments do, while episodes are still being played."""


class PolicyClient(Protocol):
    """What answers for the assistant: a model, or a scripted expert."""

    @property
    def busy(self) -> bool: ...

    def ask(self, episode: int, seed: int, play: EpisodeState, speak: TurnRequest) -> None: ...

    def advance(self) -> Sequence[tuple[int, Turn | Fault | None]]:
        """Work a little, and give the answers that are ready."""

    def release(self, episode: int) -> None: ...


def run_episodes(
    starts: Sequence[tuple[Problem, int]],
    worlds: Mapping[str, EnvFactory],
    speaker: PolicyClient,
    config: RolloutConfig,
    at_once: int,
    max_turns: int | None,
) -> list[EpisodeState]:
    """An episode for each problem and seed."""
    table = _Table(starts, worlds, speaker, EnvExecutor(config.environment_timeout), max_turns)
    with redirect_stdout(sys.stderr):
        try:
            table.run(at_once, config.lockstep)
        finally:
            table.clear()
    return table.plays


class _Table:
    def __init__(
        self,
        starts: Sequence[tuple[Problem, int]],
        worlds: Mapping[str, EnvFactory],
        speaker: PolicyClient,
        hosts: EnvExecutor,
        max_turns: int | None,
    ) -> None:
        self.plays = [EpisodeState(problem=problem) for problem, _ in starts]
        self._seeds = [seed for _, seed in starts]
        self._worlds = [worlds[problem.source] for problem, _ in starts]
        self._speaker, self._hosts, self._max_turns = speaker, hosts, max_turns
        self._scripts: dict[int, EpisodeCoroutine] = {}

    def run(self, at_once: int, lockstep: bool) -> None:
        hosts, speaker, unopened = self._hosts, self._speaker, deque(range(len(self.plays)))
        while unopened or self._scripts:
            while unopened and len(self._scripts) < at_once:
                self._open(unopened.popleft())
            answers = hosts.answers(at_least=hosts.pending if lockstep else int(not speaker.busy))
            # Environments go first, so that as many turns as can be share the model's next pass.
            for episode, answer in answers or speaker.advance():
                self._go_on(episode, answer)

    def clear(self) -> None:
        """After an interrupt, or an error of our own."""
        for episode in self._scripts:
            environment = self.plays[episode].environment
            self._hosts.dismiss(episode, None if environment is None else environment.close)

    def _open(self, episode: int) -> None:
        [seed] = derive_seeds(1, self._seeds[episode], "environment")
        self._scripts[episode] = run_episode(self.plays[episode], self._worlds[episode].make, seed, self._max_turns)
        self._go_on(episode, None)

    def _go_on(self, episode: int, answer: Any) -> None:
        play, world = self.plays[episode], self._worlds[episode]
        steps = len(play.steps)
        try:
            wanted = self._scripts[episode].send(answer)
        except StopIteration:
            del self._scripts[episode]
            self._hosts.dismiss(episode)
            self._speaker.release(episode)
            if world.watchdog is not None and play.fault is not None:
                world.watchdog.see(ENVIRONMENT, play.problem.id, play.fault)
            return
        # One turn shows that it can work. Whole episodes would mislead, since those that fail are the first to end.
        if world.watchdog is not None and len(play.steps) > steps:
            world.watchdog.see(ENVIRONMENT, play.problem.id, None)
        if isinstance(wanted, TurnRequest):
            self._speaker.ask(episode, self._seeds[episode], play, wanted)
        else:
            self._hosts.call(episode, wanted, world.instant)


class ExpertClient:
    """For a problem whose id is in `written` it gives those replies instead, and then stops."""

    def __init__(self, written: Mapping[str, Sequence[str]] = {}) -> None:
        self._written = written
        self._asked: list[tuple[int, EpisodeState]] = []

    @property
    def busy(self) -> bool:
        return bool(self._asked)

    def ask(self, episode: int, seed: int, play: EpisodeState, speak: TurnRequest) -> None:
        self._asked.append((episode, play))

    def advance(self) -> Sequence[tuple[int, Turn | Fault | None]]:
        asked, self._asked = self._asked, []
        return [(episode, _reply(play, self._written.get(play.problem.id))) for episode, play in asked]

    def release(self, episode: int) -> None:
        """It keeps nothing between turns."""


def _reply(play: EpisodeState, written: Sequence[str] | None) -> Turn | Fault | None:
    assert play.environment is not None
    if written is not None and len(play.turns) == len(written):
        return None
    try:
        text = play.environment.expert() if written is None else written[len(play.turns)]
    except Exception as error:
        return Fault.of(error)
    if not isinstance(text, str):
        return Fault("wrong-type", f"expert returned {brief(text)}, not text")
    return Turn(prompt_ids=(), response_ids=(), logprobs=(), entropies=(), text=text, truncated=False, policy_version=0)


def as_turn(prompt_ids: tuple[int, ...], completion: Completion, renderer: ChatRenderer, version: int) -> Turn:
    return Turn(
        prompt_ids=prompt_ids,
        response_ids=tuple(completion.token_ids),
        logprobs=tuple(completion.logprobs),
        entropies=tuple(completion.entropies),
        text=renderer.decode(completion.token_ids),
        truncated=completion.truncated,
        policy_version=version,
        fired=tuple(completion.fired),
        changed=tuple(completion.changed),
    )


class EngineClient:
    def __init__(self, engine: Engine, renderer: ChatRenderer, sampling: Sampling, context: int | None) -> None:
        self._session, self._version = engine.session(sampling), engine.version
        self._renderer, self._sampling, self._context = renderer, sampling, context
        self._conversations: dict[int, Conversation] = {}
        self._asked: dict[int, tuple[int, ...]] = {}
        self._refused: list[tuple[int, Fault | None]] = []

    @property
    def busy(self) -> bool:
        return bool(self._refused) or self._session.busy

    def ask(self, episode: int, seed: int, play: EpisodeState, speak: TurnRequest) -> None:
        try:
            if speak.last is None:
                self._conversations[episode] = Conversation(self._renderer, speak.problem)
            else:
                self._conversations[episode].add(speak.last.text, speak.last.response_ids, speak.last.observation)
                [seed] = derive_seeds(1, seed, len(play.turns))
        except InputError as error:
            self._refused.append((episode, Fault("wrong-type", str(error))))
            return
        self._asked[episode] = ids = self._conversations[episode].ids
        if (limit := token_limit(len(ids), self._sampling.max_new_tokens, self._context)) > 0:
            self._session.submit(episode, ids, seed, limit)
        else:
            self._refused.append((episode, None))

    def advance(self) -> Sequence[tuple[int, Turn | Fault | None]]:
        if refused := self._refused:
            self._refused = []
            return refused
        finished = sorted(self._session.advance(), key=lambda pair: pair[0])
        return [(e, as_turn(self._asked[e], completion, self._renderer, self._version)) for e, completion in finished]

    def release(self, episode: int) -> None:
        self._session.release(episode)
        self._conversations.pop(episode, None)
        self._asked.pop(episode, None)
