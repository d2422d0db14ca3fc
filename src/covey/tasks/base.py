"""What a task is."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Final, Literal

from pydantic import ConfigDict

from covey.envs.base import Environment
from covey.types import Problem, Row
from covey.utils.settings import Section

Split = Literal["train", "validation", "test"]

DEFAULTS_VERSION: Final = 2
"""The current value of `task.defaults_version`."""


class Task(Section):
    """A kind of problem: where its rows come from, how to read one, and how to grade it.

    Its fields are its settings, given in the same table as its `name`.
    """

    model_config = ConfigDict(ignored_types=(type,))  # for `environment = MyEnvironment`

    rewards: ClassVar[Sequence[str | Mapping[str, Any]]] = ("math",)
    """Used unless the config lists its own. Each is written as in `[[rewards]]`."""
    success: ClassVar[Mapping[str, Any] | None] = None
    """What 'correct' means, written as `task.success` is."""
    hub: ClassVar[Mapping[Split, str]] = {}
    """Where a split comes from when the user gives no file: `hf:owner/name[/subset]@split`."""

    _defaults_version: int = DEFAULTS_VERSION

    def _default_success(self) -> Mapping[str, Any] | None:
        """Return the success rule. A built-in task overrides this if the rule depends on its settings."""
        return self.success

    def rows(self, split: Split) -> Sequence[Row] | None:
        """Generate a split, the same every time. None if this task does not generate it."""
        return None

    def read_file(self, path: str, split: Split) -> Sequence[Row] | None:
        """Read a file that the ordinary readers cannot. None leaves it to them."""
        return None

    def convert(self, row: Row) -> Row:
        """Turn a row as published into one with `prompt`, `answer` and, if it has any, `tools`.

        The result is laid over the row, and what it leaves out is found under the usual column names.
        Raise `InputError` with the cause if the row is bad: the caller adds the file and line.
        """
        return {}

    def environment(self, problem: Problem, seed: int) -> Environment:
        """Define this, or set it to a class, to give the task several turns. It is called once for each episode."""
        raise NotImplementedError
