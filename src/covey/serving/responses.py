"""The dialect of `/v1/responses`."""

from collections.abc import Callable, Iterator, Sequence
from itertools import count
from typing import Any

from pydantic_core import to_json

from covey.errors import short_repr
from covey.serving import fields
from covey.serving.fields import Json, optional, required
from covey.serving.protocol import TEXT_FIELDS, ApiError, Call, Reply, Request
from covey.types import Message

_KNOWN = (
    *("input", "instructions", "max_output_tokens", "previous_response_id", "reasoning", "text", "include"),
    # These concern only OpenAI's own tools, storage and images. A full context is an error whatever `truncation` says.
    *("max_tool_calls", "truncation", "access_programs", "storage_routing", "image"),
)
_WAIT = "wait for the reply, or stream it"
_UNSUPPORTED: fields.Unsupported = {
    "background": ((False,), _WAIT),
    "background_options": ((), _WAIT),
    "conversation": ((), "send the history in `input`, or use `previous_response_id`"),
    "context_management": (([],), "shorten `input` in the agent"),
    "prompt": ((), "there are no stored prompts; send the text as `instructions`"),
}

FindCall = Callable[[str], Call | None]
"""From an id to an earlier call of this key that was answered, if it is still stored."""


def read(body: Json, find: FindCall) -> Request:
    fields.check_fields(body, _KNOWN, _UNSUPPORTED)
    text, reasoning = optional(body, "text", dict) or {}, optional(body, "reasoning", dict) or {}
    if (form := text.get("format")) not in (None, {"type": "text"}):
        raise fields.not_supported("text.format", form, f"{fields.NO_CONSTRAINTS} and parse the reply")
    if (logprobs := "message.output_text.logprobs") in (optional(body, "include", list) or ()):
        raise fields.not_supported("include", logprobs, fields.NO_LOGPROBS)

    messages: list[Any] = []
    if previous_id := optional(body, "previous_response_id", str):
        previous = _stored(previous_id, find, "previous_response_id", "previous_response_not_found")
        messages = [message for message in previous.request.messages if not isinstance(message, _Instructions)]
        messages.append(dict(previous.result().message))
    if isinstance(body.get("input"), str):
        messages.append({"role": "user", "content": body["input"]})
    else:
        for index, item in enumerate(fields.at_most(fields.MAX_MESSAGES, optional(body, "input", list) or (), "input")):
            _add_item(messages, item, f"input[{index}]", find)
    if instructions := optional(body, "instructions", str):
        messages.insert(0, _Instructions(role="system", content=instructions))
    if not fields.at_most(fields.MAX_MESSAGES, messages, "input"):
        raise ApiError("is required", "input", code="missing_required_parameter")
    hints = {
        "reasoning_effort": optional(reasoning, "effort", str, "reasoning"),
        "verbosity": optional(text, "verbosity", str, "text"),
    }
    return fields.read_request(body, messages, "max_output_tokens", hints)


class _Instructions(dict[str, str]):
    """The system message made from `instructions`, which a later response does not inherit."""


def _stored(id: str, find: FindCall, param: str, code: str) -> Call:
    """Return the call that a response's or an item's id belongs to."""
    if (call := find(id.rpartition("_")[2])) is None:
        message = f"{short_repr(id)} was not given to this key, or is no longer stored; send the history in `input`"
        raise ApiError(message, param, code=code)
    return call


def _add_item(messages: list[Any], item: Any, where: str, find: FindCall) -> None:
    """Add an input item to the messages. A reply's reasoning, text and calls are separate items, but one message."""
    kind = optional(item, "type", str, where) or ("message" if "role" in item or "id" not in item else "item_reference")
    if kind == "item_reference":
        call = _stored(id := required(item, "id", str, where), find, f"{where}.id", "invalid_value")
        stored = next((each for each in _output(call.id, call.result()) if each["id"] == id), None)
        if stored is None:
            raise ApiError(f"there is no item {short_repr(id)}", f"{where}.id", code="invalid_value")
        _add_item(messages, stored, where, find)
    elif kind == "message":
        role, content = fields.read_role(item, where), fields.read_text(item, "content", where)
        if role == "assistant":
            _reply_without(messages, "content")["content"] = content
        else:
            messages.append({"role": role, "content": content})
    elif kind == "reasoning":
        name = "content" if item.get("content") else "summary"
        if item.get(name) and (reasoning := fields.read_text(item, name, where)):
            _reply_without(messages, *TEXT_FIELDS, "tool_calls")["reasoning_content"] = reasoning
    elif kind == "function_call":
        made, reply = fields.read_call(required(item, "call_id", str, where), item, where), _reply_without(messages)
        reply["tool_calls"] = [*reply.get("tool_calls", ()), made]
    elif kind == "function_call_output":
        id = required(item, "call_id", str, where)
        messages.append({"role": "tool", "content": fields.read_text(item, "output", where), "tool_call_id": id})
    else:
        raise fields.not_supported(f"{where}.type", kind, "send messages, reasoning, function calls and their outputs")


def _reply_without(messages: list[Any], *parts: str) -> Json:
    """Return the last message if it is a reply that has none of these parts yet, and otherwise start a new one."""
    if not messages or messages[-1]["role"] != "assistant" or any(map(messages[-1].get, parts)):
        messages.append({"role": "assistant", "content": ""})
    return messages[-1]


class Writer:
    """Writes the reply to one HTTP request, whole or as server-sent events."""

    def __init__(self, body: Json, call: Call, model: str) -> None:
        self._body, self._call, self._model = body, call, model
        self._sequence = count()
        self._done: list[Json] = []
        self._open: str | None = None  # the field whose item is being streamed
        self._texts: dict[str, str] = {}

    def whole(self, reply: Reply) -> Json:
        prompt, completion, truncated = reply.prompt_tokens, reply.completion_tokens, reply.finish_reason == "length"
        return self._response("incomplete" if truncated else "completed", _output(self._call.id, reply)) | {
            "incomplete_details": {"reason": "max_output_tokens"} if truncated else None,
            "temperature": reply.settings.get("temperature"),
            "top_p": reply.settings.get("top_p"),
            "usage": {
                "input_tokens": prompt,
                "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
                "output_tokens": completion,
                "output_tokens_details": {"reasoning_tokens": 0},
                "total_tokens": prompt + completion,
            },
        }

    def start(self) -> Iterator[bytes]:
        response = self._response("in_progress", [])
        yield self._event("created", response=response)
        yield self._event("in_progress", response=response)

    def text(self, field: str, text: str) -> Iterator[bytes]:
        if field != self._open and field in self._texts:
            return  # its item is done, so only the final response can have this
        empty = _text_item(self._call.id, field, "", "in_progress")
        if field != self._open:
            yield from self._close_text("completed")
            self._open, self._texts[field] = field, ""
            yield self._event("output_item.added", output_index=len(self._done), item=empty | {"content": []})
            yield self._part_event("content_part.added", empty, part=empty["content"][0])
        self._texts[field] += text
        if text:
            yield self._text_event("delta", empty, delta=text)

    def finish(self, reply: Reply) -> Iterator[bytes]:
        response = self.whole(reply)
        if any(item["type"] == "message" for item in response["output"]):
            yield from self.text("content", "")  # an empty reply has not opened it yet
        yield from self._close_text(response["status"])
        for item in (item for item in response["output"] if item["type"] == "function_call"):
            index, id, arguments = len(self._done), item["id"], item["arguments"]
            empty = item | {"arguments": "", "status": "in_progress"}
            yield self._event("output_item.added", output_index=index, item=empty)
            yield self._event("function_call_arguments.delta", item_id=id, output_index=index, delta=arguments)
            yield self._event(
                "function_call_arguments.done", item_id=id, output_index=index, name=item["name"], arguments=arguments
            )
            yield self._item_done(item)
        yield self._event(response["status"], response=response)

    def fail(self, error: ApiError) -> Iterator[bytes]:
        cause = {"code": "server_error", "message": error.message}
        yield self._event("failed", response=self._response("failed", self._done) | {"error": cause})

    def _close_text(self, status: str) -> Iterator[bytes]:
        if self._open is not None:
            item = _text_item(self._call.id, self._open, self._texts[self._open], status)
            yield self._text_event("done", item, text=self._texts[self._open])
            yield self._part_event("content_part.done", item, part=item["content"][0])
            yield self._item_done(item)
            self._open = None

    def _item_done(self, item: Json) -> bytes:
        self._done.append(item)
        return self._event("output_item.done", output_index=len(self._done) - 1, item=item)

    def _text_event(self, stage: str, item: Json, **data: Any) -> bytes:
        logprobs: Json = {"logprobs": []} if item["type"] == "message" else {}
        return self._part_event(f"{item['content'][0]['type']}.{stage}", item, **data, **logprobs)

    def _part_event(self, kind: str, item: Json, /, **data: Any) -> bytes:
        return self._event(kind, item_id=item["id"], output_index=len(self._done), content_index=0, **data)

    def _event(self, kind: str, /, **data: Any) -> bytes:
        event = {"type": f"response.{kind}", "sequence_number": next(self._sequence), **data}
        return b"event: response.%b\ndata: %b\n\n" % (kind.encode(), to_json(event))

    def _response(self, status: str, output: Sequence[Json]) -> Json:
        body, request = self._body, self._call.request
        echoed = ("instructions", "max_output_tokens", "metadata", "previous_response_id")
        return {
            "id": f"resp_{self._call.id}",
            "object": "response",
            "created_at": self._call.created,
            "model": self._model,
            "status": status,
            "output": output,
            "error": None,
            "incomplete_details": None,
            "usage": None,
            "tools": body.get("tools", []),
            "tool_choice": body.get("tool_choice", "auto"),
            "parallel_tool_calls": request.parallel_calls,
            "text": {"format": {"type": "text"}},
            "truncation": "disabled",
            **{name: body.get(name) for name in echoed},
        }


def _output(call_id: str, reply: Reply) -> list[Json]:
    """Return a reply as output items. An empty text is left out only beside calls."""
    message, status = reply.message, "incomplete" if reply.finish_reason == "length" else "completed"
    items = []
    if reasoning := message.get("reasoning_content"):
        items.append(_text_item(call_id, "reasoning_content", reasoning, "completed"))
    if message["content"] or not message.get("tool_calls"):
        items.append(_text_item(call_id, "content", message["content"], status))
    return items + [_call_item(f"fc_{i}_{call_id}", call) for i, call in enumerate(message.get("tool_calls", ()))]


def _text_item(call_id: str, field: str, text: str, status: str) -> Json:
    if field == "reasoning_content":
        part: Json = {"type": "reasoning_text", "text": text}
        return {"type": "reasoning", "id": f"rs_{call_id}", "summary": [], "content": [part]}
    part = {"type": "output_text", "text": text, "annotations": [], "logprobs": []}
    return {"type": "message", "id": f"msg_{call_id}", "role": "assistant", "status": status, "content": [part]}


def _call_item(id: str, call: Message) -> Json:
    named = {"call_id": call["id"], "name": call["function"]["name"], "arguments": fields.write_arguments(call)}
    return {"type": "function_call", "id": id, **named, "status": "completed"}
