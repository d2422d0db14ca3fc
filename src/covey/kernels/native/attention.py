"""Paged attention on the native kernel, which has its own order within a page: see `pages.h`."""

from functools import cached_property

import torch
from torch import Tensor

from covey.kernels.cpu.paged import BlockedPages
from covey.kernels.interface import AttentionMetadata, Scoring
from covey.kernels.native.library import TYPES, Library, address
from covey.kernels.native.structures import Attention, Batch

_LARGEST_HEAD = 512  # as in pages.h


def serves(dtype: torch.dtype, head_size: int) -> bool:
    """Return whether the native kernels write and read such a layer's pages. Otherwise torch's do both."""
    return dtype in TYPES and head_size <= _LARGEST_HEAD and head_size % 2 == 0


def write_pages(
    library: Library, pages: Tensor, key: Tensor, value: Tensor, slots: Tensor, copies: Tensor | None
) -> None:
    _, page_size, _, key_heads, size = pages.shape
    key, value = (each.to(pages.dtype).expand(len(slots), key_heads, size).contiguous() for each in (key, value))
    layer, count = (pages, pages.dtype, page_size, key_heads, size), 0 if copies is None else copies.shape[1]
    library.call("write_pages", *layer, key, value, slots.long().contiguous(), len(slots), copies, count)


class NativePages:
    """A `PagedAttention`. The kernel finds out by itself which neighbouring tokens read the same pages."""

    def __init__(self, library: Library, metadata: AttentionMetadata) -> None:
        self._library, self._metadata = library, metadata
        table, lengths = metadata.page_table.long().contiguous(), metadata.lengths.long()
        if metadata.new_tokens is None:
            sequences, positions = torch.arange(len(table), device="cpu"), lengths - 1
            last_shared = table.gather(1, (metadata.shared_pages - 1).clamp_(min=0)[:, None])[:, 0]
            order = last_shared.argsort(stable=True)
        else:
            counts = lengths.new_tensor(metadata.new_tokens)
            sequences = torch.repeat_interleave(counts)
            order = torch.arange(len(sequences), device="cpu")
            positions = order + (lengths - counts.cumsum(0))[sequences]
        self._held = order, sequences, positions, table
        self.batch = Batch(len(order), *map(address, self._held), table.shape[1], metadata.page_size)

    def __call__(self, query: Tensor, pages: Tensor, scoring: Scoring) -> Tensor:
        (tokens, heads, size), key_heads = query.shape, pages.shape[3]
        if not serves(pages.dtype, pages.shape[4]):
            return self._on_torch(query, pages, scoring)
        if tokens != self.batch.tokens or heads % key_heads or pages.shape[1::3] != (self.batch.page_size, size):
            raise ValueError(f"queries {list(query.shape)} and pages {list(pages.shape)} do not fit this pass")
        sinks = None if scoring.sinks is None else scoring.sinks.float().expand(heads).contiguous()
        layer = describe(heads, key_heads, size, pages.dtype, scoring)
        layer.sinks = address(sinks)
        output = query.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
        self._library.call("attend", layer, self.batch, pages, output)
        return output.to(query.dtype)

    @cached_property
    def _on_torch(self) -> BlockedPages:
        return BlockedPages(self._metadata)


def describe(heads: int, key_heads: int, size: int, dtype: torch.dtype, scoring: Scoring) -> Attention:
    """Return a layer as the kernel takes it, without its sinks."""
    return Attention(heads, key_heads, size, TYPES[dtype], scoring.scale, scoring.softcap or 0, scoring.window or 0)
