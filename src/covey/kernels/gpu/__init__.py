"""The back end for NVIDIA's GPUs."""

from collections.abc import Sequence
from functools import cache, partial

import torch
from torch import Tensor

from covey.kernels.gpu import flex
from covey.kernels.gpu.graphs import CudaGraphs
from covey.kernels.interface import Recorder, Scoring, Segment, TreeAttention
from covey.kernels.reference import ReferenceKernels


class GpuKernels(ReferenceKernels):
    name = "gpu"
    page_size = 256  # paged flash attention takes multiples of it
    burst = 16
    max_rows = 256
    tile_logits = 2**27

    def wide_linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        if x.dtype.itemsize >= 4 or not _has_wide_product(x.device):
            return super().wide_linear(x, weight, bias)
        result = torch.mm(x, weight.to(x.dtype).T, out_dtype=torch.float32)
        return result if bias is None else result.add_(bias)

    def tree_attention(self, segments: Sequence[Segment], positions: Tensor) -> TreeAttention:
        fused = flex.FlexTree(segments, positions)
        plain = cache(partial(super().tree_attention, segments, positions))

        def attend(query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
            return (fused if flex.serves(query, key, scoring) else plain())(query, key, value, scoring)

        return attend

    def recorder(self, device: torch.device) -> Recorder | None:
        return CudaGraphs(device)


@cache
def _has_wide_product(device: torch.device) -> bool:
    ones = torch.ones(8, 8, dtype=torch.bfloat16, device=device)
    try:
        return torch.mm(ones, ones.T, out_dtype=torch.float32).dtype == torch.float32
    except (RuntimeError, TypeError):
        return False
