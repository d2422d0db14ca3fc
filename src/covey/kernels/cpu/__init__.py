"""The CPU's back end: oneDNN's products, and attention in blocks on torch's flash kernel."""

from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor

from covey.kernels.cpu import onednn
from covey.kernels.cpu.blocks import has_flash_attention
from covey.kernels.cpu.paged import BlockedPages, silence_sparse_warning
from covey.kernels.cpu.scan import InPlaceStepScan
from covey.kernels.cpu.tree import BlockedTree
from covey.kernels.interface import (
    AttentionMetadata,
    Groups,
    PackedLinear,
    PagedAttention,
    Scan,
    Segment,
    TreeAttention,
)
from covey.kernels.reference import ReferenceKernels, draw_within, invert

__all__ = ["CpuKernels", "has_flash_attention"]

_DECODING_ROWS = range(2, 129)
_RUN = 256  # tokens whose probabilities are summed before a draw looks at any one of them
_FIRST_LOOK = 256  # tokens that top-p sorts before it knows whether it needs more


class CpuKernels(ReferenceKernels):
    burst = 1  # a row that has ended would cost as much as any other, and there is no device to wait for

    def __init__(self) -> None:
        self.has_onednn = onednn.is_available()
        self.avoids_mkl = self.has_onednn and onednn.mkl_is_slow()
        self.name = "cpu-onednn" if self.has_onednn else "cpu"
        silence_sparse_warning()

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        if self._suits_onednn(x, weight) and (self.avoids_mkl or x.numel() // x.shape[-1] in _DECODING_ROWS):
            return onednn.linear(x, weight, bias)
        return super().linear(x, weight, bias)

    def add_linear(self, total: Tensor, x: Tensor, weight: Tensor) -> None:
        if self.avoids_mkl and self._suits_onednn(x, total):
            total += onednn.linear(x, weight)
        else:
            super().add_linear(total, x, weight)

    def pack(self, weight: Tensor, bias: Tensor | None) -> PackedLinear:
        if self._suits_onednn(weight, weight):
            return onednn.Packed(weight, bias)
        return super().pack(weight, bias)

    def grouped_matmul(self, x: Tensor, weight: Tensor, groups: Groups) -> Tensor:
        """Each expert has its own number of rows, for which oneDNN would compile a kernel. So MKL is preferred."""
        if not (self.avoids_mkl and self._suits_onednn(x, weight[0])):
            return super().grouped_matmul(x, weight, groups)
        parts = zip(x.split_with_sizes(groups.sizes), weight, strict=True)
        return torch.cat([onednn.linear(rows, matrix) for rows, matrix in parts if len(rows)])

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        if x.dtype != torch.float32:
            return super().rms_norm(x, weight, eps)
        # As x·weight·√n / hypot(‖x‖, √(n·eps)), which takes half as many operators as torch's.
        size = x.shape[-1]
        unit = x / torch.linalg.vector_norm(x, dim=-1, keepdim=True).hypot_(_scalar((size * eps) ** 0.5))
        return torch.addcmul(_scalar(0.0), unit, weight, value=size**0.5, out=unit)

    def paged_attention(self, metadata: AttentionMetadata) -> PagedAttention:
        return BlockedPages(metadata)

    def tree_attention(self, segments: Sequence[Segment], positions: Tensor) -> TreeAttention:
        return BlockedTree(segments, positions)

    def scan_step(self, slots: Tensor) -> Scan:
        return InPlaceStepScan(slots)

    def _suits_onednn(self, x: Tensor, matrix: Tensor) -> bool:
        return self.has_onednn and x.dtype == matrix.dtype == torch.float32 and matrix.numel() >= onednn.LARGE_WEIGHT

    def _draw_from_all(self, probabilities: Tensor, uniforms: Tensor) -> Tensor:
        """Draw a run of tokens and then one within it, as a running sum is ten times slower than a plain one."""
        vocabulary = probabilities.shape[1]
        if vocabulary < 16 * _RUN:
            return invert(probabilities, uniforms)
        whole = vocabulary - vocabulary % _RUN
        runs = probabilities[:, :whole].unflatten(1, (-1, _RUN)).sum(-1)
        runs = torch.cat([runs, probabilities[:, whole:].sum(-1, keepdim=True)], 1).double()
        run, ends = invert(runs, uniforms), runs.cumsum(-1)
        # How far the goal lies from the run's end is again a uniform number.
        within = (ends.gather(1, run) - (1 - uniforms) * ends[:, -1:]) / runs.gather(1, run)
        tokens = run * _RUN + torch.arange(_RUN)
        weights = probabilities.gather(1, tokens.clamp(max=vocabulary - 1)).where(tokens < vocabulary, 0.0)
        return tokens.gather(1, invert(weights, within.clamp_(0, 1).to(weights.dtype))).clamp_(max=vocabulary - 1)

    def _draw_from_nucleus(
        self, probabilities: Tensor, uniforms: Tensor, top_p: float, count: int = _FIRST_LOOK
    ) -> Tensor:
        """Sort only the likeliest few, and more for the rows in which those fall short of the mass."""
        likeliest, order = probabilities.topk(min(count, probabilities.shape[1]))
        tokens = draw_within(top_p, likeliest, order, uniforms)
        if count < probabilities.shape[1] and (short := likeliest.sum(-1) < top_p).any():
            tokens[short] = self._draw_from_nucleus(probabilities[short], uniforms[short], top_p, 16 * count)
        return tokens


@cache
def _scalar(value: float) -> Tensor:
    return torch.tensor(value, dtype=torch.float32, device="cpu")
