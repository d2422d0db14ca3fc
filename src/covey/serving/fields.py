"""Reading the parts of a request that both dialects share.

Every field is honoured, ignored because it cannot change a reply, or refused by name.
"""

import json
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any

from pydantic_core import from_json

from covey.errors import describe_unknown, short_repr
from covey.serving.protocol import ApiError, Request
from covey.types import Message

MAX_BODY_BYTES = 8 * 2**20
MAX_DEPTH = 64
MAX_MESSAGES = 4096
MAX_TOOLS = 128
MAX_STOP_STRINGS = 16
MAX_STOP_CHARACTERS = 200

Json = dict[str, Any]
Unsupported = Mapping[str, tuple[tuple[Any, ...], str]]
"""By field, the values that ask for nothing, and what to do instead of sending any other."""

NO_CONSTRAINTS = "sampling is not constrained here, so ask for this in the prompt"
NO_LOGPROBS = "log-probs are not returned; leave it out"
_NO_RESHAPING = "the model's probabilities are not reshaped here; leave it out"

_READ = (
    *("model", "tools", "tool_choice", "parallel_tool_calls", "stream", "stop"),
    *("temperature", "top_p", "top_k", "seed"),
)
_IGNORED = (
    *("user", "metadata", "store", "service_tier", "safety_identifier", "stream_options"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
)
_UNSUPPORTED: Unsupported = {
    "frequency_penalty": ((0,), _NO_RESHAPING),
    "presence_penalty": ((0,), _NO_RESHAPING),
    "repetition_penalty": ((1,), _NO_RESHAPING),
    "min_p": ((0,), _NO_RESHAPING),
    "logit_bias": (({},), _NO_RESHAPING),
    "top_logprobs": ((0,), NO_LOGPROBS),
    "moderation": ((), "there is no moderation model; leave it out"),
    "chat_template_kwargs": (({},), "set model.chat_template_kwargs in Covey's config instead"),
}
_RANGES: Mapping[str, tuple[type, int, int]] = {
    "temperature": (float, 0, 2),
    "top_p": (float, 0, 1),
    "top_k": (int, -1, 2**31),
    "seed": (int, -(2**63), 2**64),
}
_KINDS = {str: "a string", int: "an integer", float: "a number", bool: "a boolean", list: "an array", dict: "an object"}
_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}


def parse_body(body: bytes) -> Json:
    """Parse a request's body. Fields that are null are dropped, since OpenAI treats them as absent."""
    try:
        value = from_json(body, allow_inf_nan=False)
    except ValueError as error:
        raise ApiError(f"the body is not valid JSON, or is nested too deeply: {error}") from None
    if not isinstance(value, dict):
        raise ApiError(f"the body should be a JSON object, not {short_repr(value)}")
    if body.count(b"{") + body.count(b"[") > MAX_DEPTH and _is_too_deep(value):
        raise ApiError(f"the body is nested more than {MAX_DEPTH} deep, the limit")
    return {name: field for name, field in value.items() if field is not None}


def _is_too_deep(value: Json) -> bool:
    level: list[Any] = [value]
    for _ in range(MAX_DEPTH):
        children = (child for each in level for child in (each.values() if type(each) is dict else each))
        if not (level := [child for child in children if type(child) in (dict, list)]):
            return False
    return True


def check_fields(body: Json, known: Collection[str], unsupported: Unsupported) -> None:
    """Refuse what neither the dialect's `known` fields nor the shared ones cover, or what cannot be honoured."""
    for name, value in body.items():
        if rule := unsupported.get(name) or _UNSUPPORTED.get(name):
            if value not in rule[0]:
                raise not_supported(name, value, rule[1])
        elif name not in known and name not in _READ and name not in _IGNORED:
            message = describe_unknown("field", name[:100], (*known, *_READ, *_IGNORED))
            raise ApiError(message, name[:100], code="unknown_parameter")


def not_supported(param: str, value: Any, advice: str) -> ApiError:
    return ApiError(f"{short_repr(value)} is not supported: {advice}", param, code="unsupported_value")


def optional(owner: Any, name: str, kind: type, where: str = "") -> Any:
    """Return a field of a JSON object, or None if it is absent. `where` is the object's own path, for errors."""
    if type(owner) is not dict:
        raise ApiError(f"should be an object, not {short_repr(owner)}", where, code="invalid_type")
    value = owner.get(name)
    if value is not None and type(value) is not kind and (kind, type(value)) != (float, int):
        raise ApiError(f"should be {_KINDS[kind]}, not {short_repr(value)}", _path(where, name), code="invalid_type")
    return value


def required(owner: Any, name: str, kind: type, where: str = "") -> Any:
    if (value := optional(owner, name, kind, where)) is None:
        raise ApiError("is required", _path(where, name), code="missing_required_parameter")
    return value


def _path(where: str, name: str) -> str:
    return f"{where}.{name}" if where else name


def at_most(limit: int, items: Sequence[Any], param: str) -> Sequence[Any]:
    if len(items) > limit:
        raise ApiError(f"has {len(items)} items, and the limit is {limit}", param, code="array_above_max_length")
    return items


def read_role(message: Any, where: str) -> str:
    if (role := required(message, "role", str, where)) not in _ROLES:
        raise ApiError(describe_unknown("role", role[:100], _ROLES), f"{where}.role", code="invalid_value")
    return _ROLES[role]


def read_text(owner: Json, name: str, where: str) -> str:
    """Return a field that is a string or a list of text parts, as one string."""
    if isinstance(content := owner.get(name), str):
        return content
    if not isinstance(content, list):
        message = f"should be a string or an array of parts, not {short_repr(content)}"
        raise ApiError(message, f"{where}.{name}", code="invalid_type")
    return "\n".join(_read_part(part, f"{where}.{name}[{index}]") for index, part in enumerate(content))


def _read_part(part: Any, where: str) -> str:
    kind = required(part, "type", str, where)
    if kind not in ("text", "input_text", "output_text", "reasoning_text", "summary_text", "refusal"):
        raise not_supported(f"{where}.type", kind, "this endpoint takes only text")
    return required(part, "refusal" if kind == "refusal" else "text", str, where)


def read_call(id: str, function: Any, where: str) -> Json:
    """Return a call in the form of `Turn.message`. Arguments that are no JSON object stay text."""
    name, arguments = required(function, "name", str, where), required(function, "arguments", str, where)
    with suppress(ValueError):
        parsed = from_json(arguments or "{}", allow_inf_nan=False)
        arguments = parsed if isinstance(parsed, dict) and not _is_too_deep(parsed) else arguments
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


def write_arguments(call: Message) -> str:
    return json.dumps(call["function"]["arguments"], ensure_ascii=False)


def read_request(body: Json, messages: Sequence[Message], limit_field: str, hints: Mapping[str, Any]) -> Request:
    """Read the shared fields. `limit_field` holds the token limit, and `hints` are the dialect's other settings."""
    settings = {name: hint for name, hint in hints.items() if hint is not None}
    for name, (kind, low, high) in _RANGES.items():
        if (value := optional(body, name, kind)) is not None:
            if not low <= value <= high:
                raise ApiError(f"should be from {low} to {high}, not {short_repr(value)}", name, code="invalid_value")
            settings[name] = max(value, 0) if name == "top_k" else value  # vLLM's -1 also means no limit
    if (max_tokens := optional(body, limit_field, int)) is not None and max_tokens < 1:
        raise ApiError(f"should be at least 1, not {short_repr(max_tokens)}", limit_field, code="invalid_value")
    return Request(
        messages=messages,
        model=optional(body, "model", str),
        tools=_read_tools(body),
        parallel_calls=optional(body, "parallel_tool_calls", bool) is not False,
        max_tokens=max_tokens,
        stop=_read_stop(body),
        settings=settings,
        stream=bool(optional(body, "stream", bool)),
    )


def _read_tools(body: Json) -> list[Json] | None:
    given = at_most(MAX_TOOLS, optional(body, "tools", list) or (), "tools")
    tools = [_read_tool(tool, f"tools[{index}]") for index, tool in enumerate(given)]
    if (choice := body.get("tool_choice", "auto")) not in ("auto", "none"):
        raise not_supported("tool_choice", choice, f'{NO_CONSTRAINTS} and send "auto"')
    return [] if choice == "none" else tools or None


def _read_tool(tool: Any, where: str) -> Json:
    """Return a tool of either dialect as chat templates take it."""
    if (kind := required(tool, "type", str, where)) != "function":
        raise not_supported(f"{where}.type", kind, "give the agent a function tool, which it runs itself")
    function, where = (tool["function"], f"{where}.function") if "function" in tool else (tool, where)
    required(function, "name", str, where)
    optional(function, "description", str, where)
    optional(optional(function, "parameters", dict, where) or {}, "properties", dict, f"{where}.parameters")
    shown = ("name", "description", "parameters")
    return {"type": "function", "function": {k: v for k, v in function.items() if k in shown and v is not None}}


def _read_stop(body: Json) -> tuple[str, ...]:
    given = [body["stop"]] if isinstance(body.get("stop"), str) else optional(body, "stop", list) or ()
    for string in at_most(MAX_STOP_STRINGS, given, "stop"):
        if not isinstance(string, str) or not 0 < len(string) <= MAX_STOP_CHARACTERS:
            message = f"each should be a string of 1 to {MAX_STOP_CHARACTERS} characters, not {short_repr(string)}"
            raise ApiError(message, "stop", code="invalid_value")
    return tuple(given)
