"""The layers of a model shaped like Llama, as Triton kernels for sampling.

A decoding pass has few rows, so its time should be that of reading the weights once. To come near that, a product is
split along its inputs until it occupies the whole card, and the next kernel adds up the parts as it does its own work.
"""

# mypy: allow-untyped-defs
from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from covey.kernels.gpu import fused, learning
from covey.kernels.gpu.card import Card
from covey.kernels.gpu.fused import after_previous
from covey.kernels.interface import DecoderLayer, Norm, PagedPass

_MOST_ROWS = 128  # with more, a product is bound by arithmetic, at which cuBLAS is better
_BLOCK_N = _BLOCK_K = 64
_MOST_SPLITS = 10
_STAGES = 4


class FusedStack:
    """A `LayerStack` over layers of `PlainLinear`. The residual stream is float32."""

    def __init__(self, card: Card, layers: Sequence[DecoderLayer], head_size: int) -> None:
        self._card, self._layers, self._head_size = card, layers, head_size

    def __call__(self, x: Tensor, cos: Tensor, sin: Tensor, paged: PagedPass) -> Tensor:
        residual, cos, sin = x.to(torch.float32, copy=True), cos.contiguous(), sin.contiguous()
        normed = fused.rms_norm(x, *self._layers[0].attention_norm)
        next_norms = [layer.attention_norm for layer in self._layers[1:]]
        for index, (layer, next_norm) in enumerate(zip(self._layers, [*next_norms, None], strict=True)):
            query, pages = self._project_and_store(index, layer, normed, cos, sin, paged)
            attended = paged.attention(query, pages, layer.scoring).flatten(1)
            normed = self._add_and_norm(residual, attended, layer.output, layer.mlp_norm)
            normed = self._add_and_norm(residual, self._gated(normed, layer.gate_up), layer.down, next_norm)
        return residual

    def _project_and_store(
        self, index: int, layer: DecoderLayer, x: Tensor, cos: Tensor, sin: Tensor, paged: PagedPass
    ) -> tuple[Tensor, Tensor]:
        """Put the new keys and values in the layer's pages, and return the queries and those pages."""
        qkv: Any = layer.qkv
        output: Any = layer.output
        size, parts = self._head_size, self._parts(x, qkv.weight)
        heads, all_heads = output.weight.shape[1] // size, len(qkv.weight) // size
        query = x.new_empty(len(x), heads, size)
        pages = paged.pages(index, x.new_empty(0, (all_heads - heads) // 2, size))
        gains = [None if norm is None else norm.weight for norm in (layer.query_norm, layer.key_norm)]
        eps = 0.0 if layer.query_norm is None else layer.query_norm.eps
        fused.launch_early(
            _rotate_and_store,
            (len(x), all_heads),
            *(parts, qkv.bias, *gains, cos, sin, paged.slots, query, pages, eps, paged.slots.stride(0)),
            SPLITS=len(parts),
            HEADS=heads,
            SIZE=size,
            BLOCK=triton.next_power_of_2(size),
            num_warps=1,
        )
        if paged.copies is not None:
            slots = pages.flatten(0, 1)
            slots.index_copy_(0, paged.copies[0], slots.index_select(0, paged.copies[1]))
        return query, pages

    def _add_and_norm(self, residual: Tensor, x: Tensor, linear: Any, norm: Norm | None) -> Tensor:
        """Add a linear layer's result to the residual stream, in place, and return that normalised, in x's type."""
        parts, output, size = self._parts(x, linear.weight), x.new_empty(residual.shape), residual.shape[1]
        fused.launch_early(
            _add_and_norm,
            (len(x),),
            *(residual, parts, linear.bias, norm and norm.weight, output, norm.eps if norm else 0.0),
            SPLITS=len(parts),
            SIZE=size,
            BLOCK=triton.next_power_of_2(size),
            num_warps=8,
        )
        return output

    def _gated(self, x: Tensor, gate_up: Any) -> Tensor:
        if gate_up.bias is not None or not self._suits(x, gate_up.weight):
            return learning.swiglu(*gate_up(x).chunk(2, -1))
        return _multiply(x, gate_up.weight, x.new_empty(1, len(x), len(gate_up.weight) // 2))[0]

    def _parts(self, x: Tensor, weight: Tensor) -> Tensor:
        """Return [splits, T, outputs], whose sum is x·weightᵀ."""
        if not self._suits(x, weight):
            return (x @ weight.T)[None]
        (outputs, inputs), room = weight.shape, 2 * self._card.processors
        even = (count for count in range(1, _MOST_SPLITS + 1) if inputs % (count * _BLOCK_K) == 0)
        splits = max((count for count in even if count * outputs // _BLOCK_N <= room), default=1)
        return _multiply(x, weight, x.new_empty(splits, len(x), outputs, dtype=torch.float32))

    def _suits(self, x: Tensor, weight: Tensor) -> bool:
        whole_blocks = len(weight) % _BLOCK_N == 0 and weight.shape[1] % _BLOCK_K == 0
        return len(x) <= _MOST_ROWS and whole_blocks and weight.is_contiguous() and self._card.has_flash(x.dtype, 64)


def _multiply(x: Tensor, weight: Tensor, output: Tensor) -> Tensor:
    """Fill `output`, [splits, T, outputs]. If it is half as wide as the weight, it gets silu(gate)·up."""
    (splits, rows, outputs), inputs = output.shape, weight.shape[1]
    fused.launch_early(
        _product,
        (len(weight) // _BLOCK_N, splits),
        *(x.contiguous(), weight, output, rows),
        INPUTS=inputs,
        OUTPUTS=outputs,
        SPAN=inputs // splits,
        GATED=outputs < len(weight),
        BLOCK_M=16 if rows <= 16 else max(64, triton.next_power_of_2(rows)),
        BLOCK_N=_BLOCK_N,
        BLOCK_K=_BLOCK_K,
        num_stages=_STAGES,
    )
    return output


@triton.jit(do_not_specialize=["rows"])
def _product(
    x,
    weight,
    output,
    rows,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    SPAN: tl.constexpr,
    GATED: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    EARLY: tl.constexpr,
):
    """Multiply all rows by a block of the weight's rows, over one span of the inputs."""
    block, split, tokens, lanes = tl.program_id(0), tl.program_id(1), tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_N)
    # With a gate, its rows alternate with those of the projection that it gates.
    columns = block * (BLOCK_N // 2) + lanes // 2 + lanes % 2 * OUTPUTS if GATED else block * BLOCK_N + lanes
    dims = split * SPAN + tl.arange(0, BLOCK_K)[None, :]
    weights, xs = weight + columns[:, None] * INPUTS + dims, x + tl.minimum(tokens, rows - 1)[:, None] * INPUTS + dims
    after_previous(EARLY)
    total = tl.zeros([BLOCK_N, BLOCK_M], tl.float32)
    for start in range(0, SPAN, BLOCK_K):
        total = tl.dot(tl.load(weights + start, eviction_policy="evict_first"), tl.trans(tl.load(xs + start)), total)
    places, real = output + (split * rows + tokens[:, None]) * OUTPUTS, tokens[:, None] < rows
    if GATED:
        gates, ups = tl.split(tl.reshape(tl.trans(total), [BLOCK_M, BLOCK_N // 2, 2]))
        tl.store(places + block * (BLOCK_N // 2) + tl.arange(0, BLOCK_N // 2), gates * tl.sigmoid(gates) * ups, real)
    else:
        tl.store(places + columns, tl.trans(total), real)


@triton.jit
def _summed(parts, bias, token, dims, real, width, SPLITS: tl.constexpr):
    """Return these outputs of a linear layer for a token. The grid's first dimension counts the tokens."""
    total = tl.zeros(dims.shape, tl.float32)
    if bias is not None:
        total += tl.load(bias + dims, real, 0.0)
    for split in tl.static_range(SPLITS):
        total += tl.load(parts + (split * tl.num_programs(0) + token) * width + dims, real, 0.0)
    return total


@triton.jit
def _add_and_norm(
    residual,
    parts,
    bias,
    weight,
    output,
    eps,
    SPLITS: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    EARLY: tl.constexpr,
):
    token, dims = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    places, real = token * SIZE + dims, dims < SIZE
    if weight is not None:  # the learner rounds it too
        gains = tl.load(weight + dims, real, 0.0).to(output.dtype.element_ty)
    after_previous(EARLY)
    values = tl.load(residual + places, real, 0.0) + _summed(parts, bias, token, dims, real, SIZE, SPLITS)
    tl.store(residual + places, values, real)
    if weight is not None:
        tl.store(output + places, values * tl.rsqrt(tl.sum(values * values, 0) / SIZE + eps) * gains, real)


@triton.jit(do_not_specialize=["slot_stride"])
def _rotate_and_store(
    parts,
    bias,
    query_weight,
    key_weight,
    cos,
    sin,
    slots,
    query,
    pages,
    eps,
    slot_stride,
    SPLITS: tl.constexpr,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    EARLY: tl.constexpr,
):
    """Finish one head of one token. The heads are the queries, then the keys, then the values."""
    token, head, all_heads = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.num_programs(1)
    dims = tl.arange(0, BLOCK)
    partners, real = (dims + SIZE // 2) % SIZE, dims < SIZE
    after_previous(EARLY)
    plain = _summed(parts, bias, token, head * SIZE + dims, real, all_heads * SIZE, SPLITS)
    own, other = plain, _summed(parts, bias, token, head * SIZE + partners, real, all_heads * SIZE, SPLITS)
    if query_weight is not None:
        weight = query_weight if head < HEADS else key_weight
        scale = tl.rsqrt(tl.sum(plain * plain, 0) / SIZE + eps)
        own *= scale * tl.load(weight + dims, real).to(query.dtype.element_ty)
        other *= scale * tl.load(weight + partners, real).to(query.dtype.element_ty)
    rotated = own * tl.load(cos + token * SIZE + dims, real) + other * tl.load(sin + token * SIZE + dims, real)
    result = tl.where(2 * head < HEADS + all_heads, rotated, plain)
    stored = tl.load(slots + token * slot_stride) * (all_heads - HEADS) + head - HEADS
    tl.store(query + (token * HEADS + head) * SIZE + dims, result, real & (head < HEADS))
    tl.store(pages + stored * SIZE + dims, result, real & (head >= HEADS))
