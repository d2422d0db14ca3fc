"""A prefix tree's attention as blocks: a causal one on each segment, and a full one from its descendants."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from covey.kernels.cpu import blocks
from covey.kernels.interface import Scoring, Segment, widened

_TILE = 512  # the side of a block whose scores or mask are held in memory
_CLUSTER = 128  # small subtrees share one masked block of up to this many tokens, as a call costs more than they do


@dataclass(frozen=True)
class _Block:
    queries: slice
    keys: slice
    causal: bool
    """A causal block is on the diagonal. Every query is in exactly one."""
    windowed: bool
    unrelated: Tensor | None = None
    """In a cluster, true where a key is of another branch than the query."""


class BlockedTree:
    """A `TreeAttention`. No mask is larger than one tile."""

    def __init__(self, segments: Sequence[Segment], positions: Tensor) -> None:
        self._segments, self.positions = segments, positions
        self._deepest = int(positions.max())
        self._plans: dict[tuple[int | None, bool], list[_Block]] = {}

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        by_head = (widened(each)[None].transpose(1, 2) for each in (query, key, value))  # blocks merge in float32
        return _TreeAttention.apply(*by_head, scoring.sinks, self, scoring).transpose(1, 2).squeeze(0).to(value.dtype)

    def plan(self, query: Tensor, scoring: Scoring) -> Iterator[tuple[slice, slice, Tensor | None, bool]]:
        """Each block's queries, keys, bias and whether it is causal. Causal blocks come first."""
        window = scoring.window if scoring.window is not None and scoring.window <= self._deepest else None
        tiled = window is not None or scoring.softcap is not None
        if (window, tiled) not in self._plans:
            found = self._blocks(window, _TILE if tiled else len(self.positions))
            self._plans[window, tiled] = sorted(found, key=lambda block: not block.causal)
        for block in self._plans[window, tiled]:
            hidden = block.unrelated
            if block.windowed and window is not None:
                distant = self.positions[block.queries, None] - self.positions[block.keys] >= window
                hidden = distant if hidden is None else hidden | distant
            bias = None if hidden is None else blocks.hide(hidden, query.dtype)
            yield block.queries, block.keys, bias, block.causal

    def _blocks(self, window: int | None, tile: int) -> Iterator[_Block]:
        positions = self.positions.tolist()
        large, clusters = self._cluster()
        for cluster in clusters:
            ends = [segment.end for segment in cluster for _ in range(segment.start, segment.stop)]
            span = slice(cluster[0].start, cluster[-1].stop)
            indices = torch.arange(span.start, span.stop)
            unrelated = indices[:, None] >= indices.new_tensor(ends) if len(cluster) > 1 else None
            yield _Block(span, span, causal=True, windowed=window is not None, unrelated=unrelated)
        for segment in large:
            for keys in _tiles(segment.start, segment.stop, tile):
                for queries in (keys, *_tiles(keys.stop, segment.end, tile)):
                    seen = positions[queries]
                    if window is None or min(seen) - positions[keys.stop - 1] < window:
                        windowed = window is not None and max(seen) - positions[keys.start] >= window
                        yield _Block(queries, keys, queries == keys, windowed)

    def _cluster(self) -> tuple[list[Segment], list[list[Segment]]]:
        """The segments that get blocks of their own, and runs of whole small subtrees."""
        large: list[Segment] = []
        clusters: list[list[Segment]] = []
        for segment in self._segments:
            if segment.end - segment.start > _CLUSTER:
                large.append(segment)
            elif (
                clusters and clusters[-1][-1].stop == segment.start and segment.end - clusters[-1][0].start <= _CLUSTER
            ):
                clusters[-1].append(segment)
            else:
                clusters.append([segment])
        return large, clusters


def _tiles(start: int, stop: int, size: int) -> list[slice]:
    return [slice(first, min(first + size, stop)) for first in range(start, stop, size)]


class _TreeAttention(torch.autograd.Function):
    """Keeps only the inputs, the output and one log-sum-exp per query for the backward pass."""

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, tree: BlockedTree, scoring: Scoring
    ) -> Tensor:
        _, heads, length, _ = query.shape
        output = query.new_empty(1, length, heads, value.shape[-1]).transpose(1, 2)
        lse = query.new_empty(1, length, heads).transpose(1, 2)
        for queries, keys, bias, causal in tree.plan(query, scoring):
            inputs = query[:, :, queries], key[:, :, keys], value[:, :, keys]
            part, part_lse = blocks.attend(*inputs, scoring, bias, causal)
            if causal:
                output[:, :, queries], lse[:, :, queries] = part, part_lse
            else:
                so_far = lse[:, :, queries]
                blocks.merge_into(output[:, :, queries], so_far, part, part_lse)
                so_far.copy_(so_far.logaddexp(part_lse))
        if sinks is not None:  # a sink is one more block, whose output is zero
            output.mul_((lse - sinks[:, None]).sigmoid_()[..., None])
            lse.copy_(lse.logaddexp(sinks[:, None].to(lse.dtype)))
        ctx.save_for_backward(query, key, value, sinks, output, lse)
        ctx.tree, ctx.scoring = tree, scoring
        return output

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, sinks, output, lse = ctx.saved_tensors
        grad_query, grad_key, grad_value = (torch.zeros_like(tensor) for tensor in (query, key, value))
        for queries, keys, bias, causal in ctx.tree.plan(query, ctx.scoring):
            inputs = query[:, :, queries], key[:, :, keys], value[:, :, keys]
            merged = output[:, :, queries], lse[:, :, queries]
            parts = blocks.attend_backward(grads[0][:, :, queries], *inputs, *merged, ctx.scoring, bias, causal)
            grad_query[:, :, queries].add_(parts[0])
            grad_key[:, :, keys].add_(parts[1])
            grad_value[:, :, keys].add_(parts[2])
        grad_sinks = None
        if ctx.needs_input_grad[3]:
            grad_sinks = -((sinks[:, None] - lse).exp() * (grads[0] * output).sum(-1)).sum((0, 2))
        return grad_query, grad_key, grad_value, grad_sinks, None, None
