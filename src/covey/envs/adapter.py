"""The interface through which a run uses whatever `task.environment` names."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

from covey.envs.base import Environment
from covey.envs.tools import MAX_CALLS_PER_REPLY, Tool
from covey.rewards.config import RewardConfig
from covey.rewards.failures import Watchdog
from covey.types import Problem, Row

MakeEnv = Callable[[Problem, int], Environment]
Rewards = tuple[RewardConfig, ...]
Schemas = Sequence[Mapping[str, Any]]

HELD_OUT = 200
TRAIN_SIZE = 1000


@dataclass(frozen=True, kw_only=True)
class EnvOptions:
    """What a run tells an adapter before its first episode."""

    timeout: float = 60.0
    """The time limit for one call to an environment, in seconds."""
    max_open: int | None = None
    """`rollout.max_environments`."""
    processes: int = 1
    tools: Sequence[Tool] = ()
    """`task.tools`."""
    max_calls: int = MAX_CALLS_PER_REPLY
    watchdog: Watchdog | None = None
    warn: Callable[[str], None] = field(default=lambda text: None)


class Adapter:
    """Supplies the environments of one kind, and what that kind decides about rows, tools and rewards.

    Creating an adapter is cheap and contacts nothing, since that happens whenever a config is read.
    """

    writes_prompts: ClassVar[bool] = True
    """Whether an environment may supply the whole prompt, so that a row needs none."""
    takes_tools: ClassVar[bool] = False
    """Whether `task.tools` can be added to an environment's own."""
    lives_until_graded: ClassVar[bool] = False
    """Whether rewards read the environments, so that a batch holds all of its own at once."""
    agent: ClassVar[str | None] = None
    """For environments that call the model themselves, the agent function that plays them. `open` is then unused."""
    notes: Sequence[str] = ()
    """What to tell the user about how such an environment is run. It is set once its rows have been read."""
    max_open: int | None = None
    """The most environments that one process can have open, if `open` has found a limit."""

    def rows(self, split: str) -> Sequence[Row] | None:
        """Return the rows of a split, for a task that has no data. By default each is a seed."""
        return [{"seed": seed} for seed in split_range(split)]

    def describe(self) -> None:
        """Find out what `schemas` needs, and raise `InputError` if the environment cannot tell."""

    def schemas(self, row: Row) -> Schemas:
        """Return the schemas of the tools that the row's environment has."""
        return ()

    def rewards(self, chosen: Rewards | None) -> Rewards:
        """Return the rewards that grade episodes, given those that the config or the task has chosen."""
        raise NotImplementedError

    def open(self, first: Problem, options: EnvOptions) -> MakeEnv:
        """Get ready to run episodes of problems like `first`, and return what creates their environments."""
        raise NotImplementedError


class NativeAdapter(Adapter):
    """Supplies instances of a subclass of `Environment`."""

    writes_prompts = False

    def __init__(self, make: MakeEnv) -> None:
        self.make = make

    def rows(self, split: str) -> None:
        return None

    def rewards(self, chosen: Rewards | None) -> Rewards:
        return chosen or (RewardConfig.read("environment"), RewardConfig.read({"name": "success", "weight": 0.0}))

    def open(self, first: Problem, options: EnvOptions) -> MakeEnv:
        return self.make


def split_range(split: str) -> range:
    """Return the positions that a split takes in an endless sequence of problems."""
    first = ("test", "validation", "train").index(split) * HELD_OUT
    return range(first, first + (TRAIN_SIZE if split == "train" else HELD_OUT))
