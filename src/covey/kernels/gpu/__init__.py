"""The back end for NVIDIA's GPUs. It gives each call to the fastest kernel that serves it on the card."""

from collections.abc import Sequence
from functools import cache, partial

import torch
from torch import Tensor

from covey.kernels import logprobs
from covey.kernels.gpu import flash, flex
from covey.kernels.gpu.card import Card
from covey.kernels.gpu.graphs import CudaGraphs
from covey.kernels.interface import (
    AttentionMetadata,
    DecoderLayer,
    Draw,
    Head,
    LayerStack,
    PackedLinear,
    PagedAttention,
    Recorder,
    Scores,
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
        self._fused = self._learning = None
        if card.has_triton:
            from covey.kernels.gpu import fused, learning

            self._fused, self._learning = fused, learning

    def wide_linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        if not self.card.multiplies(x.dtype):
            return super().wide_linear(x, weight, bias)
        result = torch.mm(x, weight.to(x.dtype).T, out_dtype=torch.float32)
        return result if bias is None else result.add_(bias)

    def add_linear(self, total: Tensor, x: Tensor, weight: Tensor) -> None:
        if total.dtype == torch.float32 and self.card.multiplies(x.dtype):
            torch.addmm(total, x, weight.to(x.dtype).T, out_dtype=torch.float32, out=total)
        else:
            super().add_linear(total, x, weight)

    def pack(self, weight: Tensor, bias: Tensor | None) -> PackedLinear:
        return _Accumulating(self, weight, bias)

    def stack(self, layers: Sequence[DecoderLayer], head_size: int) -> LayerStack | None:
        products = (each for layer in layers for each in (layer.qkv, layer.output, layer.gate_up, layer.down))
        if not self.card.has_triton or not all(isinstance(each, PlainLinear) for each in products):
            return None
        from covey.kernels.gpu.decoder import FusedStack

        return FusedStack(self.card, layers, head_size)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        # Only the engine is in inference mode. The learner's passes must round alike with a gradient and without.
        if self._fused is None or not torch.is_inference_mode_enabled():
            return super().rms_norm(x, weight, eps)
        return self._fused.rms_norm(x, weight, eps)

    def rotary(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        return super().rotary(x, cos, sin) if self._fused is None else self._fused.rotary(x, cos, sin)

    def swiglu(self, gate: Tensor, up: Tensor) -> Tensor:
        return super().swiglu(gate, up) if self._learning is None else self._learning.swiglu(gate, up)

    def swiglu_gradients(self, grad: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
        if self._learning is None:
            return super().swiglu_gradients(grad, gate, up)
        return self._learning.swiglu_gradients(grad, gate, up)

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

    def logprobs(
        self, hidden: Tensor, head: Head, targets: Tensor, temperature: float, entropy: bool, square_sums: bool
    ) -> Scores:
        passes = logprobs.PlainPasses if self._learning is None else self._learning.FusedPasses
        return logprobs.in_tiles(self, passes, hidden, head, targets, temperature, entropy, square_sums)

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
        if residual is None or self.bias is not None:
            return super().__call__(x, residual)
        return residual.addmm_(x, self.weight.T)
