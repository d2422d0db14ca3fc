"""Estimators that tell a response's tokens or turns apart by the rest of its group, with no critic."""

from __future__ import annotations

from typing import TYPE_CHECKING, ClassVar

from pydantic import NonNegativeFloat, PositiveFloat

from covey.algorithm.advantages import GroupAdvantage
from covey.algorithm.gae import Discount
from covey.algorithm.inputs import Batch
from covey.algorithm.statistics import at_tokens, centred, to_go, turn_sums, z_score, z_score_among
from covey.types import Episode

if TYPE_CHECKING:
    from torch import Tensor


class Otb(GroupAdvantage):
    """A_t = R − Σ R·W_t/(Σ W_t + eps) over the responses that reach t. Optimal Token Baseline, arXiv 2602.07078.

    W_t is the running sum of 1 − 2π(y) + Σ_v π(v)², the squared norm of a token's gradient by the logits. We centre R
    first, which matters only through eps: equal rewards then give exactly 0. A response that runs on alone gets 0.
    """

    needs: ClassVar[tuple[str, ...]] = ("old_square_sums",)
    per_token: ClassVar[bool] = True

    eps: PositiveFloat = 1e-8
    """Added to the sum of the weights."""

    def __call__(self, batch: Batch) -> Tensor:
        assert batch.old_square_sums is not None
        norms = (1 - 2 * batch.old_logprobs.exp() + batch.old_square_sums).clamp(min=0)
        weights, rewards = norms.cumsum(-1).where(batch.scored, 0.0), centred(batch.total, 1)[..., None]
        baseline = (rewards * weights).sum(1, keepdim=True) / (weights.sum(1, keepdim=True) + self.eps)
        return (rewards - baseline).where(batch.scored, 0.0)


class Gigpo(GroupAdvantage):
    """A = z(R) + step_weight·z(G), the second z among turns that answer one observation. GiGPO, arXiv 2505.10978.

    G is the return from a turn on, discounted by gamma a turn. Turns are compared within their group, also those of one
    episode, and observations must be equal to the letter. A reward that is no sum over turns falls on the last one.
    """

    per_token: ClassVar[bool] = True

    gamma: Discount = 0.95
    """The discount of a turn."""
    step_weight: NonNegativeFloat = 1.0
    """0 gives GRPO."""
    eps: NonNegativeFloat = 1e-6
    """Added to each std."""

    def __call__(self, batch: Batch) -> Tensor:
        turns = batch.turn_index
        returns = to_go(turn_sums(batch.token_rewards(by_turn=True), turns), self.gamma)
        taken, by_turn = turn_sums(batch.scored.long(), turns) > 0, returns.new_zeros(returns.shape)
        if batch.failed is not None and taken.any():  # or discounting would favour a late failure over a wrong answer
            lowest = returns.where(taken, float("inf")).amin((1, 2), keepdim=True)
            returns = lowest.where(batch.failed[..., None], returns)
        numbers: dict[tuple[int, str], int] = {}
        seen = ((g, _observed(batch.groups[g].episodes[k], turn)) for g, k, turn in taken.nonzero().tolist())
        keys = turns.new_tensor([numbers.setdefault(key, len(numbers)) for key in seen])
        by_turn[taken] = z_score_among(returns[taken], keys, self.eps)
        batch.log("turns_compared", by_turn[taken] != 0)
        advantages = z_score(batch.total, 1, self.eps)[..., None] + self.step_weight * at_tokens(by_turn, turns)
        return advantages.where(batch.scored, 0.0)


def _observed(episode: Episode, turn: int) -> str:
    """What a turn answers. The ids of tool calls are left out, since they only count the calls."""
    messages = episode.turns[turn - 1].observation if turn else episode.opening
    return repr([(message["role"], message.get("content")) for message in messages])
