"""The token ids of a conversation, as it is sampled turn by turn or given as a demonstration."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import chain

from covey.chat_format.renderer import ChatRenderer, starts_reply, without_opened_tag
from covey.chat_format.replies import Reply, ToolSchemas
from covey.chat_format.template import after_shared_start, as_plain_text
from covey.data.prompts import as_messages
from covey.errors import InputError
from covey.model.info import ModelInfo
from covey.types import Demonstration, Message, Problem, Turn

_Piece = tuple[str, tuple[int, ...]]
_PLACEHOLDER = "\ufdd0"  # a noncharacter, so no conversation has it


class Conversation:
    """The token ids of a growing conversation, which keep each reply exactly as it was sampled.

    The context is stored as pieces of text with their ids. After each turn the chat template renders all messages
    again. Pieces that it writes as before keep their ids, and the text from the first changed piece on is tokenized
    again. A shallow copy can be continued independently.

    The renderer's prefill is given to the model as the end of its context, and is read as the start of its reply. A
    prompt's final assistant message is continued, unless `may_continue` is false.
    """

    def __init__(self, renderer: ChatRenderer, problem: Problem, may_continue: bool = True) -> None:
        self._renderer, self._problem = renderer, problem
        text, self._templated = renderer.render(problem, may_continue)
        self._pieces: list[_Piece] = [(text, renderer.encode_rendered(problem, text, self._templated))]
        prompt = problem.prompt
        self._messages: list[Message] = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else [*prompt]
        self._is_prefilled = may_continue and starts_reply(prompt)
        self.forced_ids = () if self._is_prefilled else renderer.prefill_ids(text)
        """The ids of the renderer's prefill, with which the next reply starts."""

    @property
    def ids(self) -> tuple[int, ...]:
        return self._prompt_ids + self.forced_ids

    @property
    def _prompt_ids(self) -> tuple[int, ...]:
        return tuple(chain.from_iterable(ids for _, ids in self._pieces))

    @property
    def messages(self) -> tuple[Message, ...]:
        return tuple(self._messages)

    @property
    def tools(self) -> ToolSchemas:
        return self._problem.tools

    @property
    def prefill(self) -> str:
        """The start of the next reply, if the prompt ends with one."""
        return prefill_of(self._problem.prompt) if self._is_prefilled else ""

    def parse(self, reply_ids: Sequence[int], turn: int = 0) -> Reply:
        """Parse the ids that were sampled next. `turn` counts an episode's replies."""
        whole = (*self.forced_ids, *reply_ids)
        return self._renderer.parser.parse(whole, self._prompt_ids, self.tools, self.prefill, turn)

    def end_of_calls(self, reply_ids: Sequence[int]) -> int | None:
        """Return how many sampled ids to keep, if the reply goes on after its tool calls."""
        whole = (*self.forced_ids, *reply_ids)
        count = self._renderer.parser.end_of_calls(whole, self._prompt_ids, self.tools, self.prefill)
        return None if count is None else max(1, count - len(self.forced_ids))

    def has_run_on(self, reply_ids: Sequence[int]) -> bool:
        """Whether a reply that is being sampled has just gone on after its tool calls."""
        return self._renderer.parser.may_run_on(reply_ids) and self.end_of_calls(reply_ids) is not None

    def add(self, reply: Reply, reply_ids: Sequence[int], observation: Sequence[Message]) -> None:
        """Append a reply and the observation that answered it."""
        renderer, reply_ids = self._renderer, (*self.forced_ids, *reply_ids)
        earlier = self._messages[:-1] if self._is_prefilled else self._messages
        messages = [*earlier, self._replayed(reply, observation), *observation]  # copies share the old list
        problem = replace(self._problem, prompt=messages)
        text = renderer.render(problem, may_continue=False)[0] if self._templated else renderer.render_plain(problem)
        sampled = renderer.decode(reply_ids, special_tokens=True)
        if sampled not in text:  # it has special tokens that are no part of the message
            sampled = renderer.decode(reply_ids)

        self._messages, self._is_prefilled, self.forced_ids = messages, False, renderer.prefill_ids(text)
        kept, end = [], 0
        for piece in (*self._pieces, (sampled, renderer.without_stop(reply_ids))):
            if not text.startswith(piece[0], end):
                break
            kept.append(piece)
            end += len(piece[0])
        if kept:
            self._pieces = [*kept, (text[end:], renderer.encode_after(text[:end], text[end:]))]
        else:
            self._pieces = [(text, renderer.encode_rendered(problem, text, self._templated))]

    def _replayed(self, reply: Reply, observation: Sequence[Message]) -> Message:
        """Return the message that stands for a reply in later turns.

        Where the template has no place for a part of the message, the reply's own text is used, which keeps its ids.
        Calls need results, so calls that an environment answered in some other way stay text too.
        """
        if reply.message.get("tool_calls"):
            if observation and observation[0]["role"] == "tool":
                return reply.message
        elif self._templated and "reasoning_content" in reply.message and self._renderer.template.reasoning_key:
            return reply.message
        prefill = self.prefill
        is_whole = "reasoning_content" in reply.message and reply.text.startswith(prefill)
        return {"role": "assistant", "content": reply.text if is_whole else prefill + reply.text}


def prefill_of(prompt: str | Sequence[Message]) -> str:
    """Return the text of the assistant message that a prompt ends with, or "" if it ends otherwise."""
    return as_plain_text(as_messages(prompt)[-1:]) if starts_reply(prompt) else ""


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
        prompt_ids = self._renderer.encode_rendered(context_problem, opening, templated)
        text: str | None
        if not templated:
            text, ending = self._renderer.render_plain(replace(problem, prompt=[reply], tools=None)), ""
        else:
            [adapted] = self._renderer.template.adapted([reply])
            content = adapted.get("content")
            text = content if isinstance(content, str) and not adapted.get("tool_calls") else None
            whole = [*context, reply]
            if text is not None and prefilled:
                whole[-2:] = [{**reply, "content": f"{as_plain_text(context[-1:])}{text}"}]
            text, ending = self._templated_reply(replace(problem, prompt=whole), opening, text)
        if text is None or not all(name in text for name in _tools_called(reply)):
            raise InputError(
                f"{problem.id}: message {index + 1} has tool calls or other content that the model's chat template "
                f"does not write; set model.chat_template to one that does"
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
            message=reply,
        )

    def _templated_reply(self, whole: Problem, opening: str, content: str | None) -> tuple[str | None, str]:
        """Return the reply as the template writes it, and what the template writes from its stop token on."""
        finished = self._renderer.render_finished(whole)
        written = finished[len(opening) :] if finished.startswith(opening) else ""
        [reply] = self._renderer.template.adapted(as_messages(whole.prompt)[-1:])
        if not written and (content is None or reply.get(str(self._renderer.template.reasoning_key))):
            written = without_opened_tag(opening, self._last_reply(whole, opening, finished))
            thought, closed, _ = as_plain_text([reply]).partition("</think>")
            if written and closed and closed not in written:
                written = without_opened_tag(opening, thought + closed) + written
        if written and (content is None or content.strip() in written):
            content_end = 0 if content is None else written.index(content.strip()) + len(content.strip())
            stops = (written.find(self._tokenizer.decode([stop]), content_end) for stop in self._stop_ids)
            end = min((index for index in stops if index >= 0), default=len(written))
            # Some templates end a turn only with the start of the next, which after a call is its result.
            return written[:end], written[end:] or (self._after_calls(whole, finished) if content is None else "")
        if content is None:
            return None, ""
        content = without_opened_tag(opening, content)
        before, found, after = finished.rpartition(content.strip()[-64:] or opening[-8:])
        # Others move the system prompt about, and put a space before each reply.
        spaced = finished[: len(before) + len(found)].endswith(f"{opening[-4:]} {content.strip()}")
        return f" {content.strip()}" if spaced else content, after

    def _last_reply(self, whole: Problem, opening: str, finished: str) -> str:
        """Return the last reply in `finished`, for a template that rewrites what came before a finished reply.

        A stand-in for the reply shows where its content would start. The reply itself may start earlier, after the
        same text as ends the `opening`.
        """
        stand_in = [*as_messages(whole.prompt)[:-1], {"role": "assistant", "content": _PLACEHOLDER}]
        head, found, _ = self._renderer.render_finished(replace(whole, prompt=stand_in)).partition(_PLACEHOLDER)
        if not found:
            return ""
        start = len(finished) - len(after_shared_start(head, finished))
        _, found, rest = finished[max(0, start - 64) : start].rpartition(opening[-16:])
        return (rest if found else "") + finished[start:]

    def _after_calls(self, whole: Problem, finished: str) -> str:
        answered = replace(whole, prompt=[*as_messages(whole.prompt), {"role": "tool", "content": "."}])
        return self._renderer.render_finished(answered)[len(finished) :]

    def _stop_token(self, ending: str) -> int:
        eos = self._tokenizer.eos_token_id
        default = min(self._stop_ids) if eos is None else eos
        return next((token for token in self._renderer.encode_after("", ending) if token in self._stop_ids), default)


def _tools_called(reply: Message) -> list[str]:
    return [str((call.get("function") or call).get("name", "")) for call in reply.get("tool_calls") or ()]
