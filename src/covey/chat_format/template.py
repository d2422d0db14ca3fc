"""A model's chat template: what it can write, and the messages and additions that let it write the rest.

Templates differ in where they expect reasoning, and many know nothing of tools. Each trait is found by rendering a
short conversation, so it also holds for a template that was edited.
"""

import hashlib
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from functools import cached_property
from typing import Any

from jinja2 import TemplateError

from covey.types import Message

REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")

# For templates that print the date. The real one would change every prompt overnight, and spoil a resumed run.
_TODAY = datetime(2025, 1, 1)
_REFUSALS = (TemplateError, TypeError, ValueError)

# This goes in front of a template that lacks tools, and turns tools, calls and results into ordinary messages. It is
# Jinja so that a saved model carries it, and gets the prompt that it was trained on wherever it is served.
_EXTENSION_START, _EXTENSION_END = "{#- Tool support added by Covey. #}\n", "{%- set messages = covey.messages %}\n"
_EXTENSION = r"""
{%- set covey = namespace(messages=[], description='', results=[], calls=[]) %}
{%- if tools and DESCRIBE_TOOLS %}
  {%- set covey.description = '\n\nYou may call these tools before you answer, by writing '
      ~ '<tool_call>{"name": "NAME", "arguments": {...}}</tool_call>' %}
  {%- for tool in tools %}
    {%- set covey.description = covey.description ~ '\n' ~ (tool.function or tool) | tojson %}
  {%- endfor %}
{%- endif %}
{%- for m in messages %}
  {%- set parts = m.content is sequence and m.content is not string %}
  {%- set text = m.content | selectattr('text') | map(attribute='text') | join if parts else m.content or '' %}
  {%- if m.role == 'tool' and (tools or covey.calls) and WRITE_RESULTS %}
    {%- set covey.results = covey.results + ['<tool_response>' ~ text ~ '</tool_response>'] %}
    {%- if loop.last or messages[loop.index].role != 'tool' %}
      {%- set text = covey.results | join('\n') %}
      {%- set covey.results = [] %}
      {%- set covey.messages = covey.messages
          + [{'role': 'user', 'content': [{'type': 'text', 'text': text}] if parts else text}] %}
    {%- endif %}
  {%- elif m.tool_calls and WRITE_CALLS %}
    {%- set covey.calls = [text] if text else [] %}
    {%- for call in m.tool_calls %}
      {%- set f = call.function or call %}
      {%- set written %}CALL{% endset %}
      {%- set covey.calls = covey.calls + [written] %}
    {%- endfor %}
    {%- set text = covey.calls | join('\n') %}
    {%- set covey.messages = covey.messages
        + [{'role': m.role, 'content': [{'type': 'text', 'text': text}] if parts else text}] %}
  {%- elif m.role == 'user' and covey.description %}
    {%- set content = m.content + [{'type': 'text', 'text': covey.description}] if parts
        else text ~ covey.description %}
    {%- set covey.messages = covey.messages + [{'role': 'user', 'content': content}] %}
    {%- set covey.description = '' %}
  {%- else %}
    {%- set covey.messages = covey.messages + [m] %}
  {%- endif %}
{%- endfor %}
""".lstrip()
_JSON_CALL = (
    '<tool_call>{"name": {{ f.name | tojson }}, "arguments": '
    "{{ f.arguments if f.arguments is string else f.arguments | tojson }}}</tool_call>"
)
# The first LFM2 templates list the tools, but leave it to the caller to write past calls.
_PYTHON_CALL = (
    "<|tool_call_start|>[{{ f.name }}({% for key in f.arguments %}{{ key }}={{ f.arguments[key] | tojson }}"
    "{{ '' if loop.last else ', ' }}{% endfor %})]<|tool_call_end|>"
)
_PLAIN_TEXT = "{{ messages | map(attribute='content') | join('\\n\\n') }}"

_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}, "required": []}
PROBE_TOOLS = [{"type": "function", "function": {"name": "probe", "description": "Probes.", "parameters": _PARAMETERS}}]
PROBE_ARGUMENTS = {"key": "the first value"}
_QUESTION: Message = {"role": "user", "content": "A short question"}
_THOUGHT, _RESULT, _SECOND_VALUE = "A short thought", "A short result", "the second value"


class ChatTemplate:
    """Renders messages with a tokenizer's chat template. `variables` are the template's own arguments."""

    def __init__(self, tokenizer: Any, variables: Mapping[str, Any], multimodal: bool = False) -> None:
        self._tokenizer, self._variables, self._needs_parts = tokenizer, variables, False
        self._given = without_extension(tokenizer.chat_template) and tokenizer.chat_template
        self.exists = bool(self._given)
        self._source = tokenizer.get_chat_template(tools=PROBE_TOOLS) if self.exists else ""
        # Some vision models' templates silently drop content that is a string.
        self._needs_parts = multimodal and self.exists and _QUESTION["content"] not in self._probe(tools=None)

    def render(self, messages: Sequence[Message], tools: Sequence[Message] | None, **ending: bool) -> str:
        """Render a conversation. The template's own errors are passed on."""
        messages = self.adapted(messages)
        if (tools or _has_tool_use(messages)) and self._extension:
            self.extend()
        return self._apply(self._tokenizer.get_chat_template(tools=tools or None), messages, tools, **ending)

    def render_plain(self, messages: Sequence[Message], tools: Sequence[Message] | None) -> str:
        """Join the messages' text with blank lines, for a prompt that does not go through the template."""
        messages = [_with_inline_reasoning({**m, "content": as_plain_text([m])}) for m in in_openai_form(messages)]
        if not tools and not _has_tool_use(messages):
            return as_plain_text(messages)
        if not self.exists:
            self.extend()
        return self._tokenizer.apply_chat_template(messages, chat_template=_plain(), tools=tools, tokenize=False)

    def extend(self) -> None:
        """Give the tokenizer a template that writes tools, calls and results, if its own does not."""
        if not self.exists:
            self._tokenizer.chat_template = self._plain_with_bos
        elif self._extension:
            source = self._extension + self._source
            named = isinstance(self._given, dict)
            self._tokenizer.chat_template = {**self._given, "tool_use": source} if named else source

    def adapted(self, messages: Sequence[Message]) -> list[Message]:
        """Return messages in the form that this template reads."""
        messages = in_openai_form(messages)
        if _has_tool_use(messages) and self._needs_short_ids:
            messages = list(map(_with_short_ids, messages))
        return list(map(self._with_reasoning_placed, messages))

    @property
    def is_extended(self) -> bool:
        """Whether calls are written by Covey's addition to the template."""
        return bool(self._extension) or self._source.startswith(_EXTENSION_START)

    @cached_property
    def shows_tools(self) -> bool:
        return self._probe() not in ("", self._probe(tools=None))

    @cached_property
    def written_call(self) -> str:
        """What the template writes after a question, for a reply that calls the probe tool with `PROBE_ARGUMENTS`."""
        source = self._extension + self._source
        return after_shared_start(self._probe(source=source), self._probe(_round()[0], source=source))

    @cached_property
    def shows_results(self) -> bool:
        return _RESULT in self._probe(*_round(), source=self._extension + self._source)

    @cached_property
    def takes_parallel_calls(self) -> bool:
        return not self.exists or _SECOND_VALUE in self._probe(*_round(calls=2), source=self._extension + self._source)

    @cached_property
    def reasoning_key(self) -> str | None:
        """The key of a message from which the template takes reasoning. None if reasoning is part of the content."""
        return next((key for key in REASONING_KEYS if _THOUGHT in self._thinking_sample(key)), None)

    @cached_property
    def sample(self) -> str:
        """Text with every mark that the template writes in a reply."""
        return self._thinking_sample(self.reasoning_key or REASONING_KEYS[0])

    def _thinking_sample(self, key: str) -> str:
        call, result = _round()
        answer = {"role": "assistant", "content": "An answer", key: _THOUGHT}
        return self._probe(answer) + self._probe({**call, key: _THOUGHT}, result)

    @cached_property
    def _plain_with_bos(self) -> str:
        """The template for a model that has none. Templated text gets no BOS from the tokenizer, so this writes it."""
        adds_bos = self._tokenizer(".")["input_ids"][:1] == [self._tokenizer.bos_token_id]
        return _plain("{{ bos_token }}" * adds_bos)

    @cached_property
    def _writes_calls(self) -> bool:
        return PROBE_ARGUMENTS["key"] in self._probe(_round()[0]) + self._probe(*_round())

    @cached_property
    def _extension(self) -> str:
        if not self.exists or (self.shows_tools and self._writes_calls):
            return ""
        if not self.shows_tools:  # its own way to write calls is used only where no description asks for ours
            rewrite = "tools" if self._writes_calls else "true"
            return _extension(describe="true", calls=rewrite, results=rewrite)
        shows_results = _RESULT in self._probe({"role": "assistant", "content": "A call"}, _round()[1])
        call = _PYTHON_CALL if "<|tool_call_start|>" in self._tokenizer.get_added_vocab() else _JSON_CALL
        return _extension(describe="false", calls="true", results="false" if shows_results else "true", call=call)

    @cached_property
    def _needs_short_ids(self) -> bool:
        return bool(self._probe(*_round())) and not self._probe(*_round(id="call_with_a_long_id"))

    @cached_property
    def _takes_content_beside_reasoning_and_calls(self) -> bool:
        call, result = _round()
        return bool(self._probe({**call, "content": "A remark", str(self.reasoning_key): _THOUGHT}, result))

    def _with_reasoning_placed(self, message: Message) -> Message:
        if not message.get("reasoning_content"):
            return message
        key, calls = self.reasoning_key, message.get("tool_calls")
        if key is None or (calls and self.is_extended):
            return _with_inline_reasoning(message)
        placed = dict(message)
        placed[key] = placed.pop("reasoning_content")
        if calls and placed["content"] and not self._takes_content_beside_reasoning_and_calls:
            placed |= {key: f"{placed[key]}\n{as_plain_text([message])}", "content": ""}
        return placed

    def _probe(self, *replies: Message, tools: Sequence[Message] | None = PROBE_TOOLS, source: str = "") -> str:
        """Render a question and what follows it. Return "" if there is no template, or if it refuses."""
        with suppress(*_REFUSALS):
            return self._apply(source or self._source, [_QUESTION, *replies], tools) if self.exists else ""
        return ""

    def _apply(self, source: str, messages: Sequence[Message], tools: Sequence[Message] | None, **ending: bool) -> str:
        return self._tokenizer.apply_chat_template(
            list(map(_in_parts, messages) if self._needs_parts else messages),
            chat_template=_with_fixed_date(source),
            tools=list(tools) if tools else None,
            tokenize=False,
            **ending,
            **self._variables,
        )


def without_extension(template: Any) -> Any:
    """Return a tokenizer's `chat_template` as it was before `ChatTemplate.extend`."""
    if isinstance(template, str) and template.startswith(_EXTENSION_START):
        return None if template.endswith(_PLAIN_TEXT) else template.partition(_EXTENSION_END)[2]
    return template


def in_openai_form(messages: Sequence[Message]) -> list[Message]:
    """Normalise the reasoning, calls and results in a conversation.

    Reasoning goes under `reasoning_content`. Each call gets an `id`, and a `function` whose `arguments` are a mapping.
    Each result gets its call's id and name. OpenAI's older `function_call` and `function` role are converted.
    """
    return list(_normalised(messages))


def _normalised(messages: Sequence[Message]) -> Iterator[Message]:
    unanswered: list[Message] = []
    for number, message in enumerate(messages):
        if message["role"] == "assistant":
            reasoning = next((message[key] for key in REASONING_KEYS if message.get(key)), None)
            given = message.get("tool_calls") or ([message["function_call"]] if message.get("function_call") else [])
            if not isinstance(given, list | tuple) or not all(isinstance(call, Mapping) for call in given):
                raise ValueError("`tool_calls` should be a list of calls")
            calls = [_as_call(call, f"m{number:04}{index:04}") for index, call in enumerate(given)]
            dropped = (*REASONING_KEYS, "function_call", "tool_calls")
            message = {key: value for key, value in message.items() if key not in dropped}
            message |= {"reasoning_content": reasoning} if reasoning else {}
            message |= {"tool_calls": calls, "content": message.get("content") or ""} if calls else {}
            unanswered = list(calls)
        elif message["role"] in ("tool", "function") and unanswered:
            call = next((call for call in unanswered if call["id"] == message.get("tool_call_id")), unanswered[0])
            unanswered.remove(call)
            message = {"name": call["function"].get("name"), **message, "role": "tool", "tool_call_id": call["id"]}
        yield message


def _as_call(call: Message, default_id: str) -> Message:
    is_nested = isinstance(call.get("function"), Mapping)
    function = call["function"] if is_nested else {key: call[key] for key in ("name", "arguments") if key in call}
    arguments = function.get("arguments") or {}
    with suppress(TypeError, ValueError, RecursionError):
        arguments = json.loads(arguments)  # type: ignore[arg-type]
    return {"type": "function", "id": call.get("id") or default_id, "function": {**function, "arguments": arguments}}


def _with_short_ids(message: Message) -> Message:
    """Replace a message's call ids by ids of nine characters, which Mistral's templates insist on."""

    def short(id: Any) -> str:
        return id if isinstance(id, str) and len(id) == 9 else hashlib.sha256(repr(id).encode()).hexdigest()[:9]

    if calls := message.get("tool_calls"):
        return {**message, "tool_calls": [{**call, "id": short(call.get("id"))} for call in calls]}
    return {**message, "tool_call_id": short(message["tool_call_id"])} if "tool_call_id" in message else message


def _with_inline_reasoning(message: Message) -> Message:
    if not (reasoning := message.get("reasoning_content")):
        return message
    rest = {key: value for key, value in message.items() if key != "reasoning_content"}
    return rest | {"content": f"<think>\n{reasoning}\n</think>\n{as_plain_text([message])}".rstrip("\n")}


def as_plain_text(messages: Sequence[Message]) -> str:
    """Join the messages' text with blank lines."""
    contents = [message.get("content") or "" for message in messages]
    return "\n\n".join(c if isinstance(c, str) else "".join(part.get("text", "") for part in c) for c in contents)


def after_shared_start(other: str, text: str) -> str:
    """Return `text` from where it differs from `other`, or from the start of the tag in which it does."""
    shared = next((i for i, (a, b) in enumerate(zip(other, text, strict=False)) if a != b), len(other))
    return text[len(re.sub(r"<[^<>\s]*\Z", "", text[:shared])) :]


def _has_tool_use(messages: Sequence[Message]) -> bool:
    return any(message.get("tool_calls") for message in messages)


def _extension(*, describe: str, calls: str, results: str, call: str = _JSON_CALL) -> str:
    """Return the Jinja that adds tool support. `describe`, `calls` and `results` are conditions in Jinja."""
    values = {"DESCRIBE_TOOLS": describe, "WRITE_CALLS": calls, "WRITE_RESULTS": results, "CALL": call}
    return _EXTENSION_START + re.sub("|".join(values), lambda name: values[name[0]], _EXTENSION) + _EXTENSION_END


def _plain(start: str = "") -> str:
    """Return a template that writes `start`, and then messages, tools and calls as plain text."""
    return _extension(describe="true", calls="true", results="true") + start + _PLAIN_TEXT


def _round(calls: int = 1, id: str = "probe000") -> list[Message]:
    """Return an assistant message that calls the probe tool, and the results."""
    arguments = [PROBE_ARGUMENTS, {"key": _SECOND_VALUE}][:calls]
    made = [_as_call({"name": "probe", "arguments": each}, f"{id}{index}") for index, each in enumerate(arguments)]
    results = [{"role": "tool", "name": "probe", "content": _RESULT, "tool_call_id": call["id"]} for call in made]
    return [{"role": "assistant", "content": "", "tool_calls": made}, *results]


def _in_parts(message: Message) -> Message:
    content = message.get("content")
    return {**message, "content": [{"type": "text", "text": content}]} if isinstance(content, str) else message


def _with_fixed_date(template: str) -> str:
    return re.sub(r"""strftime_now\((['"])(.*?)\1\)""", lambda call: repr(_TODAY.strftime(call[2])), template)
