"""ToolRL's format for tool calls, in which references are written and by which its rewards grade.

The reading is strict, since the format itself is what is graded. Calls that are to be run are read by `replies`.
"""

import json
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

MAX_CALLS = 64
MAX_CALL_CHARACTERS = 100_000
MAX_DEPTH = 32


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
    if not within_depth(call, MAX_DEPTH):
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


def within_depth(value: Any, depth: int) -> bool:
    if not isinstance(value, dict | list):
        return True
    items = value.values() if isinstance(value, dict) else value
    return depth > 0 and all(within_depth(item, depth - 1) for item in items)
