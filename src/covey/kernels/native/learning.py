"""The native kernels of learning: products of unpacked matrices, and attention over a prefix tree."""

from collections.abc import Sequence
from ctypes import c_void_p
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from covey.kernels.cpu.tree import BlockedTree
from covey.kernels.interface import Scoring, Segment
from covey.kernels.native.allocation import empty
from covey.kernels.native.library import TYPES, Library, address
from covey.kernels.native.structures import Tree

_WIDEST_PANEL = 32
_LARGEST_HEAD = 256  # as in tree.cpp
_NO_WINDOW = 2**31 - 1
_FEWEST_ROWS = 48  # fewer do not pay for packing the weight
_LARGE_WEIGHT = 2**17  # from this size on, few rows pay for a call that reads a float32 weight in place


class Matmul:
    """Computes x·weightᵀ in x's type, with sums and results in float32. Either matrix may be a transposed view.

    A float32 weight is rounded to bfloat16 as it is packed, so that takes neither a pass nor memory of its own.
    """

    def __init__(self, library: Library) -> None:
        self._library, words = library, torch.zeros((), dtype=torch.long, device="cpu")
        library.call("matmul_scratch", words)
        self._scratch_words = int(words)

    @staticmethod
    def suits(x: Tensor, weight: Tensor) -> bool:
        """Return whether to use this kernel. Only it gives a bfloat16 product's result unrounded."""
        if x.dtype not in TYPES or weight.dtype not in TYPES or not (x.numel() and weight.numel()):
            return False
        in_place = weight.dtype == torch.float32 and weight.stride(-1) == 1 and weight.numel() >= _LARGE_WEIGHT
        return x.dtype == torch.bfloat16 or in_place or x.numel() >= _FEWEST_ROWS * x.shape[-1]

    def __call__(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """Return x·weightᵀ + bias in float32, for x of shape [..., inputs]."""
        result = empty((*x.shape[:-1], len(weight)), torch.float32)
        if bias is not None:
            result.copy_(bias.detach())
        self.into(result.view(-1, len(weight)), x.reshape(-1, x.shape[-1]), weight, adds=bias is not None)
        return result

    def into(self, out: Tensor, x: Tensor, weight: Tensor, adds: bool) -> None:
        """Add the product to `out`, a contiguous float32 matrix, or overwrite that."""
        (rows, inputs), (outputs, weight_inputs) = x.shape, weight.shape
        if inputs != weight_inputs or out.shape != (rows, outputs) or not (x.is_cpu and weight.is_cpu):
            raise RuntimeError(f"cannot multiply {x.shape} by the transpose of {weight.shape} into {out.shape}")
        x, weight = (
            each if 1 in each.stride() else each.clone(memory_format=torch.contiguous_format) for each in (x, weight)
        )
        scratch = empty((self._scratch_words,), torch.float32)
        self._library.call(
            "matmul", *_strided(x), *_strided(weight), rows, outputs, inputs, scratch, out, outputs, adds
        )


def _strided(matrix: Tensor) -> tuple[Any, ...]:
    return c_void_p(matrix.data_ptr()), matrix.dtype, *matrix.stride()


class NativeTree:
    """A `TreeAttention` that computes in float32. Soft caps, sinks and unusual heads are left to `BlockedTree`."""

    def __init__(self, library: Library, segments: Sequence[Segment], positions: Tensor) -> None:
        self.library, self._segments, self._positions = library, segments, positions
        ends, lengths = torch.tensor([(each.end, each.stop - each.start) for each in segments]).unbind(1)
        self._table = torch.zeros(2, _padded(len(positions)), dtype=torch.int32)
        self._table[:, : len(positions)] = torch.stack([ends.repeat_interleave(lengths), positions])

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        (_, heads, size), key_heads = query.shape, key.shape[1]
        is_usual = query.dtype in TYPES and size <= _LARGEST_HEAD and not heads % key_heads
        fits = len(query) == len(self._positions) and key.shape == value.shape == (len(query), key_heads, size)
        if not (is_usual and fits) or scoring.softcap is not None or scoring.sinks is not None:
            return self._blocked(query, key, value, scoring)
        return _TreeAttention.apply(query, key, value, self, scoring)

    @cached_property
    def _blocked(self) -> BlockedTree:
        return BlockedTree(self._segments, self._positions)

    def call(self, name: str, scoring: Scoring, tensors: Sequence[Tensor], *arguments: Tensor) -> None:
        """Call a kernel on `tensors`: the query, key, value, output and log-sum-exp, contiguous and in float32."""
        query, key, value, output, lse = tensors
        (tokens, heads, size), key_heads = query.shape, key.shape[1]
        scratch = empty((3 * key_heads + 2 * heads, _padded(tokens), _padded(size)), torch.float32)
        pointers = map(address, (query, key, value, *self._table, output, lse, scratch))
        window = min(scoring.window or _NO_WINDOW, _NO_WINDOW)
        self.library.call(name, Tree(*pointers, tokens, heads, key_heads, size, window, scoring.scale), *arguments)


class _TreeAttention(torch.autograd.Function):
    """Keeps the inputs and the output in their own type, and one log-sum-exp per query."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, tree: NativeTree, scoring: Scoring) -> Tensor:
        output, lse = (empty(shape, torch.float32) for shape in (query.shape, query.shape[:2]))
        tree.call("tree_attention", scoring, [*map(_dense_float, (query, key, value)), output, lse])
        output = output.to(value.dtype)
        ctx.save_for_backward(query, key, value, output, lse)
        ctx.tree, ctx.scoring = tree, scoring
        return output

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        tensors = list(map(_dense_float, ctx.saved_tensors))
        results = [empty(each.shape, torch.float32) for each in tensors[:3]]
        ctx.tree.call("tree_attention_backward", ctx.scoring, tensors, _dense_float(grads[0]), *results)
        return *results, None, None


def _dense_float(tensor: Tensor) -> Tensor:
    is_ready = tensor.dtype == torch.float32 and tensor.is_contiguous()
    return tensor if is_ready else empty(tensor.shape, torch.float32).copy_(tensor)


def _padded(length: int) -> int:
    return length + -length % _WIDEST_PANEL
