"""What a built-in reward is."""

from typing import ClassVar

from covey.types import Problem, Response
from covey.utils.settings import Section


class Reward(Section):
    """A built-in reward: its fields are its settings, and its docstring's first line is what `covey list` shows.

    The module that defines one is imported when the config is read, so it imports slow libraries only when used.
    """

    right_at: ClassVar[float | None] = 1.0
    """The value at which a response is right. None for a reward that is not right or wrong."""
    runs_inline: ClassVar[bool] = False
    """True if `score` is quick on any input and runs nothing untrusted, so that it needs no worker."""

    @property
    def needs_token_ids(self) -> bool:
        return False

    def time_limit(self, problem: Problem) -> float:
        """Seconds that one response may take before its worker is killed, unless the user sets `timeout`."""
        return 10.0

    def check(self) -> None:
        """Raise `InputError` if this reward cannot work on this machine. Called before a model loads."""

    def prepare(self) -> None:
        """Do slow imports. Called once in each worker, outside the time limit."""

    def validate_problem(self, problem: Problem) -> str | None:
        """Why no response to this problem can be graded, such as an unreadable answer. Called before training."""
        return None

    def score(self, response: Response) -> float | None:
        """None if the reward does not apply, or `validate_problem` objects. An exception counts as a failure, never as 0."""
        raise NotImplementedError
