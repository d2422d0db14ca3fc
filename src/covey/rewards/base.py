"""The base class of the built-in rewards. To add one, subclass `Reward` and list it in `registry.REWARDS`."""

from collections.abc import Callable
from typing import Any, ClassVar

from covey.types import Problem, Response
from covey.utils.settings import Section


class Reward(Section):
    """A built-in reward. Its fields are its settings, and `covey list` shows the first line of its docstring.

    The module that defines a reward is imported when the config is read, so it should import slow libraries lazily.
    """

    right_at: ClassVar[float | None] = 1.0
    """The lowest value that counts as correct, or None if the reward does not measure correctness."""
    runs_inline: ClassVar[bool] = False
    """True if `score` is fast on any input and runs no untrusted code, so it needs no worker."""

    @property
    def needs_token_ids(self) -> bool:
        """Whether `score` reads `Response.token_ids`."""
        return False

    def time_limit(self, problem: Problem) -> float:
        """Return the default timeout for one response, in seconds. The `timeout` setting overrides it."""
        return 10.0

    def check(self) -> None:
        """Raise `InputError` if this reward cannot work on this machine. It is called before the model loads."""

    def prepare(self) -> None:
        """Import slow libraries. It is called once per worker, and does not count towards the timeout."""

    def validate_problem(self, problem: Problem) -> str | None:
        """Return the reason why a problem cannot be graded, such as an unreadable answer, or None if it can be."""
        return None

    def score(self, response: Response) -> float | None:
        """Return the reward, or None if it does not apply to the problem. An exception is a failure, never a 0."""
        raise NotImplementedError


class ModelReward(Reward):
    """A built-in reward that asks another model. It runs in the training process, and holds its own time limits."""

    right_at: ClassVar[float | None] = None

    def load(self, label: str, warn: Callable[[str], None]) -> Any:
        """Load or reach the model, and return an object with `UserFunction`'s `describe` and `score`, and a `close`."""
        raise NotImplementedError
