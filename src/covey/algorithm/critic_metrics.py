"""How good a critic is on a batch that it has not trained on."""

import math

import torch
from torch import Tensor

from covey.algorithm.gae import MARGIN, Evpo, from_mean
from covey.algorithm.inputs import Batch
from covey.algorithm.parts import Advantage
from covey.algorithm.statistics import NO_VARIANCE, Scope, by_scope, explained_variance, pooled_variance

_ALWAYS = ("explained_variance", "batch_explained_variance", "variance", "variance_mean_baseline", "residual")
_OF_A_GATE = ("gate", "variance_chosen", "held_out_right", "held_out_critic_better", "held_out_cases")


def critic_metric_names(advantage: Advantage) -> tuple[str, ...]:
    return (*_ALWAYS, *_OF_A_GATE) if isinstance(advantage, Evpo) else _ALWAYS


def critic_metrics(advantage: Advantage, batch: Batch, returns: Tensor) -> dict[str, float | None]:
    """Each is taken at the gate's scope, or over the batch if there is no gate, and averaged where it is defined."""
    values, scored = batch.values, batch.scored
    assert values is not None
    scope: Scope = advantage.scope if isinstance(advantage, Evpo) else "batch"
    explained = explained_variance(returns, values, scored, scope)
    with_critic = pooled_variance(returns - values, scored, scope)
    with_mean = pooled_variance(from_mean(batch, scope), scored, scope)
    figures = {
        "explained_variance": explained,
        "batch_explained_variance": explained_variance(returns, values, scored, "batch"),
        "variance": with_critic,
        "variance_mean_baseline": with_mean,
        "residual": (returns - values)[scored],
    }
    if isinstance(advantage, Evpo):
        opened = advantage.opens(explained)
        figures["gate"] = opened[by_scope(scored, scope).any(1)]
        figures["variance_chosen"] = with_critic.where(opened, with_mean)
        figures |= _held_out(advantage, batch, returns, values)
    means = {name: figure.double().nanmean().item() for name, figure in figures.items()}
    return {name: None if math.isnan(mean) else mean for name, mean in means.items()}


def _held_out(evpo: Evpo, batch: Batch, returns: Tensor, values: Tensor) -> dict[str, Tensor]:
    """Set the gate on every other episode, and see which baseline has less variance on the rest. Then swap."""
    scope = evpo.scope
    even = (torch.arange(batch.graded.numel()) % 2 == 0).view_as(batch.graded)[..., None]
    halves = [batch.scored & even, batch.scored & ~even]
    enough = torch.stack([by_scope(half.any(-1), scope).sum(1) >= 2 for half in halves]).all(0)
    opened = torch.stack([evpo.opens(explained_variance(returns, values, half, scope)) for half in halves])
    with_critic, with_mean = (
        torch.stack([pooled_variance(advantages, half, scope) for half in reversed(halves)])
        for advantages in (returns - values, from_mean(batch, scope))
    )
    decided = enough & ((with_critic - with_mean).abs() > MARGIN * with_mean + NO_VARIANCE)
    critic_better = with_critic < with_mean
    return {
        "held_out_right": (opened == critic_better)[decided],
        "held_out_critic_better": critic_better[decided],
        "held_out_cases": decided.sum(),
    }
