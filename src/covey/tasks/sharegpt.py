"""ShareGPT's messages, `{"from": "human", "value": "Hi"}`, as messages with a `role` and a `content`."""

import json
from collections.abc import Mapping
from typing import Any

from covey.errors import InputError, brief

_ROLES = {
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "bard", "bing", "model"), "assistant"),
    **dict.fromkeys(("observation", "function_response"), "tool"),
}


def from_sharegpt(messages: Any) -> Any:
    """Convert a list of ShareGPT messages. Any other value is returned as it is."""
    if not isinstance(messages, list) or not any(map(_is_sharegpt, messages)):
        return messages
    return [_converted(message) if _is_sharegpt(message) else message for message in messages]


def _is_sharegpt(message: Any) -> bool:
    return (
        isinstance(message, Mapping)
        and "role" not in message
        and "value" in message
        and isinstance(message.get("from"), str)
    )


def _converted(message: Mapping[str, Any]) -> dict[str, Any]:
    speaker = message["from"].strip().lower()
    others = {key: value for key, value in message.items() if key not in ("from", "value")}
    if speaker == "function_call":
        return {**others, "role": "assistant", "content": "", "tool_calls": _calls(message["value"])}
    return {**others, "role": _ROLES.get(speaker, speaker), "content": message["value"]}


def _calls(text: Any) -> list[dict[str, Any]]:
    try:
        calls = json.loads(text)
    except (TypeError, ValueError, RecursionError):
        raise InputError(f"a `function_call` message should hold JSON, not {brief(text)}") from None
    return [{"type": "function", "function": call} for call in (calls if isinstance(calls, list) else [calls])]
