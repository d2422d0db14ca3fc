"""One episode against an environment, as a script that says what it is waiting for."""

from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from covey.errors import InputError, brief
from covey.rewards.results import Fault, as_reward
from covey.rollout.hosts import EnvCall
from covey.tasks import prompts
from covey.tasks.environment import Environment
from covey.types import Ending, Message, Problem, Step, Turn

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
