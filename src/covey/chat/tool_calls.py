"""Parsing and writing the tool calls in a reply.

`read_calls` is strict, and is used for grading. `requests_in` accepts several models' formats, and is used to run
tools.
"""

import json
import math
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

MAX_CALLS = 64
MAX_CALL_CHARACTERS = 100_000
MAX_DEPTH = 32
MAX_TOOL_REQUESTS = 16

_MAX_JSON_OBJECTS = 256  # tried per reply, which keeps parsing linear in its length
_OBJECT_START = re.compile(r'\{\s*"')
_FUNCTION = re.compile(r"<function=([^>\s]{1,100})>")
_PARAMETER = re.compile(r"<parameter=([^>\s]{1,100})>")


@dataclass(frozen=True)
class ToolCall:
    name: str
    parameters: dict[str, Any]


class MalformedCalls(ValueError):
    """A `<tool_call>` block cannot be read. The message says why."""


def write_calls(thought: str, calls: Iterable[ToolCall]) -> str:
    lines = [json.dumps({"name": call.name, "parameters": call.parameters}, ensure_ascii=False) for call in calls]
    return "\n".join([f"<think> {thought} </think>", "<tool_call>", *lines, "</tool_call>"])


def read_calls(text: str) -> list[ToolCall]:
    """Parse every `<tool_call>` block outside the reasoning, so that a second block is not a free second guess."""
    lines = []
    for rest in without_closed_thinking(text).split("<tool_call>")[1:]:
        block, closed, _ = rest.partition("</tool_call>")
        if not closed or not block.strip():
            raise MalformedCalls("a <tool_call> block is empty or never closed")
        # Not splitlines(), which also breaks at characters that a JSON string may hold.
        lines += [line for line in block.split("\n") if line.strip()]
    if len(lines) > MAX_CALLS or sum(map(len, lines)) > MAX_CALL_CHARACTERS:
        raise MalformedCalls(f"the calls pass the limit of {MAX_CALLS} lines or {MAX_CALL_CHARACTERS:,} characters")
    return [_read_call(line) for line in lines]


def calls_made(text: str) -> list[ToolCall]:
    """Return the calls in a model's output, or no calls if any of them is malformed."""
    try:
        return read_calls(text)
    except MalformedCalls:
        return []


def without_closed_thinking(text: str) -> str:
    """Remove the reasoning, which the chat template may have opened. Reasoning that is never closed is kept."""
    before, closed, after = text.partition("</think>")
    if not closed:
        return text
    return before[: max(before.find("<think>"), 0)] + after


def same_value(left: Any, right: Any) -> bool:
    """Compare two values as JSON does: 1 equals 1.0, but not `true`."""
    if isinstance(left, dict) and isinstance(right, dict):
        return left.keys() == right.keys() and all(same_value(left[key], right[key]) for key in left)
    if isinstance(left, list) and isinstance(right, list):
        return len(left) == len(right) and all(map(same_value, left, right))
    return isinstance(left, bool) == isinstance(right, bool) and left == right


def _read_call(line: str) -> ToolCall:
    try:
        call = json.loads(line, object_pairs_hook=_unique_keys, parse_float=_finite, parse_constant=_finite)
    except (ValueError, RecursionError) as error:
        raise MalformedCalls(f"a call is not valid JSON: {error}") from None
    if not _within_depth(call, MAX_DEPTH):
        raise MalformedCalls(f"a call is nested more than {MAX_DEPTH} deep")
    match call:
        case {"name": str(name), "parameters": dict(parameters)}:
            return ToolCall(name, parameters)
    raise MalformedCalls('a call must be an object with a string "name" and an object "parameters"')


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    table = dict(pairs)
    if len(table) < len(pairs):
        raise ValueError("a key is repeated")
    return table


def _finite(text: str) -> float:
    number = float(text)
    if not math.isfinite(number):
        raise ValueError(f"{text[:20]} is not a finite number")
    return number


def _within_depth(value: Any, depth: int) -> bool:
    if not isinstance(value, dict | list):
        return True
    items = value.values() if isinstance(value, dict) else value
    return depth > 0 and all(_within_depth(item, depth - 1) for item in items)


@dataclass(frozen=True, kw_only=True)
class ToolRequest:
    name: str = ""
    arguments: Mapping[str, Any] = field(default_factory=dict)
    fault: str | None = None
    """Why the call cannot be read."""


def requests_in(reply: str, tools: Collection[str]) -> list[ToolRequest]:
    """Find the tool calls in a reply. Outside `<tool_call>` tags only known tools count, as an answer may be JSON
    too."""
    text = without_closed_thinking(reply)[:MAX_CALL_CHARACTERS]
    blocks = [rest.partition("</tool_call>")[0] for rest in text.split("<tool_call>")[1 : MAX_TOOL_REQUESTS + 2]]
    if not blocks:
        return [request for request in _read(text) if request.name in tools]
    unreadable = ToolRequest(fault='the call cannot be read: it needs a "name", and "arguments" in valid JSON')
    return [request for block in blocks for request in _read(block) or [unreadable]]


def _read(text: str) -> list[ToolRequest]:
    return list(_as_json(text)) or list(_as_tags(text))


def _as_json(text: str) -> Iterator[ToolRequest]:
    """`{"name": ..., "arguments": {...}}`, as Qwen, Hermes and Mistral write it, or with Llama's "parameters"."""
    end = 0
    for start in islice(_OBJECT_START.finditer(text), _MAX_JSON_OBJECTS):
        if start.start() < end:
            continue
        with suppress(ValueError, RecursionError):
            call, after = json.JSONDecoder(strict=False).raw_decode(text, start.start())
            arguments = call.get("arguments", call.get("parameters"))
            arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
            if isinstance(call.get("name"), str) and isinstance(arguments, dict):
                end = after
                yield ToolRequest(name=call["name"], arguments=arguments)


def _as_tags(text: str) -> Iterator[ToolRequest]:
    """`<function=name><parameter=key>value</parameter></function>`. Lists and tables are written in JSON."""
    pieces = _FUNCTION.split(text)
    for name, body in zip(pieces[1::2], pieces[2::2], strict=True):
        parts, arguments = _PARAMETER.split(body.partition("</function>")[0]), {}
        for key, rest in zip(parts[1::2], parts[2::2], strict=True):
            arguments[key] = written = rest.partition("</parameter>")[0].removeprefix("\n").removesuffix("\n")
            with suppress(ValueError, RecursionError):
                arguments[key] = json.loads(written) if written.startswith(("[", "{")) else written
        yield ToolRequest(name=name, arguments=arguments)
