"""The CPU's back end with Covey's own C++ kernels. What they do not cover stays on torch's."""

from collections.abc import Sequence

import torch
from torch import Tensor

from covey.kernels.cpu import CpuKernels
from covey.kernels.interface import (
    AttentionMetadata,
    DecoderLayer,
    Draw,
    Groups,
    LayerStack,
    PackedExperts,
    PackedLinear,
    PagedAttention,
    Segment,
    TreeAttention,
)
from covey.kernels.native.allocation import empty
from covey.kernels.native.attention import NativePages, serves, write_pages
from covey.kernels.native.decoder import NativeStack, can_stack
from covey.kernels.native.learning import Matmul, NativeTree
from covey.kernels.native.library import TYPES, Library
from covey.kernels.native.products import NativeExperts, NativeLinear


class NativeKernels(CpuKernels):
    """They take float32 and bfloat16. In sampling, a row's result depends on neither its batch nor the threads."""

    def __init__(self, library: Library) -> None:
        super().__init__()
        self.library, self.name = library, f"native-{library.instruction_set}"
        self._matmul = Matmul(library)

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        if not self._matmul.suits(x, weight):
            return super().linear(x, weight, bias)
        return self._matmul(x, weight, bias).to(x.dtype)

    def wide_linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return self._matmul(x, weight, bias) if self._matmul.suits(x, weight) else super().wide_linear(x, weight, bias)

    def add_linear(self, total: Tensor, x: Tensor, weight: Tensor) -> None:
        if total.dtype == torch.float32 and total.is_contiguous() and self._matmul.suits(x, weight):
            self._matmul.into(total, x, weight, adds=True)
        else:
            super().add_linear(total, x, weight)

    def pack(self, weight: Tensor, bias: Tensor | None) -> PackedLinear:
        return NativeLinear(self.library, weight, bias) if _suits(weight) else super().pack(weight, bias)

    def grouped_matmul(self, x: Tensor, weight: Tensor, groups: Groups) -> Tensor:
        if groups.capacity is not None or not self._matmul.suits(x[: len(x) // len(weight)], weight):
            return super().grouped_matmul(x, weight, groups)
        result = empty((len(x), weight.shape[1]), torch.float32)
        for out, rows, matrix in zip(result.split(groups.sizes), x.split(groups.sizes), weight, strict=True):
            if len(rows):
                self._matmul.into(out, rows, matrix, adds=False)
        return result.to(x.dtype)

    def pack_experts(self, weight: Tensor) -> PackedExperts:
        return NativeExperts(self.library, weight) if _suits(weight) else super().pack_experts(weight)

    def stack(self, layers: Sequence[DecoderLayer], head_size: int) -> LayerStack | None:
        return NativeStack(self.library, layers, head_size) if can_stack(layers, head_size) else None

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        if not _suits(x) or weight.shape != x.shape[-1:]:
            return super().rms_norm(x, weight, eps)
        size, result, weight = x.shape[-1], empty(x.shape, x.dtype), weight.float().contiguous()
        self.library.call("rms_norm", x.contiguous(), x.dtype, x.numel() // size, size, weight, float(eps), result)
        return result

    def rotary(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        tokens, heads, size = x.shape
        if not _suits(x) or size % 2:
            return super().rotary(x, cos, sin)
        cos, sin = (each.to(x.dtype).expand(tokens, 1, size).contiguous() for each in (cos, sin))
        result = x.new_empty(x.shape)
        self.library.call("rotary", x.contiguous(), x.dtype, tokens, heads, size, cos, sin, result)
        return result

    def gate(self, gate_up: Tensor) -> Tensor:
        rows, width = gate_up.shape
        if not _suits(gate_up) or width % 2:
            return super().gate(gate_up)
        result = gate_up.new_empty(rows, width // 2)
        self.library.call("gate", gate_up.contiguous(), gate_up.dtype, rows, width // 2, result)
        return result

    def write_pages(self, pages: Tensor, key: Tensor, value: Tensor, slots: Tensor, copies: Tensor | None) -> None:
        if serves(pages.dtype, pages.shape[4]):
            write_pages(self.library, pages, key, value, slots, copies)
        else:
            super().write_pages(pages, key, value, slots, copies)

    def paged_attention(self, metadata: AttentionMetadata) -> PagedAttention:
        return NativePages(self.library, metadata)

    def tree_attention(self, segments: Sequence[Segment], positions: Tensor) -> TreeAttention:
        return NativeTree(self.library, segments, positions)

    def sample(self, logits: Tensor, uniforms: Tensor, temperature: float, top_k: int, top_p: float) -> Draw:
        """Top-k and top-p have to sort, which torch does."""
        if logits.dtype != torch.float32 or (temperature and (top_k or top_p < 1)):
            return super().sample(logits, uniforms, temperature, top_k, top_p)
        rows, vocabulary = logits.shape
        uniforms = uniforms.float().reshape(rows).contiguous()
        draw = Draw(logits.new_empty(rows, dtype=torch.long), logits.new_empty(rows), logits.new_empty(rows))
        self.library.call("sample", logits.contiguous(), rows, vocabulary, uniforms, float(temperature), *draw)
        return draw


def _suits(tensor: Tensor) -> bool:
    return tensor.dtype in TYPES and tensor.numel() > 0
