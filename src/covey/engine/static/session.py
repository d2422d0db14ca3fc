"""Continuous batching over fixed shapes. Turns join and leave between bursts."""

from collections import deque
from dataclasses import dataclass

import torch
from torch import Tensor

from covey.engine.cache import Store
from covey.engine.prefill import PREFILL_TOKENS, Prefiller
from covey.engine.protocol import Completion, Sampling
from covey.engine.sampling import NO_ROOM_TO_SAMPLE, Alone, Draft
from covey.engine.static.bursts import SHORTEST_SPAN, Bursts
from covey.engine.static.layout import RowLayout
from covey.model.copies import sampling_copy
from covey.model.memory import explaining_out_of_memory
from covey.model.policy import FastPolicy
from covey.model.prefix_tree import TokenIds, common_prefix

_PATIENCE = 4  # bursts that a turn waits for others to share its pass
_EXTENSION_TOKENS = 1024  # in one pass over later turns, padding included, which bounds its masks


@dataclass(kw_only=True)
class _Turn:
    episode: int
    context: TokenIds
    draft: Draft
    lag: int
    known: Tensor | None
    """The keys and values of the context's start, from the episode's last turn."""


def capacity_for(tokens: int) -> int:
    """With one place to spare."""
    return (tokens // SHORTEST_SPAN + 1) * SHORTEST_SPAN


class StaticSession:
    """`_turns[i]` is row i of the store. Unless it is `resuming`, no episode has a second turn."""

    def __init__(
        self, policy: FastPolicy, choose: Alone, rows: int, sampling: Sampling, context: int | None, resuming: bool
    ) -> None:
        self._policy, self._choose, self._rows, self._sampling = policy, choose, rows, sampling
        self._context, self._resuming = context, resuming
        # Otherwise every step would round the master weights again.
        self._decoder = sampling_copy(policy) if policy.placement.rounds and policy.trained() else policy
        self._waiting: deque[_Turn] = deque()
        self._turns: list[_Turn] = []
        self._histories: dict[int, tuple[TokenIds, Tensor]] = {}
        self._store: Store | None = None
        self._waited = 0

    @property
    def busy(self) -> bool:
        return bool(self._waiting or self._turns)

    def submit(self, episode: int, context: TokenIds, seed: int, limit: int) -> None:
        known = None
        if episode in self._histories:  # a chat template may have rewritten some of it
            tokens, states = self._histories.pop(episode)
            length = common_prefix(tokens, context[:-1])
            known = states[:, :, :, :length] if length and self._policy.is_text(context[length:]) else None
        lag = self._policy.lag(context)
        self._waiting.append(_Turn(episode=episode, context=context, draft=Draft(seed, limit), lag=lag, known=known))

    def release(self, episode: int) -> None:
        self._histories.pop(episode, None)

    @torch.inference_mode()
    @explaining_out_of_memory(NO_ROOM_TO_SAMPLE)
    def advance(self) -> list[tuple[int, Completion]]:
        joining = min(len(self._waiting), self._rows - len(self._turns))
        if joining and (8 * joining >= len(self._turns) or self._waited >= _PATIENCE):
            self._waited = 0
            self._admit([self._waiting.popleft() for _ in range(joining)])
        elif self._turns:
            self._waited += bool(joining)
            self._bursts([turn.draft for turn in self._turns], [turn.lag for turn in self._turns])
        return [self._retire(row) for row in reversed(range(len(self._turns))) if self._turns[row].draft.finished]

    def _admit(self, joining: list[_Turn]) -> None:
        by_prompt: dict[TokenIds, list[_Turn]] = {}
        later = [turn for turn in joining if turn.known is not None]
        for turn in joining:
            if turn.known is None:
                by_prompt.setdefault(turn.context, []).append(turn)
        longest = max(len(turn.context) + turn.draft.limit for turn in (*joining, *self._waiting))
        self._reserve(capacity_for(longest))
        if by_prompt:
            self._begin(by_prompt, len(joining), capacity_for(longest))
        if later:
            self._extend(later)

    def _reserve(self, capacity: int) -> None:
        if self._store is not None and capacity > (held := self._store.data.shape[4]):
            self._store.reserve(max(capacity, capacity_for(held + held // 4)))

    def _begin(self, by_prompt: dict[TokenIds, list[_Turn]], joining: int, capacity: int) -> None:
        """Each prompt is computed once, and copied to its responses' rows."""
        prefill, left = Prefiller(self._policy, list(by_prompt)), deque(by_prompt)
        while left:
            prompts = [left.popleft()]
            while left and sum(map(len, prompts)) < PREFILL_TOKENS:
                prompts.append(left.popleft())
            hidden, states, paths = prefill(prompts)
            if self._store is None:
                self._store = Store(states, min(self._rows, joining + len(self._waiting)), capacity)
                settings = self._rows, self._sampling, self._choose.vocabulary, self._context
                self._bursts = Bursts(self._decoder, self._store, *settings)
            for prompt, path in zip(prompts, paths, strict=True):
                own = states.index_select(3, path)
                for _ in by_prompt[prompt]:
                    self._store.add(own)
            owners = self._policy.tensor([i for i, prompt in enumerate(prompts) for _ in by_prompt[prompt]])
            self._start([turn for prompt in prompts for turn in by_prompt[prompt]], hidden[owners])

    def _extend(self, turns: list[_Turn]) -> None:
        """Only the tokens that are new since each episode's last turn are computed."""
        policy, store, first = self._policy, self._store, len(self._turns)
        assert store is not None
        for turn in turns:
            store.add(turn.known)
            turn.known = None
        lasts: dict[int, Tensor] = {}
        lags = policy.tensor([turn.lag for turn in turns])[:, None]
        most = max(1, _EXTENSION_TOKENS // len(turns))
        while any(pieces := [t.context[n : n + most] for t, n in zip(turns, store.lengths[first:], strict=True)]):
            width, lengths = max(map(len, pieces)), store.lengths[first:]
            span = capacity_for(max(length + len(piece) for length, piece in zip(lengths, pieces, strict=True)))
            layout = RowLayout(store.data[:, :, first : len(store), :, :span], policy.tensor(lengths), width)
            tokens = policy.tensor([token for piece in pieces for token in (*piece, *[0] * (width - len(piece)))])
            positions = (layout.places - lags).flatten().clamp(max=(self._context or span) - 1)
            hidden = self._decoder.hidden(tokens, positions, layout).unflatten(0, (len(turns), width))
            for row, piece in enumerate(pieces):
                store.lengths[first + row] += len(piece)
                if piece:
                    lasts[row] = hidden[row, len(piece) - 1]
        self._start(turns, torch.stack([lasts[row] for row in range(len(turns))]))

    def _start(self, turns: list[_Turn], hidden: Tensor) -> None:
        self._choose([turn.draft for turn in turns], [self._decoder.head.logits(hidden)], self._sampling)
        self._turns += turns

    def _retire(self, row: int) -> tuple[int, Completion]:
        store, turn = self._store, self._turns[row]
        assert store is not None
        completion = turn.draft.completion
        if self._resuming:
            self._histories[turn.episode] = (*turn.context, *completion.token_ids[:-1]), store.copy_of(row)
        store.remove(row)
        self._turns[row] = self._turns[-1]
        self._turns.pop()
        return turn.episode, completion
