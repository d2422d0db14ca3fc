"""The base class for environments."""

from collections.abc import Awaitable
from copy import deepcopy
from random import Random
from typing import ClassVar

from covey.types import FinishedEnvironment, Message, Observation, Problem, Step


class Environment:
    """The environment of one episode. The model first sees the problem's prompt, and `step` answers each of its
    replies.

    `reset`, `step`, `score` and `close` may be `async`.
    """

    max_turns: int = 10
    """The turn limit. `rollout.max_turns` overrides it."""
    instant: ClassVar[bool] = False
    """Set this if no method can block or hang. They then run in the sampling thread, with no time limit."""
    _finished: FinishedEnvironment | None = None  # what `close` leaves for the rewards

    def __init__(self, problem: Problem, seed: int) -> None:
        self.problem = problem
        self.random = Random(seed)
        """A random generator that is seeded per episode, and gives the same values when a run is repeated."""
        self.message: Message = {}
        """The reply that `step` is given, parsed into `content`, `reasoning_content` and `tool_calls`."""

    def reset(self) -> Observation | Awaitable[Observation | None] | None:
        """Set up the episode. Returned text is appended to the prompt, and returned messages follow it."""
        return None

    def step(self, reply: str) -> Step | Awaitable[Step]:
        """Act on the model's reply, and return the observation and reward."""
        raise NotImplementedError(f"{type(self).__name__} has no step method")

    def score(self, reply: str) -> float | Awaitable[float | None] | None:
        """Return how good a reply would be as the next step, without taking it. Rollout parts such as `slate` ask.

        In an `instant` environment, the default is the reward of `step` on a deep copy.
        """
        if not self.instant:
            raise NotImplementedError(f"{type(self).__name__} has no score method; add one, or use another scorer")
        step = deepcopy(self, {id(self.problem): self.problem}).step(reply)
        return step.reward if isinstance(step, Step) else _reward_of(step)

    def close(self) -> Awaitable[None] | None:
        """Free any resources. It is called when the episode ends, unless the environment has timed out."""
        return None

    def expert(self) -> str:
        """Return a good reply for the current state. `covey expert` uses it to write demonstrations."""
        raise NotImplementedError(f"{type(self).__name__} has no expert method")


async def _reward_of(step: Awaitable[Step]) -> float:
    return (await step).reward
