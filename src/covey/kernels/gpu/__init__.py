"""The back end for NVIDIA's GPUs. It gives each call to the fastest kernel that serves it on the card."""

from collections.abc import Sequence
from functools import cache, partial

import torch
from torch import Tensor

from covey.kernels.gpu import flash, flex
from covey.kernels.gpu.card import Card
from covey.kernels.gpu.graphs import CudaGraphs
from covey.kernels.interface import (
    AttentionMetadata,
    Draw,
    PackedLinear,
    PagedAttention,
    Recorder,
    Scoring,
    Segment,
    TreeAttention,
)
from covey.kernels.reference import PlainLinear, ReferenceKernels

_LARGEST_TRITON_HEAD = 256


class GpuKernels(ReferenceKernels):
    page_size = 64
    burst = 16
    max_rows = 256
    tile_logits = 2**27
    kept_fraction = 0.25

    def __init__(self, card: Card) -> None:
        self.card = card
        self.name = f"gpu-sm{card.capability[0]}{card.capability[1]}" + "-triton" * card.has_triton
        self.most_copied_bytes = max(self.most_copied_bytes, card.memory // 4)
        self._fused = None
        if card.has_triton:
            from covey.kernels.gpu import fused

            self._fused = fused

    def wide_linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        if not self.card.multiplies(x.dtype):
            return super().wide_linear(x, weight, bias)
        result = torch.mm(x, weight.to(x.dtype).T, out_dtype=torch.float32)
        return result if bias is None else result.add_(bias)

    def pack(self, weight: Tensor, bias: Tensor | None) -> PackedLinear:
        return _Accumulating(self, weight, bias)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        # Only the engine is in inference mode. The learner's passes must round alike with a gradient and without.
        if self._fused is None or not torch.is_inference_mode_enabled():
            return super().rms_norm(x, weight, eps)
        return self._fused.rms_norm(x, weight, eps)

    def rotary(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        return super().rotary(x, cos, sin) if self._fused is None else self._fused.rotary(x, cos, sin)

    def gate(self, gate_up: Tensor) -> Tensor:
        return super().gate(gate_up) if self._fused is None else self._fused.gate(gate_up)

    def paged_attention(self, metadata: AttentionMetadata) -> PagedAttention:
        fused, decoding = self._fused, metadata.new_tokens is None
        # Each is planned when a layer first needs it.
        by_flash = cache(partial(flash.FlashPrefill, metadata))
        plain = cache(partial(super().paged_attention, metadata))

        def attend(query: Tensor, pages: Tensor, scoring: Scoring) -> Tensor:
            if decoding and fused is not None and query.shape[2] <= _LARGEST_TRITON_HEAD:
                return fused.decode_attention(metadata.page_table, metadata.lengths, query, pages, scoring)
            if not decoding and self._flash_serves(query, scoring):
                return by_flash()(query, pages, scoring)
            return plain()(query, pages, scoring)

        return attend

    def tree_attention(self, segments: Sequence[Segment], positions: Tensor) -> TreeAttention:
        card, depth = self.card, flash.depth(segments)
        by_flash = cache(partial(flash.FlashTree, segments, positions.device))
        by_flex = cache(partial(flex.FlexTree, segments, positions, card.shared_memory))
        plain = cache(partial(super().tree_attention, segments, positions))

        def attend(query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
            if self._flash_serves(query, scoring) and depth <= (scoring.window or depth):
                return by_flash()(query, key, value, scoring)
            if card.has_triton and flex.serves(query, key, scoring, card.shared_memory):
                return by_flex()(query, key, value, scoring)
            return plain()(query, key, value, scoring)

        return attend

    def sample(self, logits: Tensor, uniforms: Tensor, temperature: float, top_k: int, top_p: float) -> Draw:
        if self._fused is None or temperature == 0 or top_k or top_p < 1:
            return super().sample(logits, uniforms, temperature, top_k, top_p)
        return self._fused.sample(logits, uniforms, temperature)

    def recorder(self, device: torch.device) -> Recorder | None:
        return CudaGraphs(device)

    def _flash_serves(self, query: Tensor, scoring: Scoring) -> bool:
        return scoring.softcap is None and self.card.has_flash(query.dtype, query.shape[2])


class _Accumulating(PlainLinear):
    """Adds its product to the residual within the product's own kernel."""

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        if residual is None or self._bias is not None:
            return super().__call__(x, residual)
        return residual.addmm_(x, self._weight.T)
