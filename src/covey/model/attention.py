"""Our attention, registered with transformers, and its form for a prefix tree."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from covey.model import blocks, flex
from covey.model.blocks import Scoring
from covey.model.placement import widened
from covey.model.prefix_tree import PrefixTree, Segment

IMPLEMENTATION = "covey"
_TILE = 512  # the side of a block whose scores or mask are held in memory
_CLUSTER = 128  # small subtrees share one masked block of up to this many tokens, as a call costs more than they do


class Layout(Protocol):
    """Says which tokens of a flat row see which, and so does each layer's attention."""

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        """From [1, H, T, D] inputs to a [1, T, H, D] output."""


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    layout: Layout,
    scaling: float | None = None,
    softcap: float | None = None,
    sliding_window: int | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    scoring = Scoring(scale=scale, softcap=softcap, window=sliding_window)
    layer: Any = module.layer_idx
    return layout.attend(layer, query, key, value, scoring), None


AttentionInterface.register(IMPLEMENTATION, _attention)


@dataclass(frozen=True)
class _Block:
    queries: slice
    keys: slice
    causal: bool
    """A causal block is on the diagonal. Every query is in exactly one."""
    windowed: bool
    unrelated: Tensor | None = None
    """In a cluster, true where a key is of another branch than the query."""


class TreeLayout:
    """Each token sees its segment's earlier tokens and all its ancestors. No mask is larger than one tile.

    With `known`, that many tokens at the start of the row have keys and values but no queries.
    """

    def __init__(self, tree: PrefixTree, device: torch.device, known: int = 0) -> None:
        self._tree, self.known = tree, known
        self.positions = torch.tensor(tree.positions, device=device)
        self._deepest = max(tree.positions)
        self._plans: dict[tuple[int | None, bool], list[_Block]] = {}

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        if flex.serves(query, key, scoring):
            return self._flex.attend(query, key, value, scoring).transpose(1, 2)
        # Blocks are merged in float32.
        return _TreeAttention.apply(*map(widened, (query, key, value)), self, scoring).transpose(1, 2).to(value.dtype)

    @cached_property
    def _flex(self) -> flex.FlexTree:
        return flex.FlexTree(self._tree, self.positions.device)

    def plan(self, query: Tensor, scoring: Scoring) -> Iterator[tuple[slice, slice, Tensor | None, bool]]:
        """Each block's queries, keys, bias and whether it is causal. Causal blocks come first."""
        window = scoring.window if scoring.window is not None and scoring.window <= self._deepest else None
        tiled = window is not None or not blocks.is_fused(query, scoring)
        if (window, tiled) not in self._plans:
            found = self._blocks(window, _TILE if tiled else len(self.positions))
            self._plans[window, tiled] = sorted(found, key=lambda block: not block.causal)
        for block in self._plans[window, tiled]:
            hidden = block.unrelated
            if block.windowed and window is not None:
                distant = self.positions[block.queries, None] - self.positions[block.keys] >= window
                hidden = distant if hidden is None else hidden | distant
            bias = None if hidden is None else blocks.hide(hidden, query.dtype)
            queries = slice(block.queries.start - self.known, block.queries.stop - self.known)
            yield queries, block.keys, bias, block.causal

    def _blocks(self, window: int | None, tile: int) -> Iterator[_Block]:
        positions = self._tree.positions
        large, clusters = self._cluster()
        for cluster in clusters:
            ends = [segment.end for segment in cluster for _ in range(segment.start, segment.stop)]
            span = slice(cluster[0].start, cluster[-1].stop)
            places = torch.arange(span.start, span.stop, device=self.positions.device)
            unrelated = places[:, None] >= places.new_tensor(ends) if len(cluster) > 1 else None
            yield _Block(span, span, causal=True, windowed=window is not None, unrelated=unrelated)
        for segment in large:
            split = min(max(segment.start, self.known), segment.stop)
            for keys in (*_tiles(segment.start, split, tile), *_tiles(split, segment.stop, tile)):
                diagonal = [keys] if keys.start >= self.known else []
                for queries in diagonal + _tiles(max(keys.stop, self.known), segment.end, tile):
                    seen = positions[queries]
                    if window is None or min(seen) - positions[keys.stop - 1] < window:
                        windowed = window is not None and max(seen) - positions[keys.start] >= window
                        yield _Block(queries, keys, queries == keys, windowed)

    def _cluster(self) -> tuple[list[Segment], list[list[Segment]]]:
        """The segments that get blocks of their own, and runs of whole small subtrees."""
        large: list[Segment] = []
        clusters: list[list[Segment]] = []
        for segment in self._tree.segments:
            if segment.start < self.known or segment.end - segment.start > _CLUSTER:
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
    """Keeps only the inputs, the output and one log-sum-exp a query for the backward pass."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, layout: TreeLayout, scoring: Scoring) -> Tensor:
        _, heads, length, _ = query.shape
        output = query.new_empty(1, length, heads, value.shape[-1]).transpose(1, 2)
        total = query.new_empty(1, length, heads).transpose(1, 2)
        for queries, keys, bias, causal in layout.plan(query, scoring):
            inputs = query[:, :, queries], key[:, :, keys], value[:, :, keys]
            part, part_total = blocks.attend(*inputs, scoring, bias, causal)
            if causal:
                output[:, :, queries], total[:, :, queries] = part, part_total
            else:
                so_far = total[:, :, queries]
                blocks.merge_into(output[:, :, queries], so_far, part, part_total)
                so_far.copy_(so_far.logaddexp(part_total))
        ctx.save_for_backward(query, key, value, output, total)
        ctx.layout, ctx.scoring = layout, scoring
        return output

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, output, total = ctx.saved_tensors
        grad_query, grad_key, grad_value = (torch.zeros_like(tensor) for tensor in (query, key, value))
        for queries, keys, bias, causal in ctx.layout.plan(query, ctx.scoring):
            inputs = query[:, :, queries], key[:, :, keys], value[:, :, keys]
            merged = output[:, :, queries], total[:, :, queries]
            parts = blocks.attend_backward(grads[0][:, :, queries], *inputs, *merged, ctx.scoring, bias, causal)
            grad_query[:, :, queries].add_(parts[0])
            grad_key[:, :, keys].add_(parts[1])
            grad_value[:, :, keys].add_(parts[2])
        return grad_query, grad_key, grad_value, None, None
