"""What a dry run finds out. Memory is in bytes, and time in seconds."""

from collections.abc import Mapping
from dataclasses import dataclass

from covey.types import Group


@dataclass(frozen=True, kw_only=True)
class MemoryEstimate:
    """For the longest prompt, with every response at its token limit."""

    device: str
    available: int
    """With what the process already holds."""
    always: Mapping[str, int]
    sampling: Mapping[str, int]
    learning: Mapping[str, int]
    """Sampling and learning take turns, so only the larger adds to the peak."""
    micro_batch_tokens: int
    lowered: bool
    """True if "auto" chose less than its fastest size."""
    advice: tuple[str, ...]
    """The settings to change if it does not fit, those of the largest parts first."""

    @property
    def peak(self) -> int:
        return sum(self.always.values()) + max(sum(self.sampling.values()), sum(self.learning.values()))

    @property
    def fits(self) -> bool:
        return self.peak <= self.available


@dataclass(frozen=True, kw_only=True)
class RunPlan:
    steps: int
    prompts: int
    group_size: int
    max_new_tokens: int
    max_turns: int
    updates: int
    epochs: int
    problems: int
    max_rounds: int | None
    """Of sampling in a step, under a filter."""
    evaluations: int
    test_problems: Mapping[str, int]
    test_samples: int


@dataclass(frozen=True, kw_only=True)
class TrialStep:
    """Measured on weights that were then thrown away. Times are scaled to a whole step, and a whole evaluation."""

    group: Group
    groups: int
    constant_groups: int
    """Of the groups sampled, those whose rewards were all equal."""
    truncated: float
    rounds: float
    """The rounds of sampling that a step can expect."""
    loading: float
    sampling: float
    """With grading, over all rounds."""
    learning: float
    full_learning: float
    """When no group is skipped or filtered out."""
    evaluation: float
    peak_memory: int

    @property
    def step(self) -> float:
        return self.sampling + self.learning

    @property
    def full_step(self) -> float:
        return self.sampling + self.full_learning

    def total(self, plan: RunPlan, step: float) -> float:
        return self.loading + plan.steps * step + plan.evaluations * self.evaluation


@dataclass(frozen=True, kw_only=True)
class DryRun:
    problem_id: str
    prompt: str
    """As the model sees it."""
    prompt_tokens: int
    plan: RunPlan
    memory: MemoryEstimate
    trial: TrialStep | None
    """None if the run would not fit, so that no weights were loaded."""


def is_constant(group: Group) -> bool:
    return len(set(map(group.total, group.episodes)) - {None}) < 2
