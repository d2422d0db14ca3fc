"""Attention on torch's variable-length flash kernels: in a prefill, and over a prefix tree.

It calls aten's operators and not `varlen_attn`, whose backward pass ignores the gradient of the log-sum-exp.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any, Self

import torch
from torch import Tensor

from covey.kernels.interface import AttentionMetadata, Scoring, Segment

# The backward kernel works in parallel over keys only, so a short prompt's descendants are cut into runs.
_SHORTEST_RUN = 1024
_QUERIES_PER_KEY = 8


@dataclass(frozen=True)
class _Call:
    """The sequences of one call. A causal mask aligns each sequence's last query with its last key."""

    query_starts: Tensor
    key_starts: Tensor
    most_queries: int
    most_keys: int
    causal: bool

    @classmethod
    def of(cls, queries: Sequence[int], keys: Sequence[int], causal: bool, device: torch.device) -> Self:
        """Describe sequences that have these numbers of queries and keys."""
        starts = [list(accumulate(counts, initial=0)) for counts in (queries, keys)]
        query_starts, key_starts = torch.tensor(starts, dtype=torch.int32, device=device)
        return cls(query_starts, key_starts, max(queries), max(keys), causal)

    def forward(self, query: Tensor, key: Tensor, value: Tensor, scale: float, **options: Any) -> tuple[Tensor, Tensor]:
        """Return the output, [T, H, D], and the log-sum-exp of each query's scores, [H, T]."""
        return torch.ops.aten._flash_attention_forward(
            query, key, value, *self._layout(), False, scale=scale, **options
        )[:2]

    def backward(
        self, grad: Tensor, query: Tensor, key: Tensor, value: Tensor, output: Tensor, lse: Tensor, scale: float
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the gradients of the queries, keys and values."""
        seed, offset = (query.new_empty(shape, dtype=torch.uint64) for shape in ((2,), ()))  # read only for dropout
        return torch.ops.aten._flash_attention_backward(
            grad, query, key, value, output, lse.contiguous(), *self._layout(), seed, offset, scale=scale
        )

    def _layout(self) -> tuple[Any, ...]:
        return self.query_starts, self.key_starts, self.most_queries, self.most_keys, 0.0, self.causal


class FlashPrefill:
    """A `PagedAttention` for a prefill. It gathers each sequence's keys from their pages."""

    def __init__(self, metadata: AttentionMetadata) -> None:
        assert metadata.new_tokens is not None
        lengths, device, size = metadata.lengths.tolist(), metadata.lengths.device, metadata.page_size
        self._call = _Call.of(metadata.new_tokens, lengths, True, device)
        owners = torch.repeat_interleave(metadata.lengths, output_size=sum(lengths))
        indices = torch.arange(sum(lengths), device=device) - self._call.key_starts[owners]
        self._slots = metadata.page_table[owners, indices // size] * size + indices % size

    def __call__(self, query: Tensor, pages: Tensor, scoring: Scoring) -> Tensor:
        key, value = pages.flatten(0, 1).index_select(0, self._slots).unbind(1)
        window = {} if scoring.window is None else {"window_size_left": scoring.window - 1, "window_size_right": 0}
        call = self._call if scoring.sinks is None else _with_plain_lse(self._call)
        output, lse = call.forward(query, key, value, scoring.scale, **window)
        if scoring.sinks is None:
            return output
        return output.mul_((lse.T - scoring.sinks).sigmoid_()[..., None])


class FlashTree:
    """A `TreeAttention` in two calls, at any depth. It takes no soft cap, and ignores windows.

    In the first, each segment attends causally to itself. In the second, each segment's descendants attend to all of
    it. A query's parts merge exactly by their log-sum-exps.
    """

    def __init__(self, segments: Sequence[Segment], device: torch.device) -> None:
        segments = _joined(segments)
        sizes = [segment.stop - segment.start for segment in segments]
        self.own = _with_plain_lse(_Call.of(sizes, sizes, True, device))
        queries, keys = [], []
        for segment, size in zip(segments, sizes, strict=True):
            run = max(_SHORTEST_RUN, _QUERIES_PER_KEY * size)
            for start in range(segment.stop, segment.end, run):
                queries.append(torch.arange(start, min(start + run, segment.end)))
                keys.append(torch.arange(segment.start, segment.stop))
        self.ancestors: _Call | None = None
        if queries:
            self.ancestors = _with_plain_lse(_Call.of([*map(len, queries)], [*map(len, keys)], False, device))
            self.queries, self.keys = torch.cat(queries).to(device), torch.cat(keys).to(device)

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        return _AttendInTree.apply(query, key, value, scoring.sinks, self, scoring.scale)

    def gather(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the second call's inputs."""
        return query.index_select(0, self.queries), key.index_select(0, self.keys), value.index_select(0, self.keys)


class _AttendInTree(torch.autograd.Function):
    """Given the merged output and log-sum-exp, each call's backward kernel returns its exact share of the gradients."""

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, tree: FlashTree, scale: float
    ) -> Tensor:
        output, own_lse = tree.own.forward(query, key, value, scale)
        lse = own_lse if sinks is None else torch.logaddexp(own_lse, sinks.float()[:, None])
        if tree.ancestors is not None:
            far, far_lse = tree.ancestors.forward(*tree.gather(query, key, value), scale)
            top = lse.scatter_reduce(1, tree.queries.expand_as(far_lse), far_lse, "amax")
            total = (lse - top).exp_().index_add_(1, tree.queries, (far_lse - top[:, tree.queries]).exp_())
            lse = total.log_().add_(top)
            output = _weighted(output, own_lse - lse)
            output.index_add_(0, tree.queries, _weighted(far, far_lse - lse[:, tree.queries]))
        elif sinks is not None:
            output = _weighted(output, own_lse - lse)
        output = output.to(query.dtype)
        ctx.save_for_backward(query, key, value, sinks, output, lse)
        ctx.tree, ctx.scale = tree, scale
        return output

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, sinks, output, lse = ctx.saved_tensors
        tree, grad = ctx.tree, grads[0].contiguous()
        totals = tree.own.backward(grad, query, key, value, output, lse, ctx.scale)
        if tree.ancestors is not None:
            far_grad, far_output = grad.index_select(0, tree.queries), output.index_select(0, tree.queries)
            inputs = tree.gather(query, key, value)
            parts = tree.ancestors.backward(far_grad, *inputs, far_output, lse[:, tree.queries], ctx.scale)
            totals = [
                total.float().index_add_(0, rows, part.float()).to(total.dtype)
                for total, rows, part in zip(totals, (tree.queries, tree.keys, tree.keys), parts, strict=True)
            ]
        grad_sinks = None
        if ctx.needs_input_grad[3]:  # a sink is a key whose value is 0
            grad_sinks = -((sinks - lse.T).exp() * (grad.float() * output).sum(-1)).sum(0).to(sinks.dtype)
        return *totals, grad_sinks, None, None


def depth(segments: Sequence[Segment]) -> int:
    """Return the number of tokens on the tree's longest path."""
    path, deepest = [(segments[-1].end + 1, 0)], 0  # each ancestor's end, and the depth at its last token
    for segment in segments:
        while path[-1][0] <= segment.start:
            path.pop()
        path.append((segment.end, path[-1][1] + segment.stop - segment.start))
        deepest = max(deepest, path[-1][1])
    return deepest


def _joined(segments: Sequence[Segment]) -> list[Segment]:
    """Join each only child to its parent, so that the turns of an episode are one sequence."""
    joined: list[Segment] = []
    for segment in segments:
        if joined and joined[-1].end == segment.end:
            joined[-1] = replace(joined[-1], stop=segment.stop)
        else:
            joined.append(segment)
    return joined


def _with_plain_lse(call: _Call) -> _Call:
    """Told of one query per sequence, flash takes a decoding path, which lays out the log-sum-exp in its own way."""
    return replace(call, most_queries=max(2, call.most_queries))


def _weighted(output: Tensor, log_weights: Tensor) -> Tensor:
    """Scale an output, [T, H, D], by the exponentials of [H, T]. The result is float32."""
    return output * log_weights.exp_().T[..., None]
