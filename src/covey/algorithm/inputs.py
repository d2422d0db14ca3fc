"""What the parts of an algorithm are given."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from random import Random
from typing import TYPE_CHECKING

from covey.types import Group, Problem

if TYPE_CHECKING:
    from torch import Tensor


def _discard(name: str, values: Tensor) -> None:
    """The log of a part that is called outside a run."""


@dataclass(frozen=True, kw_only=True)
class Batch:
    """A whole step's groups, as an advantage estimator sees them."""

    rewards: Tensor
    """[G, K, R], float64, unweighted. NaN where a reward did not apply. A `failed` response has each reward's worst
    value in the batch. Sizes above 1e12 are compressed to a log scale."""
    reward_weights: Tensor
    """[G, R]"""
    reward_names: tuple[str, ...]
    graded: Tensor
    """[G, K]. False where the total is unknown: no reward applied, or one failed on the whole batch."""
    outcomes: Tensor
    """[G, K]. 1 or 0 by the success rule, or the reward itself where it is judged by its mean, or NaN."""
    lengths: Tensor
    """[G, K], in sampled tokens."""
    max_length: int
    """The most tokens in one turn: `rollout.max_new_tokens`."""
    mask: Tensor
    """[G, K, T]. True at the tokens that are trained on."""
    old_logprobs: Tensor
    """[G, K, T], under the policy as it was before this step."""
    sampler_logprobs: Tensor
    """[G, K, T], as the engine gave them. NaN at tokens that it did not sample in their present context."""
    turn_index: Tensor
    """[G, K, T]. The turn that each token belongs to, from 0. −1 in the padding."""
    turn_rewards: Tensor
    """[G, K, T]. On each turn's last token, the weighted sum of its own terms of the rewards. 0 elsewhere."""
    failed: Tensor | None = None
    """[G, K]. True where the environment or a weighted reward failed. A run always gives it."""
    groups: Sequence[Group] = ()
    """What the tensors were made from, for a part that reads prompts, replies or observations."""
    old_entropy: Tensor | None = None
    """[G, K, T], of the policy before this step. Given if a part `needs` it."""
    old_square_sums: Tensor | None = None
    """[G, K, T]: Σ π(v)² over the vocabulary, of the same. Given if a part `needs` it."""
    ref_logprobs: Tensor | None = None
    """[G, K, T], under the model that the run started from. Given if a part `needs` it."""
    values: Tensor | None = None
    """[G, K, T]: the critic's, just before each `scored` token, from before this step. Given if a part `needs` it."""
    log: Callable[[str, Tensor], None] = _discard
    """Adds the mean of some values to the step's metrics."""

    @property
    def total(self) -> Tensor:
        """[G, K]: the weighted sum of the rewards that apply. NaN where the response is not graded."""
        return (self.rewards * self.reward_weights[:, None]).nansum(-1).where(self.graded, float("nan"))

    def with_failed_last(self, values: Tensor) -> Tensor:
        """[G, K]: the values, with each failed response's lowered to the lowest among its group's graded ones."""
        if self.failed is None:
            return values
        lowest = values.where(self.graded, float("inf")).amin(1, keepdim=True)
        return lowest.where(self.failed & self.graded, values)

    @property
    def scored(self) -> Tensor:
        """[G, K, T]. True at the tokens that are trained on and whose response is graded."""
        return self.mask & self.graded[..., None]

    def token_rewards(self, by_turn: bool = False) -> Tensor:
        """[G, K, T], summing to `total`: on the last token, less what `by_turn` leaves at each turn's end."""
        own = self.turn_rewards if by_turn else self.turn_rewards.new_zeros(self.mask.shape)
        last = self.mask.cumsum(-1) == self.lengths[..., None]
        return (own + (self.total - own.sum(-1))[..., None].where(last, 0.0)).where(self.scored, 0.0)


@dataclass(frozen=True, kw_only=True)
class Tokens:
    """A micro-batch, as an objective sees it. Every tensor is [N, T]."""

    logprobs: Tensor
    """Under the current policy, with a gradient."""
    old_logprobs: Tensor
    advantages: Tensor
    """With the token weights applied. For a listwise objective, its own response weights."""
    mask: Tensor
    turn_index: Tensor | None = None
    """The turn that each token belongs to, from 0. −1 in the padding. A run always gives it."""
    ref_logprobs: Tensor | None = None
    values: Tensor | None = None
    entropy: Tensor | None = None
    """Under the current policy, with a gradient. Given if the objective `needs` it."""
    log: Callable[[str, Tensor], None] = _discard
    """Adds the mean of some values to the step's metrics."""

    @property
    def log_ratio(self) -> Tensor:
        # The bound only keeps exp() finite.
        return (self.logprobs - self.old_logprobs).clamp(-20, 20)


@dataclass(frozen=True, kw_only=True)
class Lists:
    """Whole groups, as a listwise objective sees them. No tensor has a gradient."""

    log_ratio: Tensor
    """[G, K, T]: current less old log-probs."""
    mask: Tensor
    """[G, K, T]"""
    advantages: Tensor
    """[G, K]"""
    graded: Tensor
    """[G, K]. A response that is not graded is left out of its list."""
    old_logprobs: Tensor | None = None
    """[G, K, T]. A run always gives them."""
    log: Callable[[str, Tensor], None] = _discard


@dataclass(frozen=True, kw_only=True)
class Pool:
    """One training source, as a curriculum sees it. A problem is named by its place in `problems`."""

    source: str
    problems: Sequence[Problem]
    usual: Sequence[int]
    """The places that would come next with no curriculum."""
    step: int
    random: Random
    """The same on every rank, and after resuming."""

    @property
    def wanted(self) -> int:
        return len(self.usual)
