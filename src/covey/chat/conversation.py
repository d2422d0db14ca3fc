"""The token ids of a conversation, as it is sampled turn by turn or given as a demonstration."""

import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain

from covey.chat.renderer import ChatRenderer, as_plain_text
from covey.errors import InputError
from covey.model.info import ModelInfo
from covey.types import Demonstration, Message, Problem, Turn

_Piece = tuple[str, tuple[int, ...]]


class Conversation:
    """The token ids of a growing conversation, which keep each reply exactly as it was sampled.

    The context is stored as pieces of text with their ids. After each turn the chat template renders all messages
    again. Pieces that it writes as before keep their ids, and the text from the first changed piece on is tokenized
    again. A shallow copy can be continued independently.
    """

    def __init__(self, renderer: ChatRenderer, problem: Problem) -> None:
        self._renderer, self._problem = renderer, problem
        text, self._templated = renderer.render(problem)
        self._pieces: list[_Piece] = [(text, renderer.encode_rendered(problem, text, self._templated))]
        prompt = problem.prompt
        self._messages: list[Message] = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else [*prompt]

    @property
    def ids(self) -> tuple[int, ...]:
        return tuple(chain.from_iterable(ids for _, ids in self._pieces))

    @property
    def messages(self) -> tuple[Message, ...]:
        return tuple(self._messages)

    def add(self, reply: str, reply_ids: Sequence[int], observation: Sequence[Message]) -> None:
        """Append a reply and the observation that answered it."""
        renderer, messages = self._renderer, list(self._messages)  # copies of this conversation share the old list
        prefill = as_plain_text([messages.pop()]) if messages[-1]["role"] == "assistant" else ""
        messages += [{"role": "assistant", "content": f"{prefill}{reply}"}, *observation]
        problem = replace(self._problem, prompt=messages)
        text = renderer.render(problem, may_continue=False)[0] if self._templated else as_plain_text(messages)

        self._messages = messages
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


class DemonstrationEncoder:
    """Tokenizes demonstrations. Each reply gets the context that sampling would give it, even if the template rewrites
    earlier turns."""

    def __init__(self, renderer: ChatRenderer, model_info: ModelInfo) -> None:
        self._renderer, self._tokenizer, self._stop_ids = renderer, model_info.tokenizer, model_info.stop_ids
        if not self._stop_ids:
            raise InputError(f"{model_info.key}: {model_info.base} has no stop token to end a response with")

    def turns(self, demonstration: Demonstration) -> tuple[Turn, ...]:
        """Return one turn per imitated message."""
        return tuple(self._turn(demonstration, index) for index in demonstration.imitated)

    def _turn(self, demonstration: Demonstration, index: int) -> Turn:
        problem, reply = demonstration.problem, demonstration.messages[index]
        context = demonstration.messages[:index]
        is_plain_text = context == [{"role": "user", "content": problem.prompt}]
        context_problem = problem if is_plain_text else replace(problem, prompt=context)
        prefilled = demonstration.prefilled and index == demonstration.imitated[0]
        opening, templated = self._renderer.render(context_problem, may_continue=prefilled)
        prompt_ids, content = self._renderer.encode_rendered(context_problem, opening, templated), reply.get("content")
        text, ending = content if isinstance(content, str) and not reply.get("tool_calls") else None, ""
        if templated:
            whole = [*context, reply]
            if text is not None and prefilled:
                whole[-2:] = [{**reply, "content": f"{as_plain_text(context[-1:])}{text}"}]
            text, ending = self._templated_reply(replace(problem, prompt=whole), opening, text)
        if text is None or not all(name in text for name in _tools_called(reply)):
            raise InputError(
                f"{problem.id}: message {index + 1} has tool calls or other content that the model's chat template "
                f"does not write; give one that does as model.chat_template"
            )
        ids = (*self._renderer.encode_after(opening, text), self._stop_token(ending))
        zeros = (0.0,) * len(ids)
        return Turn(
            prompt_ids=prompt_ids,
            response_ids=ids,
            logprobs=zeros,
            entropies=zeros,
            text=text,
            truncated=False,
            policy_version=0,
        )

    def _templated_reply(self, whole: Problem, opening: str, content: str | None) -> tuple[str | None, str]:
        """Return the reply as the template writes it, and what the template writes from its stop token on."""
        finished = self._renderer.render_finished(whole)
        written = finished[len(opening) :] if finished.startswith(opening) else ""
        if written and (content is None or content.strip() in written):
            content_end = 0 if content is None else written.index(content.strip()) + len(content.strip())
            stops = (written.find(self._tokenizer.decode([stop]), content_end) for stop in self._stop_ids)
            end = min((index for index in stops if index >= 0), default=len(written))
            return written[:end], written[end:]
        if content is None:
            return None, ""
        # Some templates open the reply themselves, with `<think>`, and drop the thinking from a finished one.
        tag = re.search(r"<\w+>\s*$", opening[-64:])
        if tag and content.startswith(name := tag[0].rstrip()):
            content = content.removeprefix(tag[0] if content.startswith(tag[0]) else name)
        before, found, after = finished.rpartition(content.strip()[-64:] or opening[-8:])
        # Others move the system prompt about, and put a space before each reply.
        spaced = finished[: len(before) + len(found)].endswith(f"{opening[-4:]} {content.strip()}")
        return f" {content.strip()}" if spaced else content, after

    def _stop_token(self, ending: str) -> int:
        eos = self._tokenizer.eos_token_id
        default = min(self._stop_ids) if eos is None else eos
        return next((token for token in self._renderer.encode_after("", ending) if token in self._stop_ids), default)


def _tools_called(reply: Message) -> list[str]:
    return [str((call.get("function") or call).get("name", "")) for call in reply.get("tool_calls") or ()]
