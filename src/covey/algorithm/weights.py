"""Token weights, which multiply the final advantage whatever its sign. The result is not renormalised."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated

from pydantic import Field, NonNegativeFloat

from covey.algorithm.inputs import Batch
from covey.algorithm.parts import Weights
from covey.algorithm.statistics import centred, count, token_mean

if TYPE_CHECKING:
    from torch import Tensor


class LowProbability(Weights):
    """Up-weights unlikely tokens: 1 + alpha·(1 − p), where p is the token's old probability. arXiv 2603.22117."""

    alpha: float = 0.2
    """The strength of the weighting. 0 disables it."""

    def __call__(self, batch: Batch) -> Tensor:
        return 1 + self.alpha * (1 - batch.old_logprobs.exp())


class Dominate(Weights):
    """Down-weights unlikely tokens: alpha·p + 1 − alpha, where p is the token's old probability. arXiv 2505.12929."""

    alpha: Annotated[float, Field(ge=0, le=1)] = 0.1
    """The strength of the weighting. 0 disables it."""

    def __call__(self, batch: Batch) -> Tensor:
        return self.alpha * batch.old_logprobs.exp() + 1 - self.alpha


class Ppl(Weights):
    """Down-weights high-perplexity responses: 1 − alpha·z. arXiv 2508.02260.

    z is the z-score of the response's log-perplexity within its group, using the population standard deviation.
    """

    alpha: NonNegativeFloat = 0.01
    """The strength of the weighting. 0 disables it. The default is our guess."""

    def __call__(self, batch: Batch) -> Tensor:
        log_perplexity = -token_mean(batch.old_logprobs, batch.mask).where(batch.mask.any(-1), float("nan"))
        deviations = centred(log_perplexity, 1)
        std = (deviations.square().sum(1, keepdim=True) / count(log_perplexity, 1).clamp(min=1)).sqrt()
        return (1 - self.alpha * deviations / (std + 1e-6))[..., None].expand(batch.mask.shape)
