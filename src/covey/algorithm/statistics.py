"""Means, z-scores, returns and variances over groups and tokens. NaN marks a missing value, which is ignored."""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from torch import Tensor

Scope = Literal["group", "batch"]

NO_VARIANCE = 1e-12  # a smaller variance counts as zero

# Relative differences below this are rounding error, as between 0.1 + 0.2 and 0.3.
_ROUNDING = 1e-12


def count(values: Tensor, dim: int) -> Tensor:
    """Count the values that are not NaN along `dim`, keeping that dimension."""
    return (~values.isnan()).sum(dim, keepdim=True).to(values.dtype)


def centred(values: Tensor, dim: int) -> Tensor:
    """Subtract the mean along `dim`. NaNs become 0, as do values that are all equal up to rounding."""
    deviations = (values - values.nanmean(dim, keepdim=True)).nan_to_num(0.0)
    size = values.nan_to_num(0.0).abs().amax(dim, keepdim=True)
    return deviations.where(deviations.abs().amax(dim, keepdim=True) > _ROUNDING * size, 0.0)


def std(values: Tensor, dim: int) -> Tensor:
    """Return the sample standard deviation (n − 1) along `dim`, or 0 for fewer than two values."""
    return (centred(values, dim).square().sum(dim, keepdim=True) / (count(values, dim) - 1).clamp(min=1)).sqrt()


def z_score(values: Tensor, dim: int, eps: float) -> Tensor:
    """Return (x − mean)/(std + eps) along `dim`."""
    deviations = centred(values, dim)
    return (deviations / (std(values, dim) + eps)).where(deviations != 0, 0.0)


def z_score_by_key(values: Tensor, keys: Tensor, eps: float) -> Tensor:
    """Return the z-score of each of `values`, [n], among those with the same non-negative integer key."""

    def over_peers(terms: Tensor, reduce: str) -> Tensor:
        table = terms.new_zeros(int(keys.max()) + 1 if len(keys) else 0)
        return table.scatter_reduce(0, keys, terms, reduce, include_self=False)[keys]

    deviations, peers = values - over_peers(values, "mean"), over_peers(values.new_ones(len(values)), "sum")
    spread = (over_peers(deviations.square(), "sum") / (peers - 1).clamp(min=1)).sqrt()
    return (deviations / (spread + eps)).where(spread > _ROUNDING * over_peers(values.abs(), "amax"), 0.0)


def turn_sums(values: Tensor, turn_index: Tensor) -> Tensor:
    """Sum per-token values within each turn: [..., T] to [..., turns]. Padding (index −1) is ignored."""
    table = values.new_zeros(*values.shape[:-1], int(turn_index.max()) + 2 if turn_index.numel() else 1)
    return table.scatter_add(-1, turn_index + 1, values)[..., 1:]


def turns_to_tokens(by_turn: Tensor, turn_index: Tensor) -> Tensor:
    """Broadcast per-turn values to their tokens: [..., turns] to [..., T]. Padding gets 0."""
    return by_turn.gather(-1, turn_index.clamp(min=0)).where(turn_index >= 0, 0)


def whiten_tokens(values: Tensor, mask: Tensor) -> Tensor:
    """Return (x − mean)/√(var + 1e-8) over all the tokens in `mask`, and 0 outside it."""
    if not mask.numel():
        return values.new_zeros(mask.shape)
    flat = values.where(mask, float("nan")).flatten()
    return (centred(flat, 0) / (std(flat, 0).square() + 1e-8).sqrt()).view(mask.shape)


def token_mean(values: Tensor, mask: Tensor) -> Tensor:
    """Average over each response's masked tokens: [..., T] to [...]. An empty response gets 0."""
    return values.where(mask, 0.0).sum(-1) / mask.sum(-1).clamp(min=1)


def discounted_cumsum(terms: Tensor, discount: float) -> Tensor:
    """Return x_t + discount·x_{t+1} + … along the last axis, in log₂ T vectorised steps."""
    sums, reach = terms.clone(), 1
    while reach < sums.shape[-1]:
        sums[..., :-reach] += discount**reach * sums[..., reach:]
        reach *= 2
    return sums


def by_scope(table: Tensor, scope: Scope) -> Tensor:
    """Flatten [G, ...] to one row per group, or to a single row for the batch."""
    return table.flatten(1) if scope == "group" else table.flatten()[None]


def pooled_variance(values: Tensor, mask: Tensor, scope: Scope) -> Tensor:
    """Return the population variance of the tokens in `mask`, [G] or [1]. NaN where there are none."""
    values, mask = by_scope(values.double(), scope), by_scope(mask, scope)
    size = mask.sum(1, keepdim=True)
    mean = values.where(mask, 0.0).sum(1, keepdim=True) / size
    return (values - mean).where(mask, 0.0).square().sum(1) / size[:, 0]


def explained_variance(returns: Tensor, values: Tensor, mask: Tensor, scope: Scope) -> Tensor:
    """Return 1 − Var(returns − values)/Var(returns), [G] or [1].

    It is NaN where the returns are constant, because adding an epsilon there would misreport the critic's quality.
    """
    total = pooled_variance(returns, mask, scope)
    return (1 - pooled_variance(returns - values, mask, scope) / total).where(total >= NO_VARIANCE, float("nan"))
