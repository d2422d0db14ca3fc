"""Sampling the turns of many episodes on the fast path. An episode's keys and values last from turn to turn."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from covey.engine.cache import DecodeCache
from covey.engine.extension import ExtensionLayout
from covey.engine.prefill import PREFILL_TOKENS, Prefiller
from covey.engine.protocol import Completion, Sampling
from covey.engine.sampling import NO_ROOM_TO_SAMPLE, Chooser, Draft, Passes, in_step
from covey.model.fused import Decoder, decoders_for
from covey.model.memory import explaining_out_of_memory
from covey.model.policy import FastPolicy
from covey.model.prefix_tree import TokenIds, common_prefix

_PATIENCE = 16  # decoding steps that a turn waits for others to share its pass
_PIECE = 1024  # tokens of one episode in a pass, which bounds the masks


@dataclass(frozen=True, eq=False)
class _Prompt:
    """The start of a context, held once for all the episodes that have it."""

    states: Tensor
    lag: int
    last_hidden: Tensor | None = None


@dataclass(frozen=True, kw_only=True)
class _History:
    """What has been computed of an episode that is between turns."""

    tokens: TokenIds
    prompt: _Prompt
    own_states: Tensor


@dataclass(kw_only=True)
class _Turn:
    episode: int
    context: TokenIds
    draft: Draft
    history: _History | None
    """Cut back to what the context still has. Dropped once the turn is in the cache."""

    @property
    def new_tokens(self) -> TokenIds:
        return self.context[len(self.history.tokens) :] if self.history else self.context


class LocalSession:
    def __init__(self, policies: Sequence[FastPolicy], choose: Chooser, rows: int, sampling: Sampling) -> None:
        self._lanes = [_Lane(*model, rows, sampling) for model in zip(policies, decoders_for(policies), strict=True)]
        self._choose, self._sampling = choose, sampling

    @property
    def busy(self) -> bool:
        return self._lanes[0].busy

    def submit(self, episode: int, context: TokenIds, seed: int, limit: int) -> None:
        draft = Draft(seed, limit)
        for lane in self._lanes:
            lane.submit(episode, context, draft)

    def release(self, episode: int) -> None:
        for lane in self._lanes:
            lane.release(episode)

    @torch.inference_mode()
    @explaining_out_of_memory(NO_ROOM_TO_SAMPLE)
    def advance(self) -> list[tuple[int, Completion]]:
        in_step((lane.passes() for lane in self._lanes), self._choose, self._sampling)
        ended, *_ = (lane.retire_finished() for lane in self._lanes)
        return ended


class _Lane:
    """One model's side of a session. `_turns[i]` is row i of the cache."""

    def __init__(self, policy: FastPolicy, decoder: Decoder, rows: int, sampling: Sampling) -> None:
        self._policy, self._decoder, self._rows, self._sampling = policy, decoder, rows, sampling
        self._waiting: deque[_Turn] = deque()
        self._turns: list[_Turn] = []
        self._histories: dict[int, _History] = {}
        self._prompts: WeakValueDictionary[TokenIds, _Prompt] = WeakValueDictionary()
        self._cut_prompts: WeakValueDictionary[TokenIds, _Prompt] = WeakValueDictionary()
        self._cache: DecodeCache | None = None
        self._waited = 0

    @property
    def busy(self) -> bool:
        return bool(self._waiting or self._turns)

    def submit(self, episode: int, context: TokenIds, draft: Draft) -> None:
        history = self._histories.pop(episode, None)
        kept = None if history is None else self._still_valid(history, context)
        self._waiting.append(_Turn(episode=episode, context=context, draft=draft, history=kept))

    def release(self, episode: int) -> None:
        self._histories.pop(episode, None)

    def passes(self) -> Passes:
        if self._worth_admitting():
            self._waited = 0
            while joining := self._next_to_join():
                yield from self._admit(joining)
        elif self._turns:
            self._waited += bool(self._waiting)
            assert self._cache is not None
            drafts, layout = [turn.draft for turn in self._turns], self._cache.advance()
            tokens = self._policy.tensor([draft.completion.token_ids[-1] for draft in drafts])
            yield drafts, self._decoder.next_logits(tokens, layout.positions, layout)

    def retire_finished(self) -> list[tuple[int, Completion]]:
        return [self._retire(row) for row in reversed(range(len(self._turns))) if self._turns[row].draft.finished]

    def _still_valid(self, history: _History, context: TokenIds) -> _History | None:
        """A chat template may have rewritten the history. The last token is computed in any case, for its logits."""
        same = len(history.tokens) if context[: len(history.tokens)] == history.tokens else None
        length = min(same or common_prefix(history.tokens, context), len(context) - 1)
        if not length or not self._policy.is_text(context[length:]):
            return None
        prompt, own = history.prompt, length - history.prompt.states.shape[3]
        if own < 0:
            cut = _Prompt(prompt.states[:, :, :, :length], self._policy.lag(context))
            prompt = self._cut_prompts.setdefault(context[:length], cut)
        return _History(tokens=context[:length], prompt=prompt, own_states=history.own_states[:, :, :, : max(own, 0)])

    def _worth_admitting(self) -> bool:
        """A pass reads every weight, so it waits until it can bring in several turns."""
        joining = min(len(self._waiting), self._rows - len(self._turns))
        return joining > 0 and (3 * joining >= len(self._turns) or self._waited >= _PATIENCE)

    def _next_to_join(self) -> list[_Turn]:
        """First turns, or later ones, as many as one pass should take."""
        joining: list[_Turn] = []
        prompts: set[TokenIds] = set()
        longest = 0
        while self._waiting and len(self._turns) + len(joining) < self._rows:
            turn = self._waiting[0]
            if turn.history is None:
                prompts.add(turn.context)
            longest = max(longest, len(turn.new_tokens))
            size = longest * (len(prompts) or len(joining) + 1)
            if joining and ((turn.history is None) != (joining[0].history is None) or size > PREFILL_TOKENS):
                break
            joining.append(self._waiting.popleft())
        return joining

    def _admit(self, joining: list[_Turn]) -> Passes:
        hidden = self._begin(joining) if joining[0].history is None else self._resume(joining)
        yield [turn.draft for turn in joining], self._policy.head.logits(hidden)
        for turn in joining:
            turn.history = None
        self._turns += joining

    def _begin(self, joining: list[_Turn]) -> Tensor:
        """Returns the hidden state at the end of each context."""
        prompts = {turn.context: self._prompts.get(turn.context) for turn in joining}
        if unknown := [context for context, prompt in prompts.items() if prompt is None]:
            hidden, states, paths = Prefiller(self._policy, unknown)(unknown)
            for context, last, path in zip(unknown, hidden, paths, strict=True):
                made = _Prompt(states.index_select(3, path), self._policy.lag(context), last)
                prompts[context] = self._prompts[context] = made
        lasts = []
        for turn in joining:
            prompt = prompts[turn.context]
            assert prompt is not None and prompt.last_hidden is not None
            if self._cache is None:
                self._cache = DecodeCache(prompt.states, 1, len(joining), 0, self._sampling.max_new_tokens)
            self._cache.join(prompt, prompt.states, lag=prompt.lag)
            lasts.append(prompt.last_hidden)
        return torch.stack(lasts)

    def _resume(self, joining: list[_Turn]) -> Tensor:
        policy, cache = self._policy, self._cache
        assert cache is not None
        histories = [turn.history for turn in joining if turn.history is not None]
        ends = (len(t.context) - h.prompt.states.shape[3] for t, h in zip(joining, histories, strict=True))
        cache.expect(max(ends), self._sampling.max_new_tokens)
        for history in histories:
            cache.join(history.prompt, history.prompt.states, history.own_states, history.prompt.lag)
        new = [turn.new_tokens for turn in joining]
        lasts: dict[int, Tensor] = {}
        for first in range(0, max(map(len, new)), _PIECE):
            pieces = [tokens[first : first + _PIECE] for tokens in new]
            layout = ExtensionLayout(cache, [len(piece) for piece in pieces])
            hidden = policy.hidden(policy.tensor([t for piece in pieces for t in piece]), layout.positions, layout)
            lasts |= {row: part[-1] for row, part in enumerate(hidden.split([len(p) for p in pieces])) if len(part)}
        return torch.stack([lasts[row] for row in range(len(joining))])

    def _retire(self, row: int) -> tuple[int, Completion]:
        cache, turn = self._cache, self._turns[row]
        assert cache is not None
        completion, prompt = turn.draft.completion, cache.keys[cache.owners[row]]
        assert isinstance(prompt, _Prompt)
        tokens = (*turn.context, *completion.token_ids[:-1])
        self._histories[turn.episode] = _History(tokens=tokens, prompt=prompt, own_states=cache.responses.copy_of(row))
        cache.remove(row)
        self._turns[row] = self._turns[-1]
        self._turns.pop()
        return turn.episode, completion
