"""A prefix tree's attention as one fused kernel on a GPU, by FlexAttention."""

import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from covey.kernels.interface import Scoring, Segment
from covey.kernels.reference import ReferenceKernels

BLOCK = 128
_NO_WINDOW = 2**30
_COMPILATIONS = 64


class FlexTree:
    """A `TreeAttention`. A token's descendants follow it, so key k is seen by the queries from k up to `ends[k]`.

    The row is padded to whole blocks, with tokens that see only themselves.
    """

    def __init__(self, segments: Sequence[Segment], positions: Tensor) -> None:
        length, device = len(positions), positions.device
        padded = max(2, -(-length // BLOCK)) * BLOCK  # a single block would get a kernel of its own
        ends = [segment.end for segment in segments for _ in range(segment.start, segment.stop)]
        self.ends = torch.tensor([*ends, *range(length + 1, padded + 1)], dtype=torch.int32, device=device)
        self.positions = pad(positions.int(), (0, padded - length))
        self._masks: dict[int | None, Any] = {}

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        spare = len(self.ends) - len(query)
        output = _kernel()(
            # Other strides would be compiled for again.
            *(pad(each[None].transpose(1, 2), (0, 0, 0, spare)).contiguous() for each in (query, key, value)),
            score_mod=_capping(scoring.softcap),
            block_mask=self.mask(scoring.window),
            scale=scoring.scale,
            enable_gqa=True,
        )
        return output.squeeze(0).transpose(0, 1)[: len(query)]

    def mask(self, window: int | None) -> Any:
        """Worked out from each block's extremes, so that no T×T table is ever made."""
        if window in self._masks:
            return self._masks[window]
        from torch.nn.attention.flex_attention import BlockMask

        ends, positions = self.ends, self.positions
        reach = positions + (window or _NO_WINDOW)

        def sees(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            return (key <= query) & (query < ends[key]) & (positions[query] < reach[key])

        least, most = torch.stack([ends, positions, reach]).view(3, -1, BLOCK).aminmax(dim=-1)
        keys = torch.arange(0, len(ends), BLOCK, device=ends.device)
        queries = keys[:, None]
        some = (keys <= queries) & (queries < most[0]) & (least[1, :, None] < most[2])
        every = (keys < queries) & (queries + BLOCK <= least[0]) & (most[1, :, None] < least[2])
        tables = *_listed(some & ~every), *_listed(every)
        self._masks[window] = BlockMask.from_kv_blocks(*tables, BLOCK_SIZE=BLOCK, mask_mod=sees)
        return self._masks[window]


def _listed(chosen: Tensor) -> tuple[Tensor, Tensor]:
    """For each block of queries, how many blocks of keys are chosen, and all of them with those first."""
    chosen = chosen[None, None].int()
    return chosen.sum(-1).int(), chosen.argsort(dim=-1, descending=True, stable=True).int()


@cache
def _capping(cap: float | None) -> Callable[..., Tensor] | None:
    return None if cap is None else lambda score, batch, head, query, key: (score / cap).tanh() * cap


def _kernel() -> Callable[..., Tensor]:
    compiled = _compiled()
    # Each of gradients, inference, a second length and another model compiles again, and past its limit torch fails.
    # Newer versions keep the limit for each thread apart, so it is set by whichever calls.
    if torch._dynamo.config.recompile_limit < _COMPILATIONS:
        torch._dynamo.config.recompile_limit = _COMPILATIONS
    return compiled


@cache
def _compiled() -> Callable[..., Tensor]:
    from torch.nn.attention.flex_attention import flex_attention

    return torch.compile(flex_attention, fullgraph=True)


def serves(query: Tensor, key: Tensor, scoring: Scoring) -> bool:
    return works(query.device, query.dtype, query.shape[1], key.shape[1], key.shape[2], scoring)


@cache
def works(device: torch.device, dtype: torch.dtype, heads: int, key_heads: int, size: int, scoring: Scoring) -> bool:
    """The kernel needs a compiler and enough shared memory for the head's size, so it is tried before it is trusted."""
    shapes = [(heads, size), (key_heads, size), (key_heads, size)]
    try:
        with ThreadPoolExecutor(1) as thread:  # which is outside any inference mode or checkpoint of the caller's
            for length in (150, 250):  # the second length is compiled as a variable one
                thread.submit(_compare_with_plain, length, shapes, device, dtype, scoring).result()
    except Exception as error:  # the compiler raises many kinds
        reason = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
        warnings.warn(
            f"Attention goes block by block, which is slower, as FlexAttention failed ({reason})", stacklevel=1
        )
        return False
    return True


def _compare_with_plain(
    length: int, shapes: list[tuple[int, int]], device: torch.device, dtype: torch.dtype, scoring: Scoring
) -> None:
    segments = [Segment(start=n * length, stop=(n + 1) * length, end=end * length) for n, end in enumerate((3, 2, 3))]
    positions = torch.tensor([*range(2 * length), *range(length, 2 * length)], device=device)
    random = torch.Generator()
    inputs = [torch.randn(3 * length, heads, size, generator=random) for heads, size in shapes]
    query, key, value = (tensor.to(device, dtype).requires_grad_() for tensor in inputs)
    plain = ReferenceKernels().tree_attention(segments, positions)(query.float(), key.float(), value.float(), scoring)
    fused = FlexTree(segments, positions)(query, key, value, scoring).float()
    results = ([each, *torch.autograd.grad(each.square().sum(), (query, key, value))] for each in (fused, plain))
    for got, wanted in zip(*results, strict=True):
        if not (got - wanted).float().norm() <= 0.03 * wanted.float().norm():
            raise RuntimeError("its results differ from plain attention's")
