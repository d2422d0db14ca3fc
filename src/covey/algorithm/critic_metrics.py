"""Metrics of a critic's quality, measured on a batch before the critic trains on it."""

import math

import torch
from torch import Tensor

from covey.algorithm.gae import GATE_MARGIN, Evpo, mean_baseline_advantages
from covey.algorithm.inputs import Batch
from covey.algorithm.parts import Advantage
from covey.algorithm.statistics import NO_VARIANCE, Scope, by_scope, explained_variance, pooled_variance

_METRICS = ("explained_variance", "batch_explained_variance", "variance", "variance_mean_baseline", "residual")
_GATE_METRICS = ("gate", "variance_chosen", "held_out_right", "held_out_critic_better", "held_out_cases")


def critic_metric_names(advantage: Advantage) -> tuple[str, ...]:
    """Return the keys that `critic_metrics` produces for this estimator."""
    return (*_METRICS, *_GATE_METRICS) if isinstance(advantage, Evpo) else _METRICS


def critic_gates(advantage: Advantage, batch: Batch) -> list[bool] | None:
    """Return whether each group used the critic as its baseline, or None if the estimator has no gate."""
    return advantage.gates(batch).tolist() if isinstance(advantage, Evpo) else None


def critic_metrics(advantage: Advantage, batch: Batch, returns: Tensor) -> dict[str, float | None]:
    """Return the critic's explained variance and related metrics, given the observed `returns`, [G, K, T].

    Each is computed at the EVPO gate's scope (otherwise over the batch) and averaged where it is defined.
    """
    values, scored = batch.values, batch.scored
    assert values is not None
    scope: Scope = advantage.scope if isinstance(advantage, Evpo) else "batch"
    explained = explained_variance(returns, values, scored, scope)
    with_critic = pooled_variance(returns - values, scored, scope)
    with_mean = pooled_variance(mean_baseline_advantages(batch, scope), scored, scope)
    metrics = {
        "explained_variance": explained,
        "batch_explained_variance": explained_variance(returns, values, scored, "batch"),
        "variance": with_critic,
        "variance_mean_baseline": with_mean,
        "residual": (returns - values)[scored],
    }
    if isinstance(advantage, Evpo):
        opened = advantage.opens(explained)
        metrics["gate"] = opened[by_scope(scored, scope).any(1)]
        metrics["variance_chosen"] = with_critic.where(opened, with_mean)
        metrics |= _cross_validate_gate(advantage, batch, returns, values)
    means = {name: metric.double().nanmean().item() for name, metric in metrics.items()}
    return {name: None if math.isnan(mean) else mean for name, mean in means.items()}


def _cross_validate_gate(evpo: Evpo, batch: Batch, returns: Tensor, values: Tensor) -> dict[str, Tensor]:
    """Set the gate on half of the episodes and check it on the other half, in both directions.

    The gate is right if it picks the baseline with the lower variance on the held-out half.
    """
    scope = evpo.scope
    even = (torch.arange(batch.graded.numel()) % 2 == 0).view_as(batch.graded)[..., None]
    halves = [batch.scored & even, batch.scored & ~even]
    enough = torch.stack([by_scope(half.any(-1), scope).sum(1) >= 2 for half in halves]).all(0)
    opened = torch.stack([evpo.opens(explained_variance(returns, values, half, scope)) for half in halves])
    with_critic, with_mean = (
        torch.stack([pooled_variance(advantages, half, scope) for half in reversed(halves)])
        for advantages in (returns - values, mean_baseline_advantages(batch, scope))
    )
    decided = enough & ((with_critic - with_mean).abs() > GATE_MARGIN * with_mean + NO_VARIANCE)
    critic_better = with_critic < with_mean
    return {
        "held_out_right": (opened == critic_better)[decided],
        "held_out_critic_better": critic_better[decided],
        "held_out_cases": decided.sum(),
    }
