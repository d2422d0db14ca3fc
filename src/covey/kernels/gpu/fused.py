"""Triton kernels for sampling: paged decoding, the small operators of a layer, and the draw of a token.

Importing this module imports Triton. Block sizes are fixed and never tuned by timing, so that a run rounds alike each
time. Every kernel computes in float32.
"""

# mypy: allow-untyped-defs
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from covey.kernels.interface import Draw, Scoring

_PROGRAMS = 512  # that keep a large card busy; with fewer rows and key heads, each row's keys are split
_MOST_SPLITS = 16
_KEY_TILE_BYTES = 2**14  # with values and a second stage, this fits the 64 KiB of shared memory of sm_75
_SMALLEST_DOT = 16
_GATE_BLOCK = 1024
_LOGIT_BLOCK = 4096
_NO_WINDOW = 2**30
_LOWEST = tl.constexpr(-1e30)  # stands for −∞ where two of them would be subtracted


def launch(kernel: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
    """Run a kernel on the device of its first argument. Triton would take the thread's current one."""
    with torch.cuda.device(arguments[0].get_device()):
        kernel[grid](*arguments, **constants)


def decode_attention(table: Tensor, lengths: Tensor, query: Tensor, pages: Tensor, scoring: Scoring) -> Tensor:
    """Attend from one query per row, [rows, H, D], to the row's pages."""
    (rows, heads, size), (_, page_size, _, key_heads, _) = query.shape, pages.shape
    if query.stride()[1:] != (size, 1):
        query = query.contiguous()
    splits = min(_MOST_SPLITS, triton.next_power_of_2(triton.cdiv(_PROGRAMS, rows * key_heads)))
    width = max(_SMALLEST_DOT, triton.next_power_of_2(size))
    parts = query.new_empty(rows, heads, splits, size, dtype=torch.float32)
    lses, output = parts.new_empty(rows, heads, splits), query.new_empty(query.shape)
    launch(
        _attend_to_split,
        (rows, key_heads, splits),
        *(query, pages, table, lengths, parts, lses, query.stride(0), table.stride(0), lengths.stride(0)),
        *(float(scoring.scale), scoring.window or _NO_WINDOW),
        CAP=float(scoring.softcap or 0),
        PAGE=page_size,
        KEY_HEADS=key_heads,
        GROUP=heads // key_heads,
        SIZE=size,
        BLOCK_G=max(_SMALLEST_DOT, triton.next_power_of_2(heads // key_heads)),
        BLOCK_N=max(_SMALLEST_DOT, min(64, _KEY_TILE_BYTES // (width * query.dtype.itemsize))),
        BLOCK_D=width,
        num_stages=2,
    )
    launch(_merge_splits, (rows, heads), parts, lses, scoring.sinks, output, SPLITS=splits, SIZE=size, BLOCK_D=width)
    return output


@triton.jit(do_not_specialize=["table_stride", "length_stride"], do_not_specialize_on_alignment=["table", "lengths"])
def _attend_to_split(
    query,
    pages,
    table,
    lengths,
    parts,
    lses,
    query_stride,
    table_stride,
    length_stride,
    scale,
    window,
    CAP: tl.constexpr,
    PAGE: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK_G: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr,
):
    """Attend from the query heads that share a key head to one split of a row's keys, with an online softmax."""
    row, key_head, split, splits = tl.program_id(0), tl.program_id(1), tl.program_id(2), tl.num_programs(2)
    length = tl.load(lengths + row * length_stride).to(tl.int32)
    first = tl.maximum(length - window, 0)
    span = tl.cdiv(tl.cdiv(length - first, BLOCK_N), splits) * BLOCK_N
    start = first + split * span
    stop = tl.minimum(start + span, length)

    members, dims = tl.arange(0, BLOCK_G), tl.arange(0, BLOCK_D)
    heads = key_head * GROUP + members
    real = (members < GROUP)[:, None] & (dims < SIZE)[None, :]
    queries = tl.load(query + row * query_stride + heads[:, None] * SIZE + dims[None, :], real, 0.0)
    top = tl.full([BLOCK_G], _LOWEST, tl.float32)
    total = tl.zeros([BLOCK_G], tl.float32)
    weighted = tl.zeros([BLOCK_G, BLOCK_D], tl.float32)
    for block in range(start, stop, BLOCK_N):
        indices = block + tl.arange(0, BLOCK_N)
        seen = indices < stop
        slots = tl.load(table + row * table_stride + indices // PAGE, seen, 0).to(tl.int64) * PAGE + indices % PAGE
        places = pages + (slots * 2 * KEY_HEADS + key_head)[:, None] * SIZE + dims[None, :]
        held = seen[:, None] & (dims < SIZE)[None, :]  # other slots may hold NaN
        keys = tl.load(places, held, 0.0)
        values = tl.load(places + KEY_HEADS * SIZE, held, 0.0)
        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee") * scale
        if CAP > 0:
            scores = CAP * (2 * tl.sigmoid(scores * (2 / CAP)) - 1)
        scores = tl.where(seen[None, :], scores, -float("inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        powers, decay = tl.exp(scores - new_top[:, None]), tl.exp(top - new_top)
        total = total * decay + tl.sum(powers, 1)
        weighted = weighted * decay[:, None] + tl.dot(powers.to(values.dtype), values, input_precision="ieee")
        top = new_top

    total = tl.maximum(total, 1.0)  # it is less only in a split with no keys
    part = (row * KEY_HEADS * GROUP + heads) * splits + split
    tl.store(parts + part[:, None] * SIZE + dims[None, :], weighted / total[:, None], real)
    tl.store(lses + part, top + tl.log(total), members < GROUP)


@triton.jit
def _merge_splits(parts, lses, sinks, output, SPLITS: tl.constexpr, SIZE: tl.constexpr, BLOCK_D: tl.constexpr):
    head = tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)
    part, dims = head * SPLITS + tl.arange(0, SPLITS), tl.arange(0, BLOCK_D)
    lse = tl.load(lses + part)
    top = tl.max(lse, 0)
    weights = tl.exp(lse - top)
    total = tl.sum(weights, 0)
    if sinks is not None:
        total += tl.exp(tl.load(sinks + tl.program_id(1)).to(tl.float32) - top)
    values = tl.load(parts + part[:, None] * SIZE + dims[None, :], (dims < SIZE)[None, :], 0.0)
    tl.store(output + head * SIZE + dims, tl.sum(values * weights[:, None], 0) / total, dims < SIZE)


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Compute `Kernels.rms_norm`. The weight is cast inside the kernel."""
    x, size = x.contiguous(), x.shape[-1]
    output = torch.empty_like(x)
    launch(_rms_norm, (x.numel() // size,), x, weight, output, eps, SIZE=size, BLOCK=triton.next_power_of_2(size))
    return output


@triton.jit
def _rms_norm(x, weight, output, eps, SIZE: tl.constexpr, BLOCK: tl.constexpr):
    dims = tl.arange(0, BLOCK)
    places = tl.program_id(0).to(tl.int64) * SIZE + dims
    values = tl.load(x + places, dims < SIZE, 0.0).to(tl.float32)
    # The learner rounds the weight to x's type too.
    gains = tl.load(weight + dims, dims < SIZE, 0.0).to(x.dtype.element_ty).to(tl.float32)
    tl.store(output + places, values * tl.rsqrt(tl.sum(values * values, 0) / SIZE + eps) * gains, dims < SIZE)


def rotary(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Compute `Kernels.rotary`. The heads may be a slice of a wider projection."""
    tokens, heads, size = x.shape
    if x.stride()[1:] != (size, 1):
        x = x.contiguous()
    output = x.new_empty(x.shape)
    blocks = {"BLOCK_H": triton.next_power_of_2(heads), "BLOCK_D": triton.next_power_of_2(size // 2)}
    launch(
        _rotary, (tokens,), x, cos.contiguous(), sin.contiguous(), output, x.stride(0), HEADS=heads, SIZE=size, **blocks
    )
    return output


@triton.jit
def _rotary(
    x, cos, sin, output, stride, HEADS: tl.constexpr, SIZE: tl.constexpr, BLOCK_H: tl.constexpr, BLOCK_D: tl.constexpr
):
    token, heads, dims = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_H)[:, None], tl.arange(0, BLOCK_D)[None, :]
    half: tl.constexpr = SIZE // 2
    real = (heads < HEADS) & (dims < half)
    source, target = x + token * stride + heads * SIZE + dims, output + (token * HEADS + heads) * SIZE + dims
    low, high = tl.load(source, real).to(tl.float32), tl.load(source + half, real).to(tl.float32)
    cos, sin = cos + token * SIZE + dims, sin + token * SIZE + dims
    tl.store(target, low * tl.load(cos, dims < half) + high * tl.load(sin, dims < half), real)
    tl.store(target + half, high * tl.load(cos + half, dims < half) + low * tl.load(sin + half, dims < half), real)


def gate(gate_up: Tensor) -> Tensor:
    """Compute `Kernels.gate`."""
    tokens, inner = len(gate_up), gate_up.shape[1] // 2
    output = gate_up.new_empty(tokens, inner)
    launch(
        _gate, (tokens, triton.cdiv(inner, _GATE_BLOCK)), gate_up.contiguous(), output, INNER=inner, BLOCK=_GATE_BLOCK
    )
    return output


@triton.jit
def _gate(gate_up, output, INNER: tl.constexpr, BLOCK: tl.constexpr):
    token, dims = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    gates = tl.load(gate_up + token * 2 * INNER + dims, dims < INNER).to(tl.float32)
    ups = tl.load(gate_up + (token * 2 + 1) * INNER + dims, dims < INNER).to(tl.float32)
    tl.store(output + token * INNER + dims, gates * tl.sigmoid(gates) * ups, dims < INNER)


def sample(logits: Tensor, uniforms: Tensor, temperature: float) -> Draw:
    """Draw from the whole vocabulary at a temperature above 0. It reads all but one block of logits once."""
    logits, (rows, vocabulary) = logits.contiguous(), logits.shape
    blocks = triton.cdiv(vocabulary, _LOGIT_BLOCK)
    sums = logits.new_empty(rows, 3, blocks)
    draw = Draw(logits.new_empty(rows, dtype=torch.long), logits.new_empty(rows), logits.new_empty(rows))
    shape = {"VOCABULARY": vocabulary, "BLOCKS": blocks, "BLOCK": _LOGIT_BLOCK}
    launch(_sum_block, (rows, blocks), logits, sums, 1 / temperature, **shape)
    launch(
        _draw,
        (rows,),
        *(logits, sums, uniforms, *draw, uniforms.stride(0), 1 / temperature),
        **shape,
        PADDED=triton.next_power_of_2(blocks),
    )
    return draw


@triton.jit
def _scaled_logits(logits, block, scale, VOCABULARY: tl.constexpr, BLOCK: tl.constexpr):
    ids = block * BLOCK + tl.arange(0, BLOCK)
    return tl.load(logits + tl.program_id(0).to(tl.int64) * VOCABULARY + ids, ids < VOCABULARY, -float("inf")) * scale


@triton.jit
def _sum_block(logits, sums, scale, VOCABULARY: tl.constexpr, BLOCKS: tl.constexpr, BLOCK: tl.constexpr):
    """Store a block's largest logit and, with z the logits less that, Σ exp z and Σ z·exp z."""
    scaled = _scaled_logits(logits, tl.program_id(1), scale, VOCABULARY, BLOCK)
    top = tl.maximum(tl.max(scaled, 0), _LOWEST)
    powers = tl.exp(scaled - top)
    place = sums + tl.program_id(0) * 3 * BLOCKS + tl.program_id(1)
    tl.store(place, top)
    tl.store(place + BLOCKS, tl.sum(powers, 0))
    tl.store(place + 2 * BLOCKS, tl.sum(tl.maximum(scaled - top, _LOWEST) * powers, 0))


@triton.jit
def _invert(weights, goal, COUNT: tl.constexpr):
    """Return the first index at which the running sum reaches the goal, and the sum before it.

    Its weight is never 0. If rounding leaves the goal out of reach, it is the last index that has a weight.
    """
    indices = tl.arange(0, COUNT)
    last = tl.max(tl.where(weights > 0, indices, 0), 0)
    index = tl.min(tl.where((tl.cumsum(weights, 0) >= goal) & (weights > 0), indices, last), 0)
    return index, tl.sum(tl.where(indices < index, weights, 0.0), 0)


@triton.jit(do_not_specialize=["uniform_stride"], do_not_specialize_on_alignment=["uniforms"])
def _draw(
    logits,
    sums,
    uniforms,
    tokens,
    logprobs,
    entropies,
    uniform_stride,
    scale,
    VOCABULARY: tl.constexpr,
    BLOCKS: tl.constexpr,
    BLOCK: tl.constexpr,
    PADDED: tl.constexpr,
):
    """Draw a block, and then a token within it."""
    row, blocks = tl.program_id(0), tl.arange(0, PADDED)
    places = sums + row * 3 * BLOCKS + blocks
    tops = tl.load(places, blocks < BLOCKS, _LOWEST)
    top = tl.max(tops, 0)
    factors = tl.exp(tops - top)
    masses = tl.load(places + BLOCKS, blocks < BLOCKS, 0.0) * factors
    moments = tl.load(places + 2 * BLOCKS, blocks < BLOCKS, 0.0) * factors + (tops - top) * masses
    total = tl.sum(masses, 0)
    goal = (1 - tl.load(uniforms + row * uniform_stride)) * total
    block, before = _invert(masses, goal, PADDED)
    shifted = _scaled_logits(logits, block, scale, VOCABULARY, BLOCK) - top
    index, _ = _invert(tl.exp(shifted), goal - before, BLOCK)
    tl.store(tokens + row, block * BLOCK + index)
    tl.store(logprobs + row, tl.sum(tl.where(tl.arange(0, BLOCK) == index, shifted, 0.0), 0) - tl.log(total))
    tl.store(entropies + row, tl.log(total) - tl.sum(moments, 0) / total)
