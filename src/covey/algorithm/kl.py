"""Per-token estimators of the KL divergence from the reference model, the run's initial policy."""

from __future__ import annotations

from typing import TYPE_CHECKING

from pydantic import NonNegativeFloat

from covey.algorithm.inputs import Tokens
from covey.algorithm.parts import Part

if TYPE_CHECKING:
    from torch import Tensor


class Kl(Part):
    """Base class for KL estimators. Returns a per-token estimate, [N, T], which is added to the loss times `beta`."""

    beta: NonNegativeFloat = 0.04
    """The KL coefficient. 0 disables the penalty."""
    ratio_weighted: bool = False
    """Multiply the estimate by the token's importance ratio, keeping the ratio's gradient, as TRL does."""

    def inputs(self) -> tuple[str, ...]:
        return ("ref_logprobs", *self.needs)

    def __call__(self, tokens: Tokens) -> Tensor:
        raise NotImplementedError


def _ref_log_ratio(tokens: Tokens) -> Tensor:
    assert tokens.ref_logprobs is not None
    return tokens.ref_logprobs - tokens.logprobs


class K1(Kl):
    """Estimates the KL as −u, where u = reference log-prob − current log-prob."""

    def __call__(self, tokens: Tokens) -> Tensor:
        return -_ref_log_ratio(tokens)


class K2(Kl):
    """Estimates the KL as u²/2, where u = reference log-prob − current log-prob."""

    def __call__(self, tokens: Tokens) -> Tensor:
        return _ref_log_ratio(tokens).square() / 2


class K3(Kl):
    """Estimates the KL as exp(u) − u − 1, where u = reference log-prob − current log-prob. Never negative.

    u is clamped to ±20, and the result to at most 10.
    """

    def __call__(self, tokens: Tokens) -> Tensor:
        gap = _ref_log_ratio(tokens).clamp(-20, 20)
        return (gap.expm1() - gap).clamp(max=10)
