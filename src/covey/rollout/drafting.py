"""Splitting a demonstration into the pieces in which a rollout part would have sampled it."""

import re
import sys
from collections.abc import Awaitable, Sequence
from dataclasses import replace
from typing import Any

from covey.algorithm.drafts import Draft, DraftSource, PieceRequest, TokenIds, Writer
from covey.chat_format.renderer import ChatRenderer
from covey.errors import InputError, short_repr
from covey.types import Message, Problem, Turn
from covey.utils.coroutines import Together


async def written_by(writer: Writer, source: DraftSource, seed: int) -> Turn:
    """Run a writer on an empty draft, and return its reply."""
    if not isinstance(draft := await writer(Draft(source, seed)), Draft):
        raise InputError(f"algorithm.rollout: a reply should be a covey.Draft, not {short_repr(draft)}")
    return draft.turn


class Tokenizing:
    """The methods of a `DraftSource` that need only a tokenizer."""

    _renderer: ChatRenderer

    def encode(self, after: TokenIds, text: str) -> TokenIds:
        return self._renderer.encode_after(self.decode(after[-8:]), text)

    def decode(self, ids: TokenIds) -> str:
        return self._renderer.decode(ids, special_tokens=True)

    def without_stop(self, ids: TokenIds) -> TokenIds:
        return self._renderer.without_stop(ids)


def as_sampled_by(writer: Writer, turn: Turn, problem: Problem, renderer: ChatRenderer) -> Turn:
    """Return a demonstration's turn with each thread in the context that it would be sampled in.

    The writer runs as it does on a model, but each sample reads on in the turn's text. Text that the writer inserts
    has to come next there, white space aside, and is not trained on.
    """
    script = _Script(turn, problem, renderer)
    written: Turn = _run(written_by(writer, script, 0))
    if not script.is_read:
        raise script.mismatch("has more text after the point where the reply would end")
    return written


class _Script(Tokenizing):
    """A `DraftSource` whose samples are the successive parts of one text."""

    limit = sys.maxsize
    messages: Sequence[Message] = ()

    def __init__(self, turn: Turn, problem: Problem, renderer: ChatRenderer) -> None:
        self._turn, self._renderer, self.problem, self.prompt_ids = turn, renderer, problem, turn.prompt_ids
        self._text, self._position, self.is_read = self.decode(turn.response_ids), 0, False

    async def sample(self, request: PieceRequest) -> Turn:
        inserted = re.compile("".join(rf"\s*{re.escape(word)}" for word in request.written.split()))
        if self.is_read or (found := inserted.match(self._text, self._position)) is None:
            raise self.mismatch(f"should have {request.written!r} at character {self._position + 1:,}")
        start = found.end()
        ends = [at + len(stop) for stop in request.stop if (at := self._text.find(stop, start)) >= 0]
        self._position, self.is_read = min(ends, default=len(self._text)), not ends
        text = self._text[start : self._position]
        if self.is_read and not request.after:  # it never forks
            return replace(self._turn, text=text)
        ids = self.encode(self.prompt_ids + request.after, text) + self._turn.response_ids[-1:] * self.is_read
        zeros, context = (0.0,) * len(ids), self.prompt_ids + request.after
        return replace(self._turn, prompt_ids=context, response_ids=ids, logprobs=zeros, entropies=zeros, text=text)

    def blank_turn(self, ids: TokenIds) -> Turn:
        return self._turn

    def with_prompt(self, prompt: str | Sequence[Message]) -> DraftSource:
        raise self.mismatch("is one text, but the part samples from other prompts too")

    async def score(self, turn: Turn) -> float | None:
        return None

    def mismatch(self, fault: str) -> InputError:
        return InputError(f"{self.problem.id}: algorithm.rollout cannot follow the response, which {fault}")


def _run(awaitable: Awaitable[Any]) -> Any:
    """Run a coroutine that waits for no engine. What it gathers runs in order, which is the order of the text."""
    steps, answer = awaitable.__await__(), None
    try:
        while isinstance(request := steps.send(answer), Together):
            answer = list(map(_run, request.awaitables))
    except StopIteration as end:
        return end.value
    raise InputError("algorithm.rollout: a part cannot await asyncio's objects; use covey.gather")
