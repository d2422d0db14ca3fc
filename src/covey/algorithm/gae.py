"""Estimators that use a critic. An episode's sampled tokens are joined across turns, and nothing else is a step."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated, ClassVar, Literal

from pydantic import Field

from covey.algorithm.inputs import Batch
from covey.algorithm.parts import Advantage
from covey.algorithm.statistics import Scope, by_scope, centred, explained_variance, to_go, whiten_tokens

if TYPE_CHECKING:
    from torch import Tensor

Discount = Annotated[float, Field(ge=0, le=1)]

MARGIN = 1e-6
"""Of explained variance. A constant critic's is 0 but for rounding, which must not open the gate."""


class Gae(Advantage):
    """A_t = δ_t + gamma·lam·A_{t+1}, with δ_t = r_t + gamma·V_{t+1} − V_t. GAE, arXiv 1506.02438.

    V is 0 after the last token, also at a limit.
    """

    needs: ClassVar[tuple[str, ...]] = ("values",)
    per_token: ClassVar[bool] = True

    gamma: Discount = 1.0
    """γ. It applies once a token, not once a turn."""
    lam: Discount = 1.0
    """λ, also once a token."""
    whiten: bool = True
    """Subtract the mean and divide by the std, over the batch's tokens, after any gate."""
    turn_rewards: bool = False
    """False puts the total on the last token. True puts each turn's weighted terms on that turn's last token, and the
    rest of the total, with any shaping, on the episode's last."""

    def returns(self, batch: Batch) -> Tensor:
        return to_go(batch.token_rewards(self.turn_rewards), self.gamma)

    def value_targets(self, batch: Batch) -> Tensor:
        return self._gae(batch) + _values(batch)

    def __call__(self, batch: Batch) -> Tensor:
        advantages = self._unwhitened(batch)
        return whiten_tokens(advantages, batch.scored) if self.whiten else advantages.where(batch.scored, 0.0)

    def _unwhitened(self, batch: Batch) -> Tensor:
        return self._gae(batch)

    def _gae(self, batch: Batch) -> Tensor:
        values = _values(batch)
        errors = batch.token_rewards(self.turn_rewards) - values
        errors[..., :-1] += self.gamma * values[..., 1:]
        return to_go(errors, self.gamma * self.lam)


class Evpo(Gae):
    """GAE where the critic's explained variance is above `threshold`, and else R − mean R. EVPO, arXiv 2604.19485."""

    whiten: bool = False
    threshold: float = 0.0
    """The gate opens if the explained variance is above this by more than 1e-6."""
    scope: Scope = "group"
    """One explained variance, gate and mean for each group, which needs groups of at least 2, or one for the batch."""
    gate: Literal["auto", "open", "shut"] = "auto"
    """Open is exactly `gae` with the same settings, and shut exactly the mean baseline."""

    def compares_within_group(self) -> bool:
        return self.scope == "group" and self.gate != "open"

    def opens(self, explained: Tensor) -> Tensor:
        """The gate at these explained variances. NaN, where the returns do not vary, shuts it."""
        opened = explained > self.threshold + MARGIN
        return opened if self.gate == "auto" else opened.fill_(self.gate == "open")

    def gates(self, batch: Batch) -> Tensor:
        """[G]. Judged by the observed returns, since GAE's own contain V when lam < 1."""
        explained = explained_variance(self.returns(batch), _values(batch), batch.scored, self.scope)
        return self.opens(explained).expand(len(batch.mask))

    def _unwhitened(self, batch: Batch) -> Tensor:
        return self._gae(batch).where(self.gates(batch)[:, None, None], from_mean(batch, self.scope))


def from_mean(batch: Batch, scope: Scope) -> Tensor:
    """[G, K, T]: R − mean R. Each episode that has scored tokens counts once in the mean."""
    totals = batch.total.where(batch.scored.any(-1), float("nan"))
    return centred(by_scope(totals, scope), 1).view_as(totals)[..., None].expand_as(batch.mask)


def _values(batch: Batch) -> Tensor:
    assert batch.values is not None
    return batch.values.where(batch.scored, 0.0)
