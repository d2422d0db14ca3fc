"""Converting problems to token ids, and token ids to text."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from jinja2 import TemplateError

from covey.chat_format.replies import ReplyParser
from covey.chat_format.template import ChatTemplate, as_plain_text
from covey.data.prompts import as_messages
from covey.errors import InputError
from covey.model.config import ModelConfig
from covey.model.info import ModelInfo
from covey.types import Message, Problem
from covey.utils.text import read_text


class ChatRenderer:
    """Applies a model's chat template and tokenizer. Plain text becomes a user message if the model has a template.

    `prefill` is text that starts every reply.
    """

    def __init__(self, config: ModelConfig, model_info: ModelInfo, prefill: str = "") -> None:
        self._prefill = prefill
        self._tokenizer, self._stop_ids = model_info.tokenizer, model_info.stop_ids
        self._config, self._model_info = config, model_info
        if config.chat_template is not None:
            self._tokenizer.chat_template = read_text(config.chat_template)
        self.template = ChatTemplate(self._tokenizer, config.chat_template_kwargs, model_info.multimodal)
        if config.chat is True and not self.template.exists:
            raise InputError(f"model.chat: {config.name} has no chat template; set model.chat_template")
        added = self._tokenizer.added_tokens_decoder.values()
        self._special = (*self._tokenizer.all_special_tokens, *(token.content for token in added if token.special))

    @cached_property
    def parser(self) -> ReplyParser:
        """The parser for this model's replies."""
        return ReplyParser(self._tokenizer, self.template, self._stop_ids)

    @property
    def context(self) -> int | None:
        """The model's context length in tokens, if it has one."""
        return self._model_info.context

    def encode(self, problem: Problem) -> tuple[int, ...]:
        """Return the token ids of a problem's prompt, with the prefill unless the prompt starts the reply itself."""
        text, templated = self.render(problem)
        prefill_ids = () if starts_reply(problem.prompt) else self.prefill_ids(text)
        return self.encode_rendered(problem, text, templated) + prefill_ids

    def without_control_tokens(self, messages: Sequence[Message]) -> list[Message]:
        """Put a space in each control token that the messages spell out, so that it is read as ordinary text."""

        def broken(value: Any) -> Any:
            if isinstance(value, Mapping):
                return {broken(key): broken(each) for key, each in value.items()}
            if isinstance(value, list | tuple):
                return list(map(broken, value))
            return self._control_token.sub(r"\g<0> ", value) if isinstance(value, str) else value

        return broken(messages)

    @cached_property
    def _control_token(self) -> re.Pattern[str]:
        """Matches the first character of a special token, or of an added tag that no reply is meant to contain."""
        added = (token.content for token in self._tokenizer.added_tokens_decoder.values())
        tags = (token for token in added if re.fullmatch(r"(?!</?(?:think|tool_call)>)[<\[].+[>\]]", token))
        tokens = sorted(token for token in {*self._special, *tags} if len(token.strip()) > 1)
        return re.compile(f"(?={'|'.join(map(re.escape, tokens)) or '(?!)'}).", re.DOTALL)

    def prefill_ids(self, prompt_text: str) -> tuple[int, ...]:
        """Return the ids of the prefill after a rendered prompt. A tag that the template opened is not repeated."""
        return self.encode_after(prompt_text, without_opened_tag(prompt_text, self._prefill)) if self._prefill else ()

    def encode_rendered(self, problem: Problem, text: str, templated: bool) -> tuple[int, ...]:
        """Tokenize the result of `render`, expanding images and adding BOS where it is missing."""
        marks: list[int] = []
        if problem.images:
            text, marks = self._expand_images(problem, text)
        # A template writes its own BOS, and so may a user.
        has_bos = templated or text.startswith(self._tokenizer.bos_token or ())
        ids = self._tokenizer(text, add_special_tokens=not has_bos, verbose=False)["input_ids"]
        if not has_bos and len(ids) > 1 and ids[-1] == self._tokenizer.eos_token_id:
            ids = ids if text.endswith(self._tokenizer.eos_token) else ids[:-1]  # a prompt is not a finished text
        if not ids:
            raise InputError(f"{problem.id}: the prompt has no tokens")
        if marks:
            image_id, in_order = int(marks[0]), iter(marks)
            if ids.count(image_id) != len(marks):
                raise InputError(f"{problem.id}: the model's tokenizer splits its image token into several tokens")
            return tuple(next(in_order) if id == image_id else id for id in ids)
        return tuple(ids)

    def _expand_images(self, problem: Problem, text: str) -> tuple[str, list[int]]:
        """Expand each image placeholder, and return the text with a token id per placeholder in it.

        Placeholders that the user's own text contains are not expanded.
        """
        processor = self._model_info.processor
        assert processor is not None
        mark, masked_text = processor.mark, text
        if mark in repr(given := (problem.prompt, problem.tools)):
            prompt, tools = _masked(given, mark)
            masked_text, _ = self.render(replace(problem, prompt=prompt, tools=tools))
        offsets = [found.start() for found in re.finditer(re.escape(mark), masked_text)]
        # A demonstration's earlier turns come before its later images.
        images = problem.images[: _count_images(problem.prompt)]
        if len(offsets) != len(images):
            raise InputError(
                f"{problem.id}: has {len(images)} images, "
                f"but the model's chat template writes {mark} for {len(offsets)}; "
                "set model.chat_template to one that writes it once per image"
            )
        by_offset, marks = dict(zip(offsets, images, strict=True)), []

        def write(found: re.Match[str]) -> str:
            image = by_offset.get(found.start())
            written, token = (mark, processor.id) if image is None else processor.expand(image)
            marks.extend([token] * written.count(processor.image_token))
            return written

        return re.sub(re.escape(mark), write, text), marks

    def decode(self, ids: Sequence[int], special_tokens: bool = False) -> str:
        """Return a reply's tokens as text, without its stop token. `parser` is what reads a reply."""
        return self._tokenizer.decode(
            list(self.without_stop(ids)), skip_special_tokens=not special_tokens, clean_up_tokenization_spaces=False
        )

    def without_stop(self, ids: Sequence[int]) -> tuple[int, ...]:
        return tuple(ids[:-1] if ids and ids[-1] in self._stop_ids else ids)

    def encode_after(self, before: str, text: str) -> tuple[int, ...]:
        """Tokenize `text` as a continuation of `before`. On its own, some tokenizers would give it a leading space."""

        def encode(part: str) -> tuple[int, ...]:
            return tuple(self._tokenizer(part, add_special_tokens=False, verbose=False)["input_ids"])

        prefix, both = encode(before[-16:]), encode(before[-16:] + text)
        return both[len(prefix) :] if both[: len(prefix)] == prefix else encode(text)

    def render(self, problem: Problem, may_continue: bool = True) -> tuple[str, bool]:
        """Return the text that the model sees, and whether the chat template wrote it.

        A final assistant message is continued. With `may_continue=False`, a new reply is started after it.
        """
        if problem.images and self._model_info.processor is None:
            raise InputError(f"{problem.id}: has an image, but {self._model_info.why_no_images}")
        prompt, chat = problem.prompt, self._config.chat
        if isinstance(prompt, str):
            rendered_already = chat == "auto" and prompt.startswith(self._special)
            if chat is False or rendered_already or not self.template.exists:
                return self.render_plain(problem) if problem.tools else prompt, False
            prompt = [{"role": "user", "content": prompt}]
        if not self.template.exists:
            return self.render_plain(problem), False
        prefilled = may_continue and prompt[-1]["role"] == "assistant"
        text = self._apply(problem, prompt, add_generation_prompt=not prefilled, continue_final_message=prefilled)
        return text, True

    def render_finished(self, problem: Problem) -> str:
        """Render a conversation that ends with a complete assistant reply."""
        assert not isinstance(problem.prompt, str)
        return self._apply(problem, problem.prompt)

    def render_plain(self, problem: Problem) -> str:
        """Render a conversation without the chat template."""
        messages, tools = as_messages(problem.prompt), problem.tools
        if tools and (first := as_plain_text(messages[:1])).startswith(self._special):
            # The user has applied a template already, perhaps with these tools.
            tools = None if all(str((tool.get("function") or tool).get("name")) in first for tool in tools) else tools
        try:
            return self.template.render_plain(messages, tools)
        except (TemplateError, TypeError, ValueError) as error:
            raise InputError(f"{problem.id}: the prompt cannot be written as text: {error}") from None

    def _apply(self, problem: Problem, messages: Sequence[Message], **ending: bool) -> str:
        try:
            return self.template.render(messages, problem.tools, **ending)
        except (TemplateError, TypeError, ValueError) as error:
            raise InputError(f"{problem.id}: the model's chat template refuses this prompt: {error}") from None


def starts_reply(prompt: str | Sequence[Message]) -> bool:
    """Whether a prompt ends with an assistant message, which the model continues."""
    return not isinstance(prompt, str) and prompt[-1]["role"] == "assistant"


def without_opened_tag(opening: str, reply: str) -> str:
    """Remove a tag from the start of a reply if the template has already written it, as some do with `<think>`."""
    tag = re.search(r"<\w+>\s*$", opening[-64:])
    if tag and reply.startswith(name := tag[0].rstrip()):
        return reply.removeprefix(tag[0] if reply.startswith(tag[0]) else name)
    return reply


def _count_images(prompt: str | Sequence[Message]) -> int:
    contents = () if isinstance(prompt, str) else (message.get("content") for message in prompt)
    return sum(part.get("type") == "image" for parts in contents if isinstance(parts, list | tuple) for part in parts)


def _masked(value: Any, mark: str) -> Any:
    """Return a copy in which every `mark` is replaced by other text of the same length."""
    if isinstance(value, Mapping):
        return {_masked(key, mark): _masked(each, mark) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_masked(each, mark) for each in value]
    return value.replace(mark, "_" * len(mark)) if isinstance(value, str) else value
