"""Means, z-scores, returns and variances over groups and tokens. Missing values are left out."""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from torch import Tensor

# Values that differ by less than this share of their size are equal but for rounding, as 0.1 + 0.2 and 0.3 are.
_ROUNDING = 1e-12


def count(values: Tensor, dim: int) -> Tensor:
    return (~values.isnan()).sum(dim, keepdim=True).to(values.dtype)


def centred(values: Tensor, dim: int) -> Tensor:
    """Each value less the mean along `dim`. 0 for a NaN."""
    deviations = (values - values.nanmean(dim, keepdim=True)).nan_to_num(0.0)
    size = values.nan_to_num(0.0).abs().amax(dim, keepdim=True)
    return deviations.where(deviations.abs().amax(dim, keepdim=True) > _ROUNDING * size, 0.0)


def std(values: Tensor, dim: int) -> Tensor:
    """Over n − 1. 0 for fewer than two values."""
    return (centred(values, dim).square().sum(dim, keepdim=True) / (count(values, dim) - 1).clamp(min=1)).sqrt()


def z_score(values: Tensor, dim: int, eps: float) -> Tensor:
    deviations = centred(values, dim)
    return (deviations / (std(values, dim) + eps)).where(deviations != 0, 0.0)


def z_score_among(values: Tensor, keys: Tensor, eps: float) -> Tensor:
    """Each of a row of values, among those with the same key. Keys are whole numbers from 0."""

    def over_peers(terms: Tensor, reduce: str) -> Tensor:
        table = terms.new_zeros(int(keys.max()) + 1 if len(keys) else 0)
        return table.scatter_reduce(0, keys, terms, reduce, include_self=False)[keys]

    deviations, peers = values - over_peers(values, "mean"), over_peers(values.new_ones(len(values)), "sum")
    spread = (over_peers(deviations.square(), "sum") / (peers - 1).clamp(min=1)).sqrt()
    return (deviations / (spread + eps)).where(spread > _ROUNDING * over_peers(values.abs(), "amax"), 0.0)


def turn_sums(values: Tensor, turn_index: Tensor) -> Tensor:
    """[…, T] to […, turns]. Padding, whose index is −1, is left out."""
    table = values.new_zeros(*values.shape[:-1], int(turn_index.max()) + 2 if turn_index.numel() else 1)
    return table.scatter_add(-1, turn_index + 1, values)[..., 1:]


def at_tokens(by_turn: Tensor, turn_index: Tensor) -> Tensor:
    """[…, turns] to […, T]. 0 in the padding."""
    return by_turn.gather(-1, turn_index.clamp(min=0)).where(turn_index >= 0, 0)


def whiten_tokens(values: Tensor, mask: Tensor) -> Tensor:
    """(x − mean)/√(var + 1e-8) over all the tokens in `mask`, and 0 outside it."""
    if not mask.numel():
        return values.new_zeros(mask.shape)
    flat = values.where(mask, float("nan")).flatten()
    return (centred(flat, 0) / (std(flat, 0).square() + 1e-8).sqrt()).view(mask.shape)


def token_mean(values: Tensor, mask: Tensor) -> Tensor:
    """Each response's mean over its tokens. 0 for an empty one."""
    return values.where(mask, 0.0).sum(-1) / mask.sum(-1).clamp(min=1)


Scope = Literal["group", "batch"]

NO_VARIANCE = 1e-12


def to_go(terms: Tensor, discount: float) -> Tensor:
    """x_t + discount·x_{t+1} + …, along the last axis. Each round doubles how far the sums reach."""
    sums, reach = terms.clone(), 1
    while reach < sums.shape[-1]:
        sums[..., :-reach] += discount**reach * sums[..., reach:]
        reach *= 2
    return sums


def by_scope(table: Tensor, scope: Scope) -> Tensor:
    """[G, …] as a row for each group, or one row for the batch."""
    return table.flatten(1) if scope == "group" else table.flatten()[None]


def pooled_variance(values: Tensor, mask: Tensor, scope: Scope) -> Tensor:
    """[G] or [1]: over all the tokens in `mask`, with divisor n. NaN where there are none."""
    values, mask = by_scope(values.double(), scope), by_scope(mask, scope)
    size = mask.sum(1, keepdim=True)
    mean = values.where(mask, 0.0).sum(1, keepdim=True) / size
    return (values - mean).where(mask, 0.0).square().sum(1) / size[:, 0]


def explained_variance(returns: Tensor, values: Tensor, mask: Tensor, scope: Scope) -> Tensor:
    """[G] or [1]: 1 − Var(G − V)/Var(G). NaN where the returns do not vary: an eps would make any critic perfect."""
    total = pooled_variance(returns, mask, scope)
    return (1 - pooled_variance(returns - values, mask, scope) / total).where(total >= NO_VARIANCE, float("nan"))
