"""Listwise objectives, which treat a group as one distribution over responses and move it towards a target.

In LPO (arXiv 2605.06139), a response's score s is its mean log-ratio, P = softmax(s), and the target is w* =
softmax(A). Softmax is shift-invariant, so the advantage A acts as R/τ: `grpo` gives τ = std R, `dr-grpo` gives τ = 1,
and `maxrl` gives τ = mean R.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, ClassVar, Literal

from pydantic import NonNegativeFloat, PositiveFloat

from covey.algorithm.inputs import Lists, Tokens
from covey.algorithm.objectives import ClipLow
from covey.algorithm.parts import Aggregation, ListwiseObjective
from covey.algorithm.statistics import token_mean

if TYPE_CHECKING:
    from torch import Tensor

_MASKED_LOGIT = -1e30  # finite, so that a list with no graded response stays finite too


class Lpo(ListwiseObjective):
    """Base class for LPO objectives, which weight each response by W = −K·∂KL/∂s.

    A token's gradient is −W·∇log π, without the importance ratio ρ. It is 0 once ρ is outside the clip range.
    """

    silent_at_zero: ClassVar[bool] = True

    clip: bool = True
    """Zero a token's gradient once its ratio leaves the clip range."""
    clip_low: ClipLow = 0.2
    """How far the ratio may fall below 1."""
    clip_high: NonNegativeFloat = 0.2
    """How far the ratio may rise above 1."""

    def divergence(self, log_policy: Tensor, log_target: Tensor) -> tuple[Tensor, Tensor]:
        """Return each group's KL, [G], and its gradient with respect to the scores, [G, K]."""
        raise NotImplementedError

    def response_weights(self, lists: Lists) -> Tensor:
        scores = token_mean(lists.log_ratio.double().clamp(-5, 5), lists.mask)
        log_policy = scores.where(lists.graded, _MASKED_LOGIT).log_softmax(-1)
        log_target = lists.advantages.double().where(lists.graded, _MASKED_LOGIT).log_softmax(-1)
        kl, gradient = self.divergence(log_policy, log_target)
        lists.log("listwise_kl", kl)
        return -lists.graded.sum(-1, keepdim=True) * gradient.where(lists.graded, 0.0)

    def __call__(self, tokens: Tokens) -> Tensor:
        weights, log_ratio = tokens.advantages, tokens.log_ratio.detach()
        if not self.clip:
            return -weights * tokens.logprobs
        too_high = (weights > 0) & (log_ratio > math.log1p(self.clip_high))
        too_low = (weights < 0) & (log_ratio < math.log1p(-self.clip_low))
        clipped = too_high | too_low
        tokens.log("clipped", clipped[tokens.mask])
        return -weights * tokens.logprobs.where(~clipped, tokens.logprobs.detach())


class LpoForward(Lpo):
    """Minimises KL(w* ‖ P) over each group: W = K·(w* − P). LPO, arXiv 2605.06139."""

    def divergence(self, log_policy: Tensor, log_target: Tensor) -> tuple[Tensor, Tensor]:
        target = log_target.exp()
        return (target * (log_target - log_policy)).sum(-1), log_policy.exp() - target


class LpoReverse(Lpo):
    """Minimises KL(P ‖ w*) over each group: W = −K·P·(d − Σ P·d), d = s − A. LPO, arXiv 2605.06139."""

    def divergence(self, log_policy: Tensor, log_target: Tensor) -> tuple[Tensor, Tensor]:
        policy, gap = log_policy.exp(), log_policy - log_target
        kl = (policy * gap).sum(-1)
        return kl, policy * (gap - kl[:, None])


class LpoPointwise(LpoForward):
    """Drops the P term from `lpo-forward`: W = K·w*, so every response is pushed up. An ablation in the LPO paper."""

    def divergence(self, log_policy: Tensor, log_target: Tensor) -> tuple[Tensor, Tensor]:
        return super().divergence(log_policy, log_target)[0], -log_target.exp()


class Tpo(ListwiseObjective):
    """Minimises −Σ q·log P over each group, with target q = softmax(log P_old + A/eta). TPO, arXiv 2604.06159.

    P is the softmax of the responses' log-probs, so the response weights are W = K·(q − P).
    """

    silent_at_zero: ClassVar[bool] = True

    aggregation: Aggregation = "sequence-sum"
    eta: PositiveFloat = 1.0
    """Higher values keep the target closer to the old policy."""
    score: Literal["sum", "mean"] = "sum"
    """How a response's token log-probs are combined. With long responses, sums put almost all of P on the most likely
    one. The mean is our own addition."""

    def response_weights(self, lists: Lists) -> Tensor:
        assert lists.old_logprobs is not None
        listed = lists.graded & lists.mask.any(-1)  # with no tokens, a response would seem certain
        divisor = lists.mask.sum(-1).clamp(min=1) if self.score == "mean" else 1
        old, log_ratio = (
            t.double().where(lists.mask, 0.0).sum(-1) / divisor for t in (lists.old_logprobs, lists.log_ratio)
        )
        log_policy = (old + log_ratio).where(listed, _MASKED_LOGIT).log_softmax(-1)
        log_target = (old + lists.advantages / self.eta).where(listed, _MASKED_LOGIT).log_softmax(-1)
        lists.log("listwise_kl", (log_target.exp() * (log_target - log_policy)).sum(-1))
        return listed.shape[1] * (log_target.exp() - log_policy.exp()) / divisor

    def __call__(self, tokens: Tokens) -> Tensor:
        return -tokens.advantages * tokens.logprobs
