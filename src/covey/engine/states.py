"""The cache's part for recurrent layers: `HybridBlockManager` hands out slots for states, and `StateCache` holds them.

A state sums up a whole prefix and cannot be cut back, and one may be as large as the keys of a thousand tokens. So a
running sequence has one state, which it advances in place, and snapshots are kept only where sequences are likely to
branch: where a context leaves what is cached, at a prompt's end, and at a turn's end. A context is computed from its
last snapshot on, even if more of its keys are cached.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from covey.engine.cache import BlockManager, PageTable
from covey.kernels.interface import ScanRun
from covey.model.prefix_tree import TokenIds


@dataclass(eq=False, slots=True)
class State:
    """A slot that holds every recurrent layer's state after `length` tokens, once the scheduled pass has run."""

    slot: int
    length: int
    references: int = 0
    """How many sequences would like it kept, if it is a snapshot."""
    ends_turn: bool = False


@dataclass(eq=False, slots=True)
class _Context:
    """A context in the prefill that is being planned. It is computed from `source` on, and writes `saves`."""

    key: Hashable
    tokens: TokenIds
    source: State | None
    saves: list[State] = field(default_factory=list)

    @property
    def start(self) -> int:
        return 0 if self.source is None else self.source.length


@dataclass(eq=False, slots=True)
class _Holding:
    """A sequence's states. It advances `live` until it is published."""

    key: Hashable
    live: State | None = None
    snapshots: list[State] = field(default_factory=list)


class HybridBlockManager(BlockManager):
    """Hands out pages and state slots. Slot 0 is never handed out: it takes the writes of a batch's padding rows.

    `reserve_states(n)` makes room for n slots, and says whether there is any. A snapshot that no sequence holds is
    evicted before a new slot is made. When memory is short, a sequence takes the slot of any snapshot, oldest first.
    """

    def __init__(self, page_size: int, reserve: Callable[[int], bool], reserve_states: Callable[[int], bool]) -> None:
        self._reserve_states = reserve_states
        super().__init__(page_size, reserve)

    def clear(self) -> None:
        super().clear()
        self._slots = 0
        self._free_slots: list[int] = []
        self._snapshots: dict[tuple[Hashable, TokenIds], State] = {}  # least recently used first
        self._holdings: dict[PageTable, _Holding] = {}
        self._planned: dict[PageTable, _Context] = {}
        self._unwritten: set[State] = set()

    def allocate(self, key: Hashable, tokens: TokenIds, spare: int) -> tuple[PageTable, int] | None:
        """Return pages and a state for the tokens, and the length of the snapshot that they are computed from."""
        if not self._has_slot() or (allocated := super().allocate(key, tokens, spare)) is None:
            return None
        table, cached = allocated
        context = _Context(key, tokens, self._last_snapshot(key, tokens, cached))
        self._holdings[table], branches = _Holding(key), cached - context.start >= self.page_size
        if context.source is not None and not branches and not context.source.ends_turn:
            self._keep(table, context.source)
        self._start(table, context)
        if branches:
            # If an earlier context of this prefill computes the common part, this one starts where they diverge.
            others = (each for each in self._planned.values() if each.key == key and each.start < cached)
            if other := next((each for each in others if each.tokens[:cached] == tokens[:cached]), None):
                context.source = self._snapshot(table, other, cached) or context.source
            else:
                self._snapshot(table, context, cached)
        # A repeat of the prompt still has to compute its last token, for the logits.
        if len(tokens) - 1 - cached >= self.page_size:
            self._snapshot(table, context, len(tokens) - 1)
        self._planned[table] = context
        return table, context.start

    def fork(self, table: PageTable, length: int, spare: int) -> PageTable | None:
        """Return pages and a state for another sequence with the same context, in the same prefill."""
        if not self._has_slot() or (forked := super().fork(table, length, spare)) is None:
            return None
        self._holdings[forked] = _Holding(self._holdings[table].key)
        self._start(forked, self._planned[table])
        for snapshot in self._holdings[table].snapshots:
            self._keep(forked, snapshot)
        return forked

    def extend(self, table: PageTable, length: int) -> bool:
        if not super().extend(table, length):
            return False
        if table in self._holdings and (live := self._holdings[table].live) is not None:
            live.length = length
        return True

    def publish(self, table: PageTable, tokens: TokenIds) -> None:
        """The sequence's state becomes a snapshot, unless a burst has carried it past the sequence's end."""
        super().publish(table, tokens)
        holding = self._holdings[table]
        state, holding.live = holding.live, None
        assert state is not None
        state.ends_turn = True
        if state.length != len(tokens) or self._snapshots.setdefault((holding.key, tokens), state) is not state:
            self._free_slots.append(state.slot)
        if (snapshot := self._snapshots.get((holding.key, tokens))) is not None:
            self._keep(table, snapshot)

    def release(self, table: PageTable) -> None:
        super().release(table)
        holding = self._holdings.pop(table)
        if holding.live is not None:
            self._free_slots.append(holding.live.slot)
        for snapshot in holding.snapshots:
            snapshot.references -= 1

    def take_runs(self) -> list[ScanRun]:
        """Return the planned contexts' new tokens, in one row, cut wherever a state is saved."""
        runs: list[ScanRun] = []
        written_by: dict[State | None, int] = {}
        for context in self._planned.values():
            by_length = defaultdict(list)
            for state in context.saves:
                by_length[state.length].append(state)
            parent, start = written_by.get(context.source), runs[-1].stop if runs else 0
            source = context.source.slot if parent is None and context.source is not None else 0
            offset = start - context.start
            for length, states in sorted(by_length.items()):
                targets = tuple(state.slot for state in states)
                runs.append(ScanRun(start=start, stop=offset + length, parent=parent, source=source, targets=targets))
                start, parent, source = offset + length, len(runs) - 1, 0
                written_by |= dict.fromkeys(states, parent)
        self._planned, self._unwritten = {}, set()
        return runs

    def _start(self, table: PageTable, context: _Context) -> None:
        """Give a sequence its own state. It may take a source's slot, since a pass reads those before it writes."""
        context.saves.append(live := State(self._take_slot(), len(context.tokens)))
        self._holdings[table].live, table.state = live, live.slot

    def _last_snapshot(self, key: Hashable, tokens: TokenIds, most: int) -> State | None:
        for length in sorted({each.length for each in self._snapshots.values() if each.length <= most}, reverse=True):
            if (snapshot := self._snapshots.pop(name := (key, tokens[:length]), None)) is not None:
                self._snapshots[name] = snapshot
                return snapshot
        return None

    def _snapshot(self, table: PageTable, context: _Context, length: int) -> State | None:
        """Have a context save its state after `length` tokens for this sequence, if there is a slot to spare."""
        if (name := (context.key, context.tokens[:length])) in self._snapshots or not self._has_spare_slot():
            return None
        snapshot = State(self._take_slot(), length)
        self._snapshots[name] = snapshot
        self._unwritten.add(snapshot)
        context.saves.append(snapshot)
        self._keep(table, snapshot)
        return snapshot

    def _keep(self, table: PageTable, snapshot: State) -> None:
        snapshot.references += 1
        self._holdings[table].snapshots.append(snapshot)

    def _has_spare_slot(self) -> bool:
        unheld = (not snapshot.references for snapshot in self._snapshots.values())
        return bool(self._free_slots) or any(unheld) or self._reserve_states(2 + self._slots)

    def _has_slot(self) -> bool:
        return self._has_spare_slot() or len(self._snapshots) > len(self._unwritten)

    def _take_slot(self) -> int:
        if self._free_slots:
            return self._free_slots.pop()
        name = next((name for name, snapshot in self._snapshots.items() if not snapshot.references), None)
        if name is None and self._reserve_states(2 + self._slots):
            self._slots += 1
            return self._slots
        name = name or next(name for name, snapshot in self._snapshots.items() if snapshot not in self._unwritten)
        return self._snapshots.pop(name).slot


class StateCache:
    """One model's recurrent states. Each tensor, [slots, ...], is shaped by its first use."""

    def __init__(self) -> None:
        self._capacity = 0
        self._tensors: dict[Hashable, Tensor] = {}

    def grow(self, slots: int) -> None:
        """Move to larger tensors, one at a time, so that little is held twice."""
        for name, old in self._tensors.items():
            self._tensors[name] = old.new_empty(slots, *old.shape[1:])
            self._tensors[name][: len(old)] = old
        self._capacity = slots

    def free(self) -> None:
        self._tensors, self._capacity = {}, 0

    def get(self, name: Hashable, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
        if name not in self._tensors:
            self._tensors[name] = torch.empty(self._capacity, *shape, dtype=dtype, device=device)
            self._tensors[name][0] = 0
        return self._tensors[name]
