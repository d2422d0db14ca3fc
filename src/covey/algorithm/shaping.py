"""Reward shaping terms."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated

from pydantic import Field, NonNegativeFloat

from covey.algorithm.inputs import Batch
from covey.algorithm.parts import Shaping
from covey.algorithm.statistics import turn_sums

if TYPE_CHECKING:
    from torch import Tensor


class Overlong(Shaping):
    """Penalises responses that approach the token limit, linearly from 0 to −penalty. DAPO, arXiv 2503.14476.

    The limit applies per turn, so a multi-turn episode is penalised for its longest turn.
    """

    buffer: Annotated[float, Field(gt=0, le=1)] = 0.2
    """The final fraction of `rollout.max_new_tokens` over which the penalty grows."""
    penalty: NonNegativeFloat = 1.0
    """The penalty at the token limit."""

    def __call__(self, batch: Batch) -> Tensor:
        width = self.buffer * batch.max_length
        tokens = turn_sums((batch.turn_index >= 0).double(), batch.turn_index)
        longest = tokens.amax(-1) if tokens.shape[-1] else batch.lengths.double()
        return -self.penalty * ((longest - (batch.max_length - width)) / width).clamp(0, 1)
