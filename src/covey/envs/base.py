"""What an environment is."""

from collections.abc import Awaitable
from random import Random
from typing import ClassVar

from covey.types import Observation, Problem, Step


class Environment:
    """The world of one episode. The model first sees the problem's prompt, and `step` answers each of its replies.

    `reset`, `step` and `close` may be `async`.
    """

    max_turns: int = 10
    """Unless `rollout.max_turns` is set."""
    instant: ClassVar[bool] = False
    """True if it never waits and cannot hang. It then runs in the sampler's thread, with no time limit."""

    def __init__(self, problem: Problem, seed: int) -> None:
        self.problem = problem
        self.random = Random(seed)
        """Its own for each episode, and the same when a run is repeated."""

    def reset(self) -> Observation | Awaitable[Observation | None] | None:
        """Set up. Text that it returns is added to the prompt, and messages follow the prompt."""
        return None

    def step(self, reply: str) -> Step | Awaitable[Step]:
        raise NotImplementedError(f"{type(self).__name__} has no step method")

    def close(self) -> Awaitable[None] | None:
        """Called when the episode is over, unless the environment hangs."""
        return None

    def expert(self) -> str:
        """A good reply in the present state, for `covey expert`."""
        raise NotImplementedError(f"{type(self).__name__} has no expert method")
