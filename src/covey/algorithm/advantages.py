"""Advantage estimators. R is a response's weighted total reward, and means are over its group unless said."""

from __future__ import annotations

from typing import TYPE_CHECKING, ClassVar, Literal

from pydantic import NonNegativeFloat, PositiveFloat

from covey.algorithm.inputs import Batch
from covey.algorithm.parts import Advantage
from covey.algorithm.statistics import centred, count, std, token_mean, whiten_tokens, z_score
from covey.errors import InputError

if TYPE_CHECKING:
    from torch import Tensor


class GroupAdvantage(Advantage):
    def compares_within_group(self) -> bool:
        return True


class Grpo(GroupAdvantage):
    """A = (R − mean R)/(std R + eps). GRPO, arXiv 2402.03300."""

    eps: NonNegativeFloat = 1e-6
    """Added to the std."""
    std: Literal["group", "batch"] = "group"
    """Whose std divides. It is over n − 1."""

    def __call__(self, batch: Batch) -> Tensor:
        if self.std == "group":
            return z_score(batch.total, 1, self.eps)
        deviations = centred(batch.total, 1)
        return (deviations / (std(batch.total.flatten(), 0) + self.eps)).where(deviations != 0, 0.0)


class DrGrpo(GroupAdvantage):
    """A = R − mean R. Dr.GRPO, arXiv 2503.20783."""

    def __call__(self, batch: Batch) -> Tensor:
        return centred(batch.total, 1)


class FixedTemperature(GroupAdvantage):
    """A = (R − mean R)/temperature, which gives LPO the target softmax(R/temperature)."""

    temperature: PositiveFloat = 1.0
    """A lower one gives a sharper target."""

    def __call__(self, batch: Batch) -> Tensor:
        return centred(batch.total, 1) / self.temperature


class Rloo(GroupAdvantage):
    """A = R less the mean of the group's other rewards. RLOO, arXiv 2402.14740."""

    def __call__(self, batch: Batch) -> Tensor:
        size = count(batch.total, 1)
        return centred(batch.total, 1) * size / (size - 1).clamp(min=1)


class MaxRl(GroupAdvantage):
    """A = (R − mean R)/(mean R + eps), for rewards that are never negative. MaxRL."""

    eps: PositiveFloat = 1e-6
    """Added to the mean."""

    def __call__(self, batch: Batch) -> Tensor:
        total = batch.total
        if batch.failed is not None:  # the worst values of several rewards may add up to less than any real total
            total = total.clamp(min=0).where(batch.failed, total)
        if (total < 0).any():
            raise InputError(
                f"algorithm.advantage: maxrl divides by the mean reward, so it cannot take a negative one "
                f"({total.nan_to_num(0.0).min():g}); shift the rewards, or choose another advantage"
            )
        return centred(total, 1) / (total.nanmean(1, keepdim=True).nan_to_num(0.0) + self.eps)


class FGrpo(GroupAdvantage):
    """A = (1 − p)^gamma·z, so that easy prompts count less. F-GRPO, arXiv 2602.06717.

    z is GRPO's advantage, and p the share of the group that the success rule calls right.
    """

    gamma: NonNegativeFloat = 0.5
    """0 gives GRPO."""
    eps: NonNegativeFloat = 1e-6
    """Added to the std."""

    def __call__(self, batch: Batch) -> Tensor:
        return (1 - _success_rates(batch, self.name)) ** self.gamma * z_score(batch.total, 1, self.eps)


class AGrae(GroupAdvantage):
    """A = z·(ω/√p + (1 − ω)/√(1 − p))/2, and if positive times min(1, ω/alpha). A-GRAE, arXiv 2602.05548.

    p is the group's success rate and ω the batch's, so hard prompts count more as the model improves. Our own
    addition is to hold p within 1/K of 0 and 1, where a second reward can still vary.
    """

    alpha: PositiveFloat = 1.0
    """Positive advantages are damped until the batch's success rate reaches it. The paper has 0.5 for images."""
    eps: NonNegativeFloat = 1e-6
    """Added to the std."""

    def __call__(self, batch: Batch) -> Tensor:
        least, skill = 1 / max(batch.outcomes.shape[1], 2), batch.outcomes.nanmean().nan_to_num(0.0)
        rates = _success_rates(batch, self.name).clamp(least, 1 - least)
        advantages = z_score(batch.total, 1, self.eps) * (skill / rates.sqrt() + (1 - skill) / (1 - rates).sqrt()) / 2
        return advantages.where(advantages < 0, advantages * (skill / self.alpha).clamp(max=1))


def _success_rates(batch: Batch, name: str) -> Tensor:
    """[G, 1]"""
    if (outside := batch.outcomes[(batch.outcomes < 0) | (batch.outcomes > 1)]).numel():
        raise InputError(
            f"algorithm.advantage: {name} needs a success rate, but responses are judged by a reward that is not "
            f"between 0 and 1 ({outside[0]:g}); say in task.success which value counts as right"
        )
    return batch.outcomes.nanmean(1, keepdim=True).nan_to_num(0.0)


class Gdpo(GroupAdvantage):
    """A = Σ weight·z(reward), each z within the group, then normalised over the batch. GDPO, arXiv 2601.05242.

    A missing reward stays out of its mean and std and adds 0.
    """

    per_reward: ClassVar[bool] = True

    eps: NonNegativeFloat = 1e-6
    """Added to each std."""
    batch_norm: bool | Literal["token"] = True
    """True normalises over responses, as in the paper's formula, and `"token"` over tokens, as in the authors' verl
    port. False leaves the step out."""

    def __call__(self, batch: Batch) -> Tensor:
        summed = (z_score(batch.rewards, 1, self.eps) * batch.reward_weights[:, None]).sum(-1)
        scored = ~batch.rewards.isnan().all(-1)
        if self.batch_norm == "token":
            return token_mean(whiten_tokens(summed[..., None], batch.mask & scored[..., None]), batch.mask)
        if not self.batch_norm:
            return summed
        # Each group's sum is 0, so the batch's mean is too. Subtracting its rounding error would only blur the zeros.
        spread = std(summed.where(scored, float("nan")).flatten(), 0)
        return (summed / (spread + self.eps)).where(summed != 0, 0.0)


class Rvpo(GroupAdvantage):
    """A = −log(mean exp(−k·z))/k, a soft minimum of the rewards' z-scores in the group. RVPO, arXiv 2605.05750.

    The use of weights is our choice: the mean is weighted by their sizes, and a negative one turns its z round.
    A missing reward stays out of the mean.
    """

    per_reward: ClassVar[bool] = True

    k: PositiveFloat = 1.0
    """As it falls, the result nears GDPO's sum, up to scale. The default is our choice."""
    eps: NonNegativeFloat = 1e-6
    """Added to each std."""

    def __call__(self, batch: Batch) -> Tensor:
        weights = batch.reward_weights[:, None].where(~batch.rewards.isnan(), 0.0)
        scores, log_weights = z_score(batch.rewards, 1, self.eps) * weights.sign(), weights.abs().log()
        return (log_weights.logsumexp(-1) - (log_weights - self.k * scores).logsumexp(-1)).nan_to_num(0.0) / self.k


class ReinforcePlusPlus(Advantage):
    """A = the return to go of R less a per-token KL cost, whitened over the batch. REINFORCE++, arXiv 2501.03262."""

    per_token: ClassVar[bool] = True

    beta: NonNegativeFloat = 0.0
    """A token costs beta·(old − reference log-prob)."""
    baseline: bool = False
    """Subtract the group's mean reward first."""

    def compares_within_group(self) -> bool:
        return self.baseline

    def inputs(self) -> tuple[str, ...]:
        return ("ref_logprobs",) if self.beta else ()

    def __call__(self, batch: Batch) -> Tensor:
        returns = (centred(batch.total, 1) if self.baseline else batch.total)[..., None]
        if self.beta:
            assert batch.ref_logprobs is not None
            cost = self.beta * (batch.old_logprobs - batch.ref_logprobs).where(batch.mask, 0.0)
            returns = returns - cost.flip(-1).cumsum(-1).flip(-1)
        return whiten_tokens(returns, batch.scored)


class Reinforce(Advantage):
    """A = R, or with `baseline` R less the batch's mean. It works with groups of one."""

    baseline: bool = False
    """Subtract the batch's mean reward."""

    def __call__(self, batch: Batch) -> Tensor:
        total = batch.total
        return centred(total.flatten(), 0).view_as(total) if self.baseline else total.nan_to_num(0.0)
