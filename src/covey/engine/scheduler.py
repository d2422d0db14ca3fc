"""Continuous batching: which sequences the next pass takes, and which pages they hold."""

import sys
from collections import deque
from collections.abc import Hashable
from dataclasses import dataclass, field
from itertools import islice, takewhile

from covey.engine.cache import BlockManager, PageTable
from covey.engine.sequence import SequenceState
from covey.kernels.interface import ScanRun
from covey.model.prefix_tree import TokenIds

PREFILL_TOKENS = 4096  # a pass takes no further prompt once it has this many new tokens
_PATIENCE = 16  # decoding steps that a sequence waits for others to share its prefill
_SHORTEST_BURST = 4


@dataclass(frozen=True)
class Chunk:
    """A distinct context in a prefill. Its tokens from `start` on are computed."""

    tokens: TokenIds
    start: int
    table: PageTable


@dataclass
class Prefill:
    """A pass that computes the contexts of sequences that join, and gives each its next token."""

    sequences: list[SequenceState] = field(default_factory=list)
    chunks: dict[TokenIds, Chunk] = field(default_factory=dict)
    new_tokens: int = 0
    copies: dict[int, int] = field(default_factory=dict)
    """See `BlockManager.take_copies`."""
    runs: list[ScanRun] = field(default_factory=list)
    """See `BlockManager.take_runs`."""


@dataclass(frozen=True)
class Decode:
    """A burst of passes that each give every running sequence a token."""

    sequences: list[SequenceState]
    tables: list[PageTable]
    steps: int


class Scheduler:
    """First come, first served. Nothing depends on timing, so the same requests give the same batches.

    When pages run short, it gives up the histories of episodes that are between turns, then admits no more, and then
    pre-empts the newest sequences, which are computed again later from whatever is still cached.

    A context longer than `switch` has other keys from its first token on (see `rope_switch`). So it shares no pages
    with a shorter one, and a sequence that grows past that length is computed again.
    """

    def __init__(self, blocks: BlockManager, max_rows: int, burst: int, switch: int | None = None) -> None:
        self._switch = switch or sys.maxsize
        self.blocks, self._row_limit, self._burst = blocks, max_rows, burst
        self.cache_key: Hashable = None
        """Names the weights. Sequences admitted under different keys share no pages."""
        self.reset()

    def reset(self) -> None:
        """Drop all work, and return to the state of a new scheduler."""
        self.waiting: deque[SequenceState] = deque()
        self.running: dict[SequenceState, PageTable] = {}
        self._histories: dict[int, PageTable] = {}
        self.max_rows, self._prefill_tokens, self._waited = self._row_limit, PREFILL_TOKENS, 0
        self.blocks.clear()

    @property
    def busy(self) -> bool:
        return bool(self.waiting or self.running)

    def add(self, sequence: SequenceState) -> None:
        self.waiting.append(sequence)

    def cancel(self, sequence: SequenceState) -> None:
        """Drop an unfinished sequence. What it has computed stays cached."""
        if sequence in self.running:
            self._preempt(sequence)
        self.waiting.remove(sequence)

    def release(self, episode: int | None) -> None:
        """Let an episode's history be evicted."""
        if episode in self._histories:
            self.blocks.release(self._histories.pop(episode))

    def schedule(self) -> Prefill | Decode:
        """Plan the next pass. Raises `MemoryError` if not even one sequence fits."""
        for sequence in [each for each in self.running if len(each) == self._switch + 1]:
            self._preempt(sequence)
        if self._worth_admitting() and (prefill := self._admit()).sequences:
            return prefill
        steps = self._burst_length()
        self._make_room(steps)
        if not self.running:
            raise MemoryError
        self._waited = self._waited + steps if self.waiting and len(self.running) < self.max_rows else 0
        return Decode(list(self.running), list(self.running.values()), steps)

    def retire(self) -> list[SequenceState]:
        """Remove and return the sequences that have finished."""
        finished = [sequence for sequence in self.running if sequence.finished]
        for sequence in finished:
            table = self.running.pop(sequence)
            if sequence.episode is None:
                self.blocks.release(table)
            else:
                self.blocks.publish(table, sequence.tokens[:-1])
                self.release(sequence.episode)
                self._histories[sequence.episode] = table
        return finished

    def restart(self) -> None:
        """Empty the cache. Running sequences keep their tokens, and go back to the front of the queue."""
        self.waiting.extendleft(reversed(self.running))
        self.running, self._histories, self._waited = {}, {}, 0
        self.blocks.clear()

    def shrink(self) -> bool:
        """Halve the passes until the next reset, after one ran out of memory. False if they have only one row."""
        if self.max_rows == 1:
            return False
        self.max_rows = max(1, len(self.running) // 2)
        self._prefill_tokens = max(1, self._prefill_tokens // 2)
        return True

    def _worth_admitting(self) -> bool:
        """A prefill reads every weight, so it waits until it can bring in several sequences."""
        joining = min(len(self.waiting), self.max_rows - len(self.running))
        return joining > 0 and (3 * joining >= len(self.running) or self._waited >= _PATIENCE)

    def _admit(self) -> Prefill:
        prefill = Prefill()
        while self.waiting and len(self.running) < self.max_rows:
            tokens = self.waiting[0].tokens
            if tokens not in prefill.chunks and (prefill.new_tokens >= self._prefill_tokens or self._splits_group()):
                break
            self.release(self.waiting[0].episode)  # its pages are found again by their tokens
            if (table := self._place(tokens, prefill)) is not None:
                prefill.sequences.append(sequence := self.waiting.popleft())
                self.running[sequence] = table
            elif not self._drop_a_history():
                break
        for sequence in prefill.sequences:
            self.running[sequence].count_shared()
        prefill.copies, prefill.runs, self._waited = self.blocks.take_copies(), self.blocks.take_runs(), 0
        return prefill

    def _place(self, tokens: TokenIds, prefill: Prefill) -> PageTable | None:
        """Find pages for a context, and add it to the prefill unless it is there already."""
        spare = len(self.running)  # a page for each to grow into, or the next step would pre-empt this one
        if tokens in prefill.chunks:
            return self.blocks.fork(prefill.chunks[tokens].table, len(tokens), spare)
        if (allocated := self.blocks.allocate((self.cache_key, len(tokens) > self._switch), tokens, spare)) is None:
            return None
        table, cached = allocated
        prefill.chunks[tokens] = Chunk(tokens, cached, table)
        prefill.new_tokens += len(tokens) - cached
        return table

    def _splits_group(self) -> bool:
        """Responses to one prompt wait to join together, unless they would take over half of the rows."""
        prompt, half = self.waiting[0].prompt, self.max_rows // 2
        size = sum(1 for _ in takewhile(lambda other: other.prompt == prompt, islice(self.waiting, half + 1)))
        return self.max_rows - len(self.running) < size <= half

    def _burst_length(self) -> int:
        """Start with short bursts, since many turns are only a few tokens long."""
        if self._burst == 1 or not self.running:
            return 1
        done = [len(sequence.completion.token_ids) for sequence in self.running]
        wanted = max(sequence.limit - count for sequence, count in zip(self.running, done, strict=True))
        to_switch = (self._switch + 1 - len(sequence) for sequence in self.running if len(sequence) <= self._switch)
        return min(wanted, self._burst, *to_switch, max(_SHORTEST_BURST, *done))

    def _make_room(self, steps: int) -> None:
        for sequence, table in list(self.running.items()):
            while sequence in self.running and not self.blocks.extend(table, len(sequence) - 1 + steps):
                if not self._drop_a_history():
                    self._preempt(next(reversed(self.running)))

    def _drop_a_history(self) -> bool:
        oldest = next(iter(self._histories), None)
        self.release(oldest)
        return oldest is not None

    def _preempt(self, sequence: SequenceState) -> None:
        table = self.running.pop(sequence)
        self.blocks.publish(table, sequence.tokens[:-1])
        self.blocks.release(table)
        self.waiting.appendleft(sequence)
