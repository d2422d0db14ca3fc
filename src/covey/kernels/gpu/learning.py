"""Triton kernels for the widest tensors of learning: the gate of an MLP, and the logits.

Each takes one pass over memory where torch's operators take several, and computes in float32.
"""

# mypy: allow-untyped-defs
import torch
import triton
import triton.language as tl
from torch import Tensor

from covey.kernels.gpu import fused
from covey.kernels.gpu.fused import LOWEST
from covey.kernels.logprobs import PlainPasses, Slopes

_GATE_BLOCK = 1024
_LOGIT_BLOCK = 2048


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """Compute `Kernels.swiglu`. The inputs may be slices of a wider projection."""
    output = gate.new_empty(gate.shape)
    _launch_gate(gate, up, None, output, None)
    return output


def swiglu_gradients(grad: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    """Compute `Kernels.swiglu_gradients`."""
    outputs = gate.new_empty(gate.shape), up.new_empty(up.shape)
    _launch_gate(gate, up, grad.contiguous(), *outputs)
    return outputs


def _launch_gate(gate: Tensor, up: Tensor, grad: Tensor | None, first: Tensor, second: Tensor | None) -> None:
    gate, up = (
        each.flatten(0, -2) if each.stride(-1) == 1 else each.contiguous().flatten(0, -2) for each in (gate, up)
    )
    (tokens, inner), strides = gate.shape, (gate.stride(0), up.stride(0))
    grid = tokens, triton.cdiv(inner, _GATE_BLOCK)
    fused.launch(_gate, grid, gate, up, grad, first, second, *strides, inner, BLOCK=_GATE_BLOCK)


@triton.jit
def _gate(gate, up, grad, first, second, gate_stride, up_stride, inner, BLOCK: tl.constexpr):
    """Store silu(gate)·up in `first`. Given that result's gradient, store those of the two inputs instead."""
    token, dims = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    places, real = token * inner + dims, dims < inner
    gates = tl.load(gate + token * gate_stride + dims, real).to(tl.float32)
    ups = tl.load(up + token * up_stride + dims, real).to(tl.float32)
    opened = tl.sigmoid(gates)
    if grad is None:
        tl.store(first + places, gates * opened * ups, real)
    else:
        pull = tl.load(grad + places, real).to(tl.float32) * opened
        tl.store(first + places, pull * ups * (1 + gates * (1 - opened)), real)
        tl.store(second + places, pull * gates, real)


class FusedPasses(PlainPasses):
    """Reads a tile of logits once in the forward pass, and once in the backward pass."""

    def summarise(self, logits: Tensor, sums: Tensor, moments: bool, squares: bool) -> None:
        fused.launch(_summarise, (len(logits),), logits, sums, logits.shape[1], sums.stride(0), BLOCK=_LOGIT_BLOCK)

    def gradient(
        self, logits: Tensor, columns: Tensor, slopes: Slopes, cap: float | None, dtype: torch.dtype
    ) -> Tensor:
        (rows, width), output = logits.shape, torch.empty_like(logits, dtype=dtype)
        by_row = (None if each is None else each.contiguous() for each in slopes)
        grid = rows, triton.cdiv(width, _LOGIT_BLOCK)
        fused.launch(_logit_gradient, grid, logits, output, columns, *by_row, cap, width, BLOCK=_LOGIT_BLOCK)
        return output


@triton.jit(do_not_specialize=["stride"], do_not_specialize_on_alignment=["sums"])
def _summarise(logits, sums, width, stride, BLOCK: tl.constexpr):
    """Keep the sums from the largest logit so far, and move them whenever that grows."""
    row = tl.program_id(0).to(tl.int64)
    top, total, moment, squares = tl.full([], LOWEST, tl.float32), 0.0, 0.0, 0.0
    for start in range(0, width, BLOCK):
        ids = start + tl.arange(0, BLOCK)
        values = tl.load(logits + row * width + ids, ids < width, -float("inf"))
        new_top = tl.maximum(top, tl.max(values, 0))
        powers, decay = tl.exp(values - new_top), tl.exp(top - new_top)
        moment = decay * (moment + (top - new_top) * total) + tl.sum(tl.maximum(values - new_top, LOWEST) * powers, 0)
        total = decay * total + tl.sum(powers, 0)
        squares = decay * decay * squares + tl.sum(powers * powers, 0)
        top = new_top
    tl.store(sums + row, top)
    tl.store(sums + stride + row, total)
    tl.store(sums + 2 * stride + row, moment)
    tl.store(sums + 3 * stride + row, squares)


@triton.jit
def _logit_gradient(logits, output, columns, top, total, logprob, entropy, offset, cap, width, BLOCK: tl.constexpr):
    row, ids = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    largest, pull = tl.load(top + row), tl.load(logprob + row)
    values = tl.load(logits + row * width + ids, ids < width, largest)
    factor = pull
    if entropy is not None:
        factor = pull + (values - largest + tl.load(offset + row)) * tl.load(entropy + row)
    grad = tl.where(ids == tl.load(columns + row), pull, 0.0) - tl.exp(values - largest) * factor / tl.load(total + row)
    if cap is not None:
        grad *= 1 - (values / cap) * (values / cap)
    tl.store(output + row * width + ids, grad, ids < width)
