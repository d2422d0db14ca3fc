"""The dialect of `/v1/chat/completions`."""

from collections.abc import Iterator
from typing import Any

from pydantic_core import to_json

from covey.serving import fields
from covey.serving.fields import Json, optional, required
from covey.serving.protocol import ApiError, Call, Reply, Request
from covey.types import Message

_KNOWN = ("messages", "max_tokens", "max_completion_tokens", "reasoning_effort", "verbosity", "prediction")
_USE_TOOLS = "use `tools`, which replaced it"
_ONLY_TEXT = "the model writes only text"
_UNSUPPORTED: fields.Unsupported = {
    "n": ((1,), "send one request per sample; concurrent requests share their prompt's computation"),
    "logprobs": ((False,), fields.NO_LOGPROBS),
    "response_format": (({"type": "text"},), f"{fields.NO_CONSTRAINTS} and parse the reply"),
    "functions": (([],), _USE_TOOLS),
    "function_call": (("none", "auto"), _USE_TOOLS),
    "modalities": ((["text"],), _ONLY_TEXT),
    "audio": ((), _ONLY_TEXT),
    "web_search_options": ((), "give the agent a function tool that searches"),
}


def read(body: Json) -> Request:
    fields.check_fields(body, _KNOWN, _UNSUPPORTED)
    if not (given := fields.at_most(fields.MAX_MESSAGES, required(body, "messages", list), "messages")):
        raise ApiError("is empty", "messages", code="empty_array")
    messages = [_read_message(message, f"messages[{index}]") for index, message in enumerate(given)]
    optional(body, "stream_options", dict)
    hints = {name: optional(body, name, str) for name in ("reasoning_effort", "verbosity")}
    limit_field = "max_completion_tokens" if "max_completion_tokens" in body else "max_tokens"
    return fields.read_request(body, messages, limit_field, hints)


def _read_message(given: Any, where: str) -> Message:
    if required(given, "role", str, where) == "tool":
        id = required(given, "tool_call_id", str, where)
        return {"role": "tool", "content": fields.read_text(given, "content", where), "tool_call_id": id}
    for name, advice in (("function_call", _USE_TOOLS), ("audio", _ONLY_TEXT)):
        if given.get(name):
            raise fields.not_supported(f"{where}.{name}", given[name], advice)
    if (role := fields.read_role(given, where)) != "assistant":
        named = {"name": name} if (name := optional(given, "name", str, where)) else {}
        return {"role": role, "content": fields.read_text(given, "content", where), **named}
    content = "" if given.get("content") is None else fields.read_text(given, "content", where)
    message: Json = {"role": role, "content": content}
    if reasoning := optional(given, "reasoning_content", str, where) or optional(given, "reasoning", str, where):
        message["reasoning_content"] = reasoning
    if calls := optional(given, "tool_calls", list, where):
        message["tool_calls"] = [_read_call(call, f"{where}.tool_calls[{index}]") for index, call in enumerate(calls)]
    return message


def _read_call(call: Any, where: str) -> Json:
    id, function = required(call, "id", str, where), required(call, "function", dict, where)
    return fields.read_call(id, function, f"{where}.function")


class Writer:
    """Writes the reply to one HTTP request, whole or as server-sent events."""

    def __init__(self, body: Json, call: Call, model: str) -> None:
        self._head = {"id": f"chatcmpl-{call.id}", "created": call.created, "model": model}
        self._sends_usage = bool(body.get("stream_options", {}).get("include_usage"))

    def whole(self, reply: Reply) -> Json:
        message = {**reply.message, "refusal": None}
        if calls := _write_calls(reply):
            message |= {"content": message["content"] or None, "tool_calls": calls}
        choice = {"index": 0, "message": message, "logprobs": None, "finish_reason": reply.finish_reason}
        return {**self._head, "object": "chat.completion", "choices": [choice], "usage": _usage(reply)}

    def start(self) -> Iterator[bytes]:
        yield self._delta({"role": "assistant", "content": "", "refusal": None})

    def text(self, field: str, text: str) -> Iterator[bytes]:
        yield self._delta({field: text})

    def finish(self, reply: Reply) -> Iterator[bytes]:
        for index, call in enumerate(_write_calls(reply)):
            yield self._delta({"tool_calls": [{"index": index, **call}]})
        yield self._delta({}, reply.finish_reason)
        if self._sends_usage:
            yield self._chunk([], _usage(reply))
        yield b"data: [DONE]\n\n"

    def fail(self, error: ApiError) -> Iterator[bytes]:
        yield b"data: %b\n\n" % to_json(error.as_json())

    def _delta(self, delta: Json, finish_reason: str | None = None) -> bytes:
        return self._chunk([{"index": 0, "delta": delta, "logprobs": None, "finish_reason": finish_reason}])

    def _chunk(self, choices: list[Json], usage: Json | None = None) -> bytes:
        chunk = {**self._head, "object": "chat.completion.chunk", "choices": choices}
        return b"data: %b\n\n" % to_json(chunk | {"usage": usage} if self._sends_usage else chunk)


def _write_calls(reply: Reply) -> list[Json]:
    return [
        {**call, "function": {"name": call["function"]["name"], "arguments": fields.write_arguments(call)}}
        for call in reply.message.get("tool_calls", ())
    ]


def _usage(reply: Reply) -> Json:
    prompt, completion = reply.prompt_tokens, reply.completion_tokens
    return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}
