"""A prefix tree's attention as one FlexAttention kernel, for what flash cannot do: caps, windows and float32."""

import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from covey.kernels.interface import Scoring, Segment
from covey.kernels.reference import ReferenceKernels

BLOCK = 128
_SMALLEST_HEAD = 16
_NO_WINDOW = 2**30
_COMPILATIONS = 64
# The shared memory that Inductor's own tiles need in 16 bits, by the largest head that they serve.
_DEFAULT_TILES_NEED = {128: 99 * 2**10, 256: 163 * 2**10}
_SMALL_TILES = {
    **dict.fromkeys(("fwd_BLOCK_M", "fwd_BLOCK_N", "bwd_BLOCK_M1", "bwd_BLOCK_N1", "bwd_BLOCK_M2", "bwd_BLOCK_N2"), 32),
    "num_stages": 1,
}


class FlexTree:
    """A `TreeAttention`. A token's descendants follow it, so key k is seen by the queries from k up to `ends[k]`.

    The row is padded to whole blocks, with tokens that see only themselves.
    """

    def __init__(self, segments: Sequence[Segment], positions: Tensor, shared_memory: int) -> None:
        self._shared_memory = shared_memory
        length, device = len(positions), positions.device
        padded = max(2, -(-length // BLOCK)) * BLOCK  # a single block would get a kernel of its own
        ends = [segment.end for segment in segments for _ in range(segment.start, segment.stop)]
        self.ends = torch.tensor([*ends, *range(length + 1, padded + 1)], dtype=torch.int32, device=device)
        self.positions = pad(positions.int(), (0, padded - length))
        self._masks: dict[int | None, Any] = {}

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        from torch.nn.attention.flex_attention import AuxRequest

        spare = len(self.ends) - len(query)
        result: Any = _kernel()(
            # Other strides would be compiled for again.
            *(pad(each[None].transpose(1, 2), (0, 0, 0, spare)).contiguous() for each in (query, key, value)),
            score_mod=_capping(scoring.softcap),
            block_mask=self.mask(scoring.window),
            scale=scoring.scale,
            enable_gqa=True,
            kernel_options=tiles(query.dtype, query.shape[2], self._shared_memory),
            return_aux=None if scoring.sinks is None else AuxRequest(lse=True),
        )
        if scoring.sinks is None:
            output = result
        else:
            output = (result[0] * (result[1].lse - scoring.sinks[:, None]).sigmoid()[..., None]).to(query.dtype)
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


def tiles(dtype: torch.dtype, head_size: int, shared_memory: int) -> dict[str, int] | None:
    """Return the options for smaller tiles, or None if Inductor's own fit in this many bytes of shared memory."""
    fit = any(head_size <= size and needed <= shared_memory for size, needed in _DEFAULT_TILES_NEED.items())
    return None if fit and dtype.itemsize == 2 else dict(_SMALL_TILES)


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


def serves(query: Tensor, key: Tensor, scoring: Scoring, shared_memory: int) -> bool:
    if query.shape[2] < _SMALLEST_HEAD:
        return False
    shape, has_sinks = (query.shape[1], *key.shape[1:]), scoring.sinks is not None
    return works(query.device, query.dtype, shape, replace(scoring, sinks=None), has_sinks, shared_memory)


@cache
def works(
    device: torch.device,
    dtype: torch.dtype,
    shape: tuple[int, ...],
    scoring: Scoring,
    has_sinks: bool,
    shared_memory: int,
) -> bool:
    """Compile the kernel for a shape, (H, K, D), and compare it with the reference. Compilers fail in many ways."""
    heads, key_heads, size = shape
    if has_sinks:
        scoring = replace(scoring, sinks=torch.linspace(0, 5, heads, device=device))
    shapes = [(heads, size), (key_heads, size), (key_heads, size)]
    try:
        with ThreadPoolExecutor(1) as thread:  # which is outside any inference mode or checkpoint of the caller's
            for length in (150, 250):  # the second length is compiled as a variable one
                thread.submit(_compare_with_plain, length, shapes, device, dtype, scoring, shared_memory).result()
    except Exception as error:  # the compiler raises many kinds
        reason = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
        warnings.warn(
            f"Attention goes block by block, which is slower, as FlexAttention failed ({reason})", stacklevel=1
        )
        return False
    return True


def _compare_with_plain(
    length: int,
    shapes: list[tuple[int, int]],
    device: torch.device,
    dtype: torch.dtype,
    scoring: Scoring,
    shared_memory: int,
) -> None:
    segments = [Segment(start=n * length, stop=(n + 1) * length, end=end * length) for n, end in enumerate((3, 2, 3))]
    positions = torch.tensor([*range(2 * length), *range(length, 2 * length)], device=device)
    random = torch.Generator()
    inputs = [torch.randn(3 * length, heads, size, generator=random) for heads, size in shapes]
    query, key, value = (tensor.to(device, dtype).requires_grad_() for tensor in inputs)
    plain = ReferenceKernels().tree_attention(segments, positions)(query.float(), key.float(), value.float(), scoring)
    fused = FlexTree(segments, positions, shared_memory)(query, key, value, scoring).float()
    results = ([each, *torch.autograd.grad(each.square().sum(), (query, key, value))] for each in (fused, plain))
    for got, wanted in zip(*results, strict=True):
        if not (got - wanted).float().norm() <= 0.03 * wanted.float().norm():
            raise RuntimeError("its results differ from plain attention's")
