"""From hidden states to the log-probs of given tokens, without holding every position's logits."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from covey.kernels.interface import Head, Kernels, Scores, soft_capped, widened

KEPT_LOGITS = 2**26  # how many are kept for the backward pass; the rest are computed again
_WIDTH_STEP = 128


class Slopes(NamedTuple):
    """What the backward pass knows of each row. All are [rows, 1]."""

    top: Tensor
    """The largest logit."""
    total: Tensor
    """Σ exp z, with z the logits less `top`."""
    logprob: Tensor
    """The loss's gradient with respect to the target's log-prob, over the temperature."""
    entropy: Tensor | None
    """The same for the entropy, if that was asked for."""
    offset: Tensor | None
    """The entropy less log `total`, so that z + offset = log π + H."""


class PlainPasses:
    """The passes over a tile of logits, [rows, width], in plain torch. A back end may fuse each into one kernel."""

    def __init__(self) -> None:
        # Temporaries made for each tile would leave holes between the kept ones, as large as those.
        self._scratch: Tensor | None = None

    def summarise(self, logits: Tensor, sums: Tensor, moments: bool, squares: bool) -> None:
        """Fill `sums`, [4, rows], with the largest logit and, from there, Σ exp z, Σ z·exp z and Σ exp 2z.

        The last two are needed only if asked for. No tile is larger than the first.
        """
        if self._scratch is None:
            self._scratch = logits.new_empty(1 + moments, logits.numel())
        sums[0] = logits.amax(-1).clamp_(min=torch.finfo(logits.dtype).min)
        shifted, powers = (self._scratch[row, : logits.numel()].view(logits.shape) for row in (0, -1))
        torch.exp(torch.sub(logits, sums[0, :, None], out=shifted), out=powers)
        sums[1] = powers.sum(-1)
        if moments:
            sums[2] = shifted.mul_(powers).sum(-1)
        if squares:
            sums[3] = powers.square_().sum(-1)

    def gradient(
        self, logits: Tensor, columns: Tensor, slopes: Slopes, cap: float | None, dtype: torch.dtype
    ) -> Tensor:
        """Return the gradient of the head's outputs, in this type or a wider one. It may overwrite the logits.

        `columns`, [rows], are the targets' and may lie outside the tile. `cap` is the soft cap over the temperature.
        """
        # ∂log π(y)/∂z = onehot(y) − π, and ∂H/∂z = −π·(log π + H).
        cap_slope = None if cap is None else 1 - (logits / cap).square_()
        shifted, factor = logits.sub_(slopes.top), slopes.logprob
        if slopes.entropy is not None and slopes.offset is not None:
            factor = (shifted + slopes.offset).mul_(slopes.entropy).add_(slopes.logprob)
        nearest, inside = _within(columns, logits)
        grad = shifted.exp_().mul_(factor / -slopes.total).scatter_add_(1, nearest, slopes.logprob * inside)
        return grad if cap_slope is None else grad.mul_(cap_slope)


def in_tiles(
    kernels: Kernels,
    passes: type[PlainPasses],
    hidden: Tensor,
    head: Head,
    targets: Tensor,
    temperature: float,
    entropy: bool,
    square_sums: bool,
) -> Scores:
    """Compute `Kernels.logprobs` a tile of the vocabulary at a time, on the back end's products."""
    keep = KEPT_LOGITS if torch.is_grad_enabled() else 0
    settings = kernels, passes, head, targets, temperature, (entropy, square_sums), keep
    return Scores(*_Score.apply(hidden, head.weight, head.bias, *settings))


def logits_of(
    kernels: Kernels, hidden: Tensor, head: Head, temperature: float = 1, tile: slice = slice(None)
) -> Tensor:
    """Return the logits of a part of the vocabulary, in float32 at least, with no gradient."""
    logits = kernels.wide_linear(hidden, head.weight[tile], None if head.bias is None else head.bias[tile])
    soft_capped(logits, head.softcap)
    return logits if temperature == 1 else logits.div_(temperature)


def _tiles(kernels: Kernels, rows: int, vocabulary: int) -> list[slice]:
    """Cut up the vocabulary. Each tile has every token's row, so the weights are read once, as is their gradient."""
    width = max(1, kernels.tile_logits // max(1, rows) // _WIDTH_STEP) * _WIDTH_STEP
    return [slice(first, min(first + width, vocabulary)) for first in range(0, vocabulary, width)]


def _within(columns: Tensor, logits: Tensor) -> tuple[Tensor, Tensor]:
    """Return the tile's nearest column to each of these, and whether that is the column itself. Both are [rows, 1]."""
    nearest = columns.clamp(0, logits.shape[1] - 1)[:, None]
    return nearest, nearest == columns[:, None]


class _Score(torch.autograd.Function):
    """With z a row's logits less their largest, and s = Σ exp z: log π = z − log s."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        kernels: Kernels,
        passes: type[PlainPasses],
        head: Head,
        targets: Tensor,
        temperature: float,
        wanted: tuple[bool, bool],
        keep: int,
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        tiles, ctx.kept = _tiles(kernels, len(hidden), len(weight)), {}
        picked = widened(hidden.new_zeros(len(hidden), 1))
        table, over_tile = picked.new_zeros(4, len(tiles), len(hidden)), passes()
        for number, tile in enumerate(tiles):
            logits = logits_of(kernels, hidden, head, temperature, tile)
            nearest, inside = _within(targets - tile.start, logits)
            picked = logits.gather(1, nearest).where(inside, picked)
            over_tile.summarise(logits, table[:, number], *wanted)
            if tile.stop * len(hidden) <= keep:
                ctx.kept[tile.start] = logits
        tops, sums, moments, squares = table
        top = tops.amax(0)
        factors = (tops - top).exp()
        total = (factors * sums).sum(0)
        entropy = total.log() - (factors * (moments + (tops - top) * sums)).sum(0) / total if wanted[0] else None
        square_sums = (factors.square() * squares).sum(0) / total.square() if wanted[1] else None
        ctx.save_for_backward(hidden, targets, top, total, entropy)
        ctx.kernels, ctx.passes, ctx.head, ctx.temperature = kernels, passes, head, temperature
        if square_sums is not None:
            ctx.mark_non_differentiable(square_sums)
        return picked[:, 0] - top - total.log(), entropy, square_sums

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        hidden, targets, top, total, entropy = ctx.saved_tensors
        kernels, head, temperature = ctx.kernels, ctx.head, ctx.temperature
        for_hidden, for_weight, for_bias = ctx.needs_input_grad[:3]
        grad_hidden = widened(torch.zeros_like(hidden))
        grad_bias = torch.zeros_like(head.bias) if for_bias else None
        # A parameter's gradient is added in place. That of a weight made from others goes back through autograd.
        in_place = for_weight and head.weight.is_leaf
        if in_place and head.weight.grad is None:
            head.weight.grad = torch.zeros_like(head.weight)
        grad_weight = torch.zeros_like(head.weight) if for_weight and not in_place else None
        accumulated = head.weight.grad if in_place else grad_weight
        slopes = Slopes(
            top=top[:, None],
            total=total[:, None],
            logprob=grads[0][:, None] / temperature,
            entropy=None if entropy is None else grads[1][:, None] / temperature,
            offset=None if entropy is None else (entropy - total.log())[:, None],
        )
        over_tile, cap = ctx.passes(), None if head.softcap is None else head.softcap / temperature
        for tile in _tiles(kernels, len(hidden), len(head.weight)):
            if (logits := ctx.kept.pop(tile.start, None)) is None:
                logits = logits_of(kernels, hidden, head, temperature, tile)
            grad = over_tile.gradient(logits, targets - tile.start, slopes, cap, hidden.dtype)
            if grad_bias is not None:
                grad_bias[tile] = grad.sum(0, dtype=logits.dtype)
            grad = grad.to(hidden.dtype)
            if for_hidden:
                kernels.add_linear(grad_hidden, grad, head.weight[tile].T)
            if accumulated is not None:
                kernels.add_linear(accumulated[tile], grad.T, hidden.T)
        return grad_hidden.to(hidden.dtype) if for_hidden else None, grad_weight, grad_bias, *[None] * 7
