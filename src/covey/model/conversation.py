"""An episode's messages, and the token ids that the model sees of them."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import chain

from covey.model.chat import ChatRenderer, as_plain_text
from covey.types import Message, Problem

Piece = tuple[str, tuple[int, ...]]


class Conversation:
    """The context is kept as pieces of text with their ids.

    Each turn the template renders the messages anew. Pieces that it writes as before keep their ids, so a reply stays
    as it was sampled. From the first piece that it has rewritten, the text is encoded again.
    """

    def __init__(self, renderer: ChatRenderer, problem: Problem) -> None:
        self._renderer, self._problem = renderer, problem
        text, self._templated = renderer.render(problem)
        self._pieces: list[Piece] = [(text, renderer.encode_rendered(problem, text, self._templated))]
        prompt = problem.prompt
        self._messages: list[Message] = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else [*prompt]

    @property
    def ids(self) -> tuple[int, ...]:
        return tuple(chain.from_iterable(ids for _, ids in self._pieces))

    @property
    def messages(self) -> tuple[Message, ...]:
        return tuple(self._messages)

    def add(self, reply: str, reply_ids: Sequence[int], observation: Sequence[Message]) -> None:
        renderer, messages = self._renderer, self._messages
        begun = as_plain_text([messages.pop()]) if messages[-1]["role"] == "assistant" else ""
        messages += [{"role": "assistant", "content": f"{begun}{reply}"}, *observation]
        problem = replace(self._problem, prompt=messages)
        text = renderer.render(problem, may_continue=False)[0] if self._templated else as_plain_text(messages)

        kept, end = [], 0
        for piece in (*self._pieces, (reply, renderer.without_stop(reply_ids))):
            if not text.startswith(piece[0], end):
                break
            kept.append(piece)
            end += len(piece[0])
        if kept:
            self._pieces = [*kept, (text[end:], renderer.encode_after(text[:end], text[end:]))]
        else:
            self._pieces = [(text, renderer.encode_rendered(problem, text, self._templated))]
