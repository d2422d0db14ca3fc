"""What a handler is asked, and what it answers. Nothing here depends on HTTP or on a dialect."""

import secrets
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Literal, Self

from covey.types import Message, Turn

TEXT_FIELDS = ("reasoning_content", "content")
"""The parts of a reply that are text, in the order in which a model writes them."""


class ApiError(Exception):
    """A call that gets no reply. The client receives it as one of OpenAI's errors, with `param` naming the field."""

    def __init__(self, message: str, param: str | None = None, *, code: str | None = None, status: int = 400) -> None:
        self.message = f"{param}: {message}" if param else message
        self.param, self.code, self.status = param, code, status
        super().__init__(self.message)

    def as_json(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        return {"error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}}


def context_length_exceeded(prompt_tokens: int, context: int) -> ApiError:
    """Return the error for a prompt that leaves no room for a reply. Agent frameworks match on OpenAI's wording."""
    return ApiError(
        f"This model's maximum context length is {context} tokens. However, your messages resulted in "
        f"{prompt_tokens} tokens, which leaves no room for a reply. Please reduce the length of the messages.",
        "messages",
        code="context_length_exceeded",
    )


@dataclass(frozen=True, kw_only=True)
class Request:
    """A validated request for one reply."""

    messages: Sequence[Message]
    """The roles are `system`, `user`, `assistant` and `tool`, and `content` is always a string. An assistant message
    has the form of `Turn.message`, with each call's arguments parsed unless they are no JSON object. If the last
    message is the assistant's, the reply is a new message after it."""
    model: str | None = None
    """The name that the client gave, which need not be the served model's."""
    tools: Sequence[Mapping[str, Any]] | None = None
    """Function schemas for the chat template. None if the request has no say, and empty if it forbids calls."""
    parallel_calls: bool = True
    max_tokens: int | None = None
    stop: tuple[str, ...] = ()
    settings: Mapping[str, Any] = field(default_factory=dict)
    """Those of `temperature`, `top_p`, `top_k`, `seed`, `reasoning_effort` and `verbosity` that the client set. A
    handler may use others, and says so in `Reply.settings`."""
    stream: bool = False
    """Whether the client would read what `Call.show` is given."""


@dataclass(frozen=True, kw_only=True)
class Reply:
    """The answer to a request, as its client will see it."""

    message: Message
    """In the form of `Turn.message`. A client sends this back as history, perhaps without its reasoning."""
    finish_reason: Literal["stop", "length", "tool_calls"]
    prompt_tokens: int
    completion_tokens: int
    settings: Mapping[str, Any]
    """The settings that it was sampled with. The server warns of any that the request asked for in vain."""

    @classmethod
    def of(cls, request: Request, turn: Turn, settings: Mapping[str, Any]) -> Self:
        """Build the reply from a turn, without the request's stop string or any call that it does not allow."""
        texts = {name: before_stop(turn.message.get(name) or "", request.stop) for name in TEXT_FIELDS}
        calls = list(turn.message.get("tool_calls", ()))[: None if request.parallel_calls else 1]
        parts = {name: value for name, value in {**texts, "tool_calls": calls}.items() if value}
        return cls(
            message={"role": "assistant", "content": "", **parts},
            finish_reason="tool_calls" if calls else "length" if turn.truncated else "stop",
            prompt_tokens=len(turn.prompt_ids),
            completion_tokens=len(turn.response_ids),
            settings=settings,
        )


def before_stop(text: str, stop: Sequence[str]) -> str:
    """Return a text up to the first of the stop strings in it."""
    return text[: min((index for string in stop if (index := text.find(string)) >= 0), default=None)]


class Call(Future[Reply]):
    """A request, and the future of its reply. Any thread may answer it.

    A client's retries all wait on one call, so a handler sees it once. The server cancels it when its key is closed, or
    when its client has disconnected and not come back.
    """

    def __init__(self, request: Request) -> None:
        super().__init__()
        self.request, self.id, self.created = request, secrets.token_hex(12), int(time.time())
        self.delivered = False
        """Whether the reply was sent to a client that was still connected. It is set before the client can read it."""
        self.partial: Message = {}
        self.listeners: set[Callable[[], object]] = set()
        """One for each client that is waiting. It is called when there is more to send."""
        self.add_done_callback(_notify)

    def show(self, partial: Message) -> None:
        """Stream the text fields of the reply so far. A field that changes, other than by growing, is sent again."""
        self.partial = partial
        _notify(self)

    def answer(self, reply: Reply) -> None:
        """Give the reply. It is dropped if the call has been cancelled."""
        with suppress(InvalidStateError):
            self.set_result(reply)

    def refuse(self, error: ApiError) -> None:
        """Fail the call, unless it has been answered or cancelled."""
        with suppress(InvalidStateError):
            self.set_exception(error)


def _notify(call: Any) -> None:
    for listener in tuple(call.listeners):
        listener()


Handler = Callable[[Call], object]
"""Takes a call to answer later. It runs on the server's thread, so it should only pass the call on."""
