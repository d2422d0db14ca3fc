"""The one client through which Covey asks another model for text, such as a judge or recall's teacher.

It caches the replies of a `ChatBackend`, which is an endpoint (`openai_client.py`) or a model in this process.
"""

import hashlib
import json
import re
import sqlite3
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, replace
from os import PathLike
from typing import Annotated, Any, Protocol, Self
from urllib.parse import urlsplit

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, field_validator, model_validator

from covey.errors import InputError, RunError
from covey.types import Message
from covey.utils import plugins
from covey.utils.settings import Section, SettingError, absolute_if_present

LOCAL_MAX_NEW_TOKENS = 512

# A local model needs the engine, which lies above the rewards that use this client. So, like a built-in reward, a
# back end is imported by name.
_ENDPOINT, _LOCAL = "covey.utils.openai_client:ChatEndpoint", "covey.training.local_chat:LocalChatModel"

Chat = Sequence[Message]
Identity = Sequence[object]
"""Everything except the question that a reply depends on."""


class ChatSettings(Section):
    """Where a chat model is, and how to ask it."""

    model: Annotated[str, Field(min_length=1)]
    """A Hub name or folder, which runs on Covey's engine. With `url`, the name that the endpoint knows."""
    url: str | None = None
    """An OpenAI-compatible endpoint, as in `http://localhost:8000/v1`. Your data is sent there."""
    api_key_env: str | None = None
    """The environment variable that holds the key, which is never saved or printed. It has no default, so that no key
    goes to an endpoint unasked."""

    max_new_tokens: PositiveInt | None = None
    """The token limit per reply. By default 512 for a local model, and the server's own for an endpoint. It is sent as
    `max_tokens`, so leave it unset for OpenAI's reasoning models."""
    temperature: NonNegativeFloat | None = None
    """The sampling temperature. By default 0 (greedy) for a local model, and the server's own for an endpoint."""

    concurrency: Annotated[int, Field(ge=1, le=256)] = 8
    """The number of concurrent requests, or a local model's batch size."""
    requests_per_minute: Annotated[float, Field(ge=0.1)] | None = None
    """The rate limit, including retries. Requests are spaced evenly. By default there is no limit."""
    timeout: Annotated[PositiveFloat, Field(le=86_400)] = 120.0
    """The time limit per request to an endpoint, in seconds."""
    retries: Annotated[int, Field(ge=0, le=100)] = 5
    """How many times a failed request to an endpoint is retried."""

    @model_validator(mode="before")
    @classmethod
    def _resolve_folder(cls, table: Any) -> Any:
        is_local = isinstance(table, dict) and "model" in table and table.get("url") is None
        return {**table, "model": absolute_if_present(table["model"])} if is_local else table

    @field_validator("url")
    @classmethod
    def _check_url(cls, url: str | None) -> str | None:
        if url is None:
            return None
        parts = urlsplit(url.strip())
        if parts.username or parts.password:
            raise ValueError("contains a password, which would be saved with the settings; use api_key_env")
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
            raise ValueError("should start with http:// or https:// and a host, as in http://localhost:8000/v1")
        return url.strip()

    @field_validator("api_key_env")
    @classmethod
    def _check_variable(cls, name: str | None) -> str | None:
        if name is not None and not re.fullmatch(r"[A-Z_][A-Z0-9_]*|[a-z_]+", name):  # a key must not be echoed
            raise ValueError("should be the name of an environment variable, such as OPENAI_API_KEY, and not the key")
        return name

    @model_validator(mode="after")
    def _check_endpoint_settings(self) -> Self:
        for key in ("api_key_env", "requests_per_minute"):
            if self.url is None and getattr(self, key) is not None:
                raise SettingError(key, "applies only to an endpoint; set url too")
        return self


@dataclass(frozen=True)
class Question:
    """A chat for a model to reply to. An endpoint reads only `chat`."""

    chat: Chat
    prefill: str = ""
    """Text that starts the reply."""
    candidates: tuple[str, ...] = ()
    """If there are any, the reply's text is a JSON list of the log-probability of each after the prefill."""


@dataclass(frozen=True, kw_only=True)
class ChatReply:
    """A model's reply to one question, or the reason that there is none."""

    text: str = ""
    truncated: bool = False
    refusal: str | None = None
    """Why this one question was rejected, for example because it is too long for the model."""
    outage: str | None = None
    """Why the endpoint gave no reply, if the cause did not lie in the question."""
    cached: bool = False
    prompt_tokens: int = 0
    reply_tokens: int = 0
    """Both counts are 0 for a cached reply, and if the endpoint does not report them."""


OnReply = Callable[[int, ChatReply], None]


class ChatBackend(Protocol):
    """A model that answers questions. Several threads may use it at once."""

    @property
    def identities(self) -> Sequence[Identity]:
        """Replies are cached under the first identity, and looked up under each in turn."""

    def check(self) -> None:
        """Raise `InputError` or `RunError` with the cause, unless the model can answer."""

    def answer(self, questions: Sequence[Question], on_reply: OnReply) -> None:
        """Call `on_reply` with each question's index and reply, in any order, on the caller's thread."""

    def cancel(self) -> None:
        """Make the calls of `answer` that wait for an endpoint raise `CancelledError`."""


class ChatClient:
    """Asks a model each distinct question once, from any number of threads.

    Args:
        section: the config table that messages name, such as `teacher`.
        cache: a SQLite file that keeps each reply as it arrives, and questions only as hashes. Without one, replies
            are kept for as long as the client is.
        survives_outages: whether an endpoint that fails gives replies with an `outage`, instead of raising.
    """

    def __init__(
        self,
        settings: ChatSettings,
        section: str,
        warn: Callable[[str], None],
        cache: str | PathLike[str] | None = None,
        survives_outages: bool = False,
    ) -> None:
        self.backend: ChatBackend = (
            plugins.load(_ENDPOINT)(settings, section, warn, survives_outages)
            if settings.url
            else plugins.load(_LOCAL)(settings, section)
        )
        self._path, self._section = cache or "", section  # SQLite takes "" for a temporary file
        self._lock = threading.Lock()
        self._asked: dict[str, Future[ChatReply]] = {}  # the questions that are under way
        with self._cache_access():
            self._database = sqlite3.connect(self._path, timeout=60, isolation_level=None, check_same_thread=False)
            weakref.finalize(self, self._database.close)
            self._database.execute(
                "CREATE TABLE IF NOT EXISTS replies (key TEXT PRIMARY KEY, text TEXT, truncated INT)"
            )

    def replies(
        self, questions: Sequence[Question], on_reply: Callable[[ChatReply], None] = lambda _: None
    ) -> list[ChatReply]:
        """Return a reply per question. `on_reply` gets each distinct one as it arrives, the cached ones first."""
        keys = [_cache_key(self.backend.identities[0], question) for question in questions]
        distinct = dict(zip(keys, questions, strict=True))
        with self._cache_access():
            known = {key: reply for key, question in distinct.items() if (reply := self._look_up(question))}
            awaited = {key: self._asked[key] for key in distinct if key not in known and key in self._asked}
            missing = [key for key in distinct if key not in known and key not in awaited]
            self._asked |= {key: Future() for key in missing}

        def keep(index: int, reply: ChatReply) -> None:
            with self._cache_access():
                if reply.refusal is None and reply.outage is None:  # these cost nothing, and may not happen again
                    row = missing[index], json.dumps(reply.text), reply.truncated
                    self._database.execute("INSERT OR REPLACE INTO replies VALUES (?, ?, ?)", row)
                self._asked.pop(missing[index]).set_result(reply)
                known[missing[index]] = reply
            on_reply(reply)

        try:
            for reply in list(known.values()):
                on_reply(reply)
            if missing:
                self.backend.answer([distinct[key] for key in missing], keep)
        except BaseException as error:
            with self._lock:
                for key in set(missing) - known.keys():
                    self._asked.pop(key).set_exception(error)
            raise
        known |= {key: _reused(future.result()) for key, future in awaited.items()}
        replies = []
        for key in keys:
            replies.append(known[key])
            known[key] = _reused(known[key])
        return replies

    def _look_up(self, question: Question) -> ChatReply | None:
        for identity in self.backend.identities:
            key = _cache_key(identity, question)
            if row := self._database.execute("SELECT text, truncated FROM replies WHERE key = ?", (key,)).fetchone():
                return ChatReply(text=json.loads(row[0]), truncated=bool(row[1]), cached=True)
        return None

    @contextmanager
    def _cache_access(self) -> Iterator[None]:
        try:
            with self._lock:
                yield
        except sqlite3.OperationalError as error:
            raise RunError(f"{self._path or f'the cache of {self._section}'}: cannot be used: {error}") from None
        except sqlite3.DatabaseError as error:
            raise InputError(f"{self._path}: is damaged ({error}); delete it to ask the model again") from None


def _reused(reply: ChatReply) -> ChatReply:
    return replace(reply, cached=True, prompt_tokens=0, reply_tokens=0)


def _cache_key(identity: Identity, question: Question) -> str:
    """The prefill of a question without candidates is left out, since it follows from the chat."""
    choice = [question.prefill, question.candidates] if question.candidates else []
    return hashlib.sha256(json.dumps([identity, question.chat, *choice]).encode()).hexdigest()
