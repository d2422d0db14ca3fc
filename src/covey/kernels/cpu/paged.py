"""Attention over the paged cache, as a few padded blocks.

Where many queries read the same keys, those are gathered into a buffer that stays in the processor's cache, for the
flash kernel. Where few do, a copy would cost as much as the attention, so sparse products read them in place.

In decoding, sequences with the same first pages read those together, and the two softmaxes merge by log-sum-exp.
"""

import warnings
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor

from covey.kernels.cpu import blocks
from covey.kernels.interface import AttentionMetadata, Scoring, widened

_BLOCK_BYTES = 2**21  # of keys and values gathered at a time
_FEW_QUERIES = 4  # per key head, up to which keys are read in place
_IN_PLACE_SLOTS = 2**14  # per block, which bounds its padding and its indices
_TILE = 128  # a long run of new tokens is cut into tiles of this many, each of which skips the keys after it
_KEPT_BIAS = 2**18  # elements; a larger mask is made again for each layer
_WORTH_SHARING = 32  # keys per sequence, below which a second call costs more than reading them again


@dataclass(frozen=True)
class _Work:
    """Items that each attend from some of the pass's tokens to a range of one sequence's keys."""

    sequences: Tensor
    """[items]"""
    tokens: Tensor
    """[items, Q]: indices in the pass's row. Spare cells repeat one."""
    start: Tensor
    stop: Tensor


class _Mask:
    """Hides the keys, [items, S], that lie outside each query's `first` to `last`, [items, Q or 1]."""

    def __init__(self, keys: Tensor, last: Tensor, first: Tensor | None, fold: int) -> None:
        self._keys, self._first, self._last, self._fold = keys[:, None], first, last, fold
        self._bias: Tensor | None = None

    def bias(self, dtype: torch.dtype) -> Tensor:
        """Return [items, 1, Q·fold or 1, S]."""
        if self._bias is not None:
            return self._bias
        hidden = self._keys > self._last[..., None]
        if self._first is not None:
            hidden = hidden | (self._keys < self._first[..., None])
        if hidden.shape[1] > 1 and self._fold > 1:
            hidden = hidden.repeat_interleave(self._fold, 1)
        bias = blocks.hide(hidden, dtype)[:, None]
        self._bias = bias if bias.numel() <= _KEPT_BIAS else None
        return bias


class _Gathered:
    """A block whose keys are copied out of their slots, [items, S]. Its queries have so many heads, after folding."""

    def __init__(self, slots: Tensor, mask: _Mask, heads: int) -> None:
        self._slots, self._shape, self._mask, self._heads = slots.flatten(), slots.shape, mask, heads

    def __call__(self, cells: Tensor, pages: Tensor, scoring: Scoring) -> tuple[Tensor, Tensor]:
        """Map queries, [cells, D], to their outputs and log-sum-exps."""
        size = cells.shape[1]
        gathered = widened(pages.flatten(0, 1).index_select(0, self._slots)).view(*self._shape, 2, -1, size)
        key, value = gathered.permute(2, 0, 3, 1, 4).unbind()
        query = cells.view(len(key), -1, self._heads, size).transpose(1, 2)
        output, lse = blocks.attend(query, key, value, scoring, self._mask.bias(cells.dtype))
        return output.transpose(1, 2).reshape(-1, size), lse.transpose(1, 2).flatten()


class _InPlace:
    """A block with one token per item. Its scores are a sampled product with the pages, seen as rows of size D."""

    def __init__(self, slots: Tensor, mask: _Mask, pages: Tensor, fold: int) -> None:
        key_heads, self._length = pages.shape[3], slots.shape[1]
        keys = (slots[:, None] * (2 * key_heads) + torch.arange(key_heads).repeat(fold)[:, None]).flatten()
        bias = mask.bias(pages.dtype).expand(-1, key_heads * fold, -1, -1).flatten()
        self._values, self._starts = keys + key_heads, torch.arange(0, len(keys) + 1, self._length)
        shape = len(self._starts) - 1, pages.shape[:-1].numel()
        self._bias = torch.sparse_csr_tensor(self._starts, keys, bias, shape, check_invariants=False)

    def __call__(self, cells: Tensor, pages: Tensor, scoring: Scoring) -> tuple[Tensor, Tensor]:
        rows = pages.view(-1, cells.shape[1])
        scores = torch.sparse.sampled_addmm(self._bias, cells, rows.T, alpha=scoring.scale).values()
        scores = scores.view(-1, self._length)
        weights = scores.softmax(-1)
        output, *_ = torch.embedding_bag(rows, self._values, self._starts, False, 0, False, weights.view(-1), True)
        return output, scores.amax(-1).sub_(weights.amax(-1).log_())


def silence_sparse_warning() -> None:
    """Use up torch's one-time warnings that sparse tensors are in beta and, in torch 2.11, that they are unchecked."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.sparse_csr_tensor([0, 1], [0], [0.0], (1, 1), device="cpu", check_invariants=False)


@dataclass(frozen=True)
class _Plan:
    blocks: list[_Gathered | _InPlace]
    gather: Tensor
    """From the pass's [T·H] queries to the cells of all the blocks."""
    sizes: list[int]
    """Cells per block."""
    scatter: Tensor
    """[parts, T·H]: each query's cell among its own keys, and then among shared ones if there are any."""


class BlockedPages:
    """A `PagedAttention`. Layers with the same shapes and window share a plan."""

    def __init__(self, metadata: AttentionMetadata) -> None:
        self._metadata = metadata
        self._plans: dict[tuple[object, ...], _Plan] = {}
        if metadata.new_tokens is None:
            self._positions, self._parts = metadata.lengths - 1, _decoding_work(metadata)
        else:
            self._positions, self._parts = _prefill_work(metadata.new_tokens, metadata.lengths.tolist())

    def __call__(self, query: Tensor, pages: Tensor, scoring: Scoring) -> Tensor:
        if (plan := self._plans.get(kind := (query.shape, pages.shape, scoring.window, scoring.softcap))) is None:
            plan = self._plans[kind] = self._plan(query.shape[1], pages, scoring)
        cells = widened(query).reshape(-1, query.shape[2]).index_select(0, plan.gather).split_with_sizes(plan.sizes)
        outputs, lses = zip(
            *[block(own, pages, scoring) for block, own in zip(plan.blocks, cells, strict=True)], strict=True
        )
        every = torch.cat(outputs) if len(outputs) > 1 else outputs[0]
        output = every.index_select(0, plan.scatter[0])
        if len(plan.scatter) > 1:
            own, shared = torch.cat(lses).take(plan.scatter).unbind()
            blocks.merge_into(output, own, every.index_select(0, plan.scatter[1]), shared)
        if scoring.sinks is not None:
            lse = torch.cat(lses).take(plan.scatter).logsumexp(0).view(query.shape[:2])
            output.mul_(lse.sub_(scoring.sinks).sigmoid_().view(-1, 1))
        return output.view(query.shape).to(query.dtype)

    def _plan(self, heads: int, pages: Tensor, scoring: Scoring) -> _Plan:
        # In decoding, heads that share a key head go in as so many queries of it, so its keys are read once.
        decoding = self._metadata.new_tokens is None
        fold = heads // pages.shape[3] if decoding else 1
        sparse = decoding and fold <= _FEW_QUERIES and scoring.softcap is None and pages.dtype == torch.float32
        queries = torch.arange(len(self._positions) * heads).view(-1, heads // fold, fold).transpose(1, 2)
        scatter = torch.empty(len(self._parts), queries.numel(), dtype=torch.long)
        found: list[_Gathered | _InPlace] = []
        gathers, done = [], 0
        for part, cell_of in zip(self._parts, scatter, strict=True):
            for work in part:
                in_place = sparse and work.tokens.shape[1] == 1
                most = _IN_PLACE_SLOTS if in_place else _BLOCK_BYTES // pages[0, 0].nbytes
                for tokens, slots, mask in self._cut(work, scoring.window, most, fold):
                    found.append(
                        _InPlace(slots, mask, pages, fold) if in_place else _Gathered(slots, mask, heads // fold)
                    )
                    gathers.append(gather := queries[tokens].flatten())
                    cell_of.scatter_(0, gather, torch.arange(done, done + len(gather)))
                    done += len(gather)
        return _Plan(found, torch.cat(gathers), [len(gather) for gather in gathers], scatter)

    def _cut(self, work: _Work, window: int | None, most: int, fold: int) -> Iterator[tuple[Tensor, Tensor, _Mask]]:
        """Yield the tokens, slots and mask of blocks of items of similar length, with about `most` slots each."""
        positions, start, newest = self._positions[work.tokens], work.start[:, None], work.stop[:, None] - 1
        last = newest if self._metadata.new_tokens is None else positions
        newest = newest.clamp(min=0)  # an item with no keys reads one, and hides it
        first = None if window is None else positions - window + 1
        if first is not None:
            start = first.amin(1, keepdim=True).clamp_(start, newest)
        lengths, order = (newest - start + 1)[:, 0].sort(descending=True, stable=True)
        longest, done = lengths.tolist(), 0
        while done < len(longest):
            items = order[done : done + max(1, most // longest[done])]
            keys = start[items] + torch.arange(longest[done])
            slots = self._metadata.slots(keys.minimum(newest[items]), work.sequences[items])
            yield work.tokens[items], slots, _Mask(keys, last[items], None if first is None else first[items], fold)
            done += len(items)


def _decoding_work(metadata: AttentionMetadata) -> list[list[_Work]]:
    """Split each sequence's keys into its own and those that it reads with its group."""
    rows, shared = torch.arange(len(metadata.lengths)), metadata.shared_pages * metadata.page_size
    if shared.sum() < _WORTH_SHARING * len(rows):
        return [[_Work(rows, rows[:, None], torch.zeros_like(rows), metadata.lengths)]]
    groups = defaultdict(list)
    last_shared = metadata.page_table.gather(1, (metadata.shared_pages - 1).clamp_(min=0)[:, None])[:, 0]
    for row, page in enumerate(last_shared.where(shared > 0, 0).tolist()):
        groups[page].append(row)
    # A group far larger than the others is cut up, or all would be padded to its size.
    width = min(max(map(len, groups.values())), 2 * -(-len(rows) // len(groups)))
    cut = (group[first : first + width] for group in groups.values() for first in range(0, len(group), width))
    grid = torch.tensor([members + members[:1] * (width - len(members)) for members in cut])
    leaders = grid[:, 0]
    return [
        [_Work(rows, rows[:, None], shared, metadata.lengths)],
        [_Work(leaders, grid, torch.zeros_like(leaders), shared[leaders])],
    ]


def _prefill_work(counts: list[int], lengths: list[int]) -> tuple[Tensor, list[list[_Work]]]:
    """Return each new token's index in its sequence, and tiles of tokens gathered by their size."""
    by_size = defaultdict(list)
    for sequence, (count, end, length) in enumerate(zip(counts, accumulate(counts), lengths, strict=True)):
        for first in range(end - count, end, _TILE):
            size = min(_TILE, end - first)
            by_size[(size - 1).bit_length()].append((sequence, first, size, length - end + first + size))
    work = []
    for tiles in by_size.values():
        sequences, firsts, sizes, stops = torch.tensor(tiles).unbind(1)
        tokens = firsts[:, None] + torch.arange(int(sizes.max())).minimum(sizes[:, None] - 1)
        work.append(_Work(sequences, tokens, torch.zeros_like(stops), stops))
    sizes = torch.tensor(counts)
    offsets = (torch.tensor(lengths) - sizes.cumsum(0)).repeat_interleave(sizes)
    return offsets + torch.arange(len(offsets)), [work]
