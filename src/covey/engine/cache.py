"""The paged KV cache: `BlockManager` decides which pages hold which tokens, and `KVCache` holds a model's tensors.

Pages form a prefix tree. Sequences share full pages, by reference count. A page that is only partly right for a
sequence is copied as far as it matches, so a prefix is computed once to the token, whatever the page size.
"""

from array import array
from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from operator import attrgetter

from torch import Tensor

from covey.kernels.interface import Kernels, ScanRun
from covey.model.prefix_tree import TokenIds
from covey.utils.text import common_prefix

_by_tokens = attrgetter("tokens")


@dataclass(eq=False, slots=True)
class Page:
    id: int
    references: int = 0
    shared: bool = False
    """Whether several sequences have held it at once."""
    tokens: TokenIds = ()
    """Those that others may reuse. Its sequence may be writing more after them."""
    siblings: "list[Page] | None" = None
    """The list that it is in, if it is in the tree."""
    children: "list[Page]" = field(default_factory=list)
    """The pages that continue it, sorted by their tokens."""


class PageTable:
    """A sequence's pages, in order."""

    def __init__(self, root: list[Page], pages: list[Page]) -> None:
        self.root, self.pages = root, pages
        self.ids = array("q", [page.id for page in pages])
        self.shared = 0
        """How many of the first pages other sequences are likely to read too."""
        self.cached = 0
        """How many tokens had their keys in the cache when the pages were allocated."""
        self.state = 0
        """The slot of its recurrent state, if the model has one."""

    def count_shared(self) -> None:
        self.shared = next((index for index, page in enumerate(self.pages) if not page.shared), len(self.pages))


class BlockManager:
    """Hands out pages. Page 0 is never handed out: it takes the writes of a batch's padding rows.

    `reserve(n)` makes room for n pages, and says whether there is any. Unused pages are evicted before a new one is
    made, so what is found in the cache does not depend on how much memory was reserved earlier.
    """

    def __init__(self, page_size: int, reserve: Callable[[int], bool]) -> None:
        self.page_size, self._reserve = page_size, reserve
        self._pages: list[Page] = []
        self.clear()

    def clear(self) -> None:
        """Forget every page, held or not."""
        for page in self._pages:
            page.siblings = None  # or the tree would be a cycle, which only the garbage collector frees
        self._pages = []
        self._roots: dict[Hashable, list[Page]] = defaultdict(list)
        self._free: list[Page] = []
        self._evictable: dict[Page, None] = {}  # oldest first, and so children before their parents
        self._copies: dict[int, int] = {}
        self._copied_from: list[Page] = []

    @property
    def pages_held(self) -> int:
        return len(self._pages) - len(self._free) - len(self._evictable)

    def allocate(self, key: Hashable, tokens: TokenIds, spare: int) -> tuple[PageTable, int] | None:
        """Return pages for the tokens, and how many of the tokens are cached; or None unless `spare` more are left.

        Only sequences with equal keys share pages. The last token never counts as cached, as it gives the logits. The
        rest can be found at once, since a pass writes a layer's keys before it reads any.
        """
        size, root, siblings = self.page_size, self._roots[key], self._roots[key]
        found: list[Page] = []
        while True:
            start = len(found) * size
            page, length = _closest(siblings, tokens[start : min(start + size, len(tokens) - 1)])
            if page is None or length < size:
                break
            found.append(page)
            siblings = page.children
        if (table := self._branch(root, found, page, length, len(tokens), spare)) is None:
            return None
        self._insert(table, tokens, start // size, replacing=False)
        table.cached = start + length
        return table, table.cached

    def fork(self, table: PageTable, length: int, spare: int) -> PageTable | None:
        """Return pages for another sequence with the same first `length` tokens."""
        full, rest = divmod(length, self.page_size)
        return self._branch(table.root, table.pages[:full], table.pages[full] if rest else None, rest, length, spare)

    def extend(self, table: PageTable, length: int) -> bool:
        """Give a sequence room for this many tokens, if there is any."""
        if length <= len(table.ids) * self.page_size:
            return True
        if not self._has_room(missing := -(-length // self.page_size) - len(table.ids)):
            return False
        for _ in range(missing):
            table.pages.append(page := self._take())
            table.ids.append(page.id)
        return True

    def publish(self, table: PageTable, tokens: TokenIds) -> None:
        """Let others find the tokens that a sequence has computed. It writes no more after this."""
        self._insert(table, tokens, 0, replacing=True)

    def release(self, table: PageTable) -> None:
        self._drop(reversed(table.pages))

    def take_copies(self) -> dict[int, int]:
        """Return the slots that the next pass has to fill in each layer, after its own writes, and their sources."""
        copies, self._copies = self._copies, {}
        self._drop(self._copied_from)
        self._copied_from = []
        return copies

    def take_runs(self) -> list[ScanRun]:
        """Return what the next pass's recurrent layers have to compute. See `HybridBlockManager`."""
        return []

    def _branch(
        self, root: list[Page], shared: list[Page], source: Page | None, copied: int, length: int, spare: int
    ) -> PageTable | None:
        """Make a table for `length` tokens that starts with these pages, and then a copy of the source's start."""
        held = shared if source is None else [*shared, source]
        self._hold(held)
        if not self._has_room(-(-length // self.page_size) - len(shared) + spare):
            self._drop(reversed(held))
            return None
        for page in shared:
            page.shared |= page.references > 1
        self.extend(table := PageTable(root, shared), length)
        if source is not None:
            self._copied_from.append(source)
            old, new, copies = source.id * self.page_size, table.ids[len(held) - 1] * self.page_size, self._copies
            for offset in range(copied):
                copies[new + offset] = copies.get(old + offset, old + offset)  # the source may itself be a copy
        return table

    def _insert(self, table: PageTable, tokens: TokenIds, first: int, replacing: bool) -> None:
        """Put a table's pages in the tree. One that is there already may replace the table's own."""
        size = self.page_size
        for index in range(first, -(-len(tokens) // size)):
            page, own = table.pages[index], tokens[index * size : (index + 1) * size]
            if page.siblings is not None and len(page.tokens) == len(own):
                continue
            _unlink(page)
            siblings = table.pages[index - 1].children if index else table.root
            twin, length = _closest(siblings, own)
            if twin is None or length < len(own):
                page.tokens, page.siblings = own, siblings
                insort(siblings, page, key=_by_tokens)
            elif replacing:
                self._hold([twin])
                self._drop([page])
                table.pages[index], table.ids[index] = twin, twin.id

    def _has_room(self, count: int) -> bool:
        missing = count - len(self._free) - len(self._evictable)
        return missing <= 0 or self._reserve(1 + len(self._pages) + missing)

    def _take(self) -> Page:
        if self._free:
            page = self._free.pop()
        elif self._evictable:
            del self._evictable[page := next(iter(self._evictable))]
            _unlink(page)
        else:
            self._pages.append(page := Page(1 + len(self._pages)))
        page.references, page.shared = 1, False
        return page

    def _hold(self, pages: Iterable[Page]) -> None:
        for page in pages:
            if not page.references:
                del self._evictable[page]
            page.references += 1

    def _drop(self, pages: Iterable[Page]) -> None:
        for page in pages:
            page.references -= 1
            if page.references:
                continue
            if page.siblings is None:
                self._free.append(page)
            else:
                self._evictable[page] = None


def _closest(siblings: list[Page], tokens: TokenIds) -> tuple[Page | None, int]:
    """Find the page that starts with the most of these tokens, and how many. In sorted order it is a neighbour."""
    index, best, most = bisect_left(siblings, tokens, key=_by_tokens), None, 0
    for page in siblings[max(0, index - 1) : index + 1]:
        if page.tokens == tokens:
            return page, len(tokens)
        if (length := common_prefix(page.tokens, tokens)) > most:
            best, most = page, length
    return best, most


def _unlink(page: Page) -> None:
    if page.siblings is not None:
        del page.siblings[bisect_left(page.siblings, page.tokens, key=_by_tokens)]
        page.siblings = None


class KVCache:
    """One model's keys and values. A layer's pages, [pages, page size, 2, heads, D], are shaped by its first write."""

    def __init__(self, kernels: Kernels) -> None:
        self._kernels, self._page_size, self._capacity = kernels, kernels.page_size, 0
        self._layers: dict[int, Tensor] = {}

    def grow(self, pages: int) -> None:
        """Move to larger tensors, a layer at a time, so that little is held twice."""
        for layer, old in self._layers.items():
            self._layers[layer] = old.new_empty(pages, *old.shape[1:])
            self._layers[layer][: len(old)] = old
        self._capacity = pages

    def free(self) -> None:
        self._layers, self._capacity = {}, 0

    def read(self, layer: int, table: PageTable, length: int) -> Tensor:
        """Return the keys of a sequence's first tokens, [length, heads, D], from a layer that holds integers."""
        return self._layers[layer][table.ids.tolist(), :, 0].flatten(0, 1)[:length]

    def pages(self, layer: int, key: Tensor) -> Tensor:
        """Return a layer's pages, which hold keys of the type and shape of these, [any, heads, D]."""
        if (pages := self._layers.get(layer)) is None:
            pages = self._layers[layer] = key.new_empty(self._capacity, self._page_size, 2, *key.shape[1:])
        return pages

    def write(self, layer: int, key: Tensor, value: Tensor, slots: Tensor, copies: Tensor | None) -> Tensor:
        """Store new tokens, [T, heads, D], fill slots `copies[0]` from `copies[1]`, and return the layer's pages."""
        pages = self.pages(layer, key)
        self._kernels.write_pages(pages, key, value, slots, copies)
        return pages
