"""A client for OpenAI-compatible chat endpoints, with a concurrency limit, a rate limit and bounded retries.

Importing `openai` is slow, so import this module only where a request is about to be made.
"""

import asyncio
import json
import math
import os
import random
import re
import time
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import suppress
from datetime import UTC
from email.utils import parsedate_to_datetime
from typing import Any, Self

import httpx2
import openai

from covey.errors import InputError, RunError
from covey.types import ChatReply, Message

FIRST_BACKOFF = 1.0  # seconds
MAX_BACKOFF = 60.0
MAX_RETRY_AFTER = 600.0
MAX_RESPONSE_BYTES = 4 * 2**20

_REFUSED = (400, 413, 422)
_RETRYABLE = (408, 409, 425, 429)
# Providers report an empty account as 402, 400, 403 or 429.
_NO_CREDIT = re.compile(rb"credit balance is too low|insufficient[ _](?:balance|credit|quota)", re.IGNORECASE)
_SENT_HEADERS = ("host", "accept", "connection", "content-length", "content-type", "user-agent")


class _RetryableError(Exception):
    """A failure that may not happen again. With `pauses_all`, every request waits, and not only this one."""

    def __init__(self, cause: str, wait: float | None = None, pauses_all: bool = False) -> None:
        super().__init__(cause)
        self.wait, self.pauses_all = wait, pauses_all


class ChatClient:
    """Sends chat completion requests to one model. Open it with `async with`, always on the same event loop.

    It follows no redirects and sends no `OPENAI_*` variable unasked, so prompts and keys go only where the user said.
    `section` is the config table that error messages name, such as `teacher`. `timeout` is in seconds per attempt.
    """

    def __init__(
        self,
        url: str,
        model: str,
        *,
        section: str,
        api_key_env: str | None,
        concurrency: int,
        requests_per_minute: float | None,
        timeout: float,
        retries: int,
        warn: Callable[[str], None],
    ) -> None:
        try:
            given = httpx2.URL(url)
        except httpx2.InvalidURL as error:
            raise InputError(f"{section}.url: {error}") from None
        path = given.path.rstrip("/").removesuffix("/chat/completions") + "/chat/completions"
        self._request_url = given.copy_with(path=path)
        self.url = str(self._request_url.copy_with(query=None))
        """The endpoint without its query, which may hold a secret."""
        self._model, self._section, self._api_key_env = model, section, api_key_env
        self._concurrency, self._timeout, self._retries, self._warn = concurrency, timeout, retries, warn
        self._interval = 60 / requests_per_minute if requests_per_minute else 0.0
        self._next_request_time = 0.0
        self._warned: set[str] = set()

    async def __aenter__(self) -> Self:
        self._key = self._read_key()
        self._slots, self._draining = asyncio.Semaphore(self._concurrency), asyncio.Event()
        http_client = openai.DefaultAsyncHttpx2Client(
            follow_redirects=False, event_hooks={"request": [self._set_headers], "response": [_limit_size]}
        )
        # Retries are ours, because they count towards the rate limit. `_set_headers` replaces the key.
        self._openai = openai.AsyncOpenAI(
            base_url=self.url, api_key="unused", max_retries=0, timeout=None, http_client=http_client
        )
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._openai.close()

    async def complete(self, messages: Sequence[Message], **parameters: Any) -> ChatReply:
        """Request one reply. Parameters that are `None` are not sent, and a request is never rewritten.

        Raises `InputError` for a wrong URL, model or key, and `RunError` when retries or credit run out.
        """
        body = {"model": self._model, "messages": list(messages)}
        body |= {name: value for name, value in parameters.items() if value is not None}
        async with self._slots:
            attempt = 0
            while True:
                await self._wait_for_rate_limit()
                try:
                    return await self._request(body)
                except _RetryableError as error:
                    await self._wait_to_retry(error, attempt)
                attempt += 1

    def drain(self) -> None:
        """Cancel the calls that are waiting to send. Requests in flight still finish, since they will be charged."""
        self._draining.set()

    async def _request(self, body: Mapping[str, Any]) -> ChatReply:
        try:
            # httpx times each read separately, so a server that trickles bytes would never time out.
            async with asyncio.timeout(self._timeout):
                content = await self._openai.post(str(self._request_url), body=body, cast_to=bytes)
        except openai.APIStatusError as error:
            return self._handle_status(error.response)
        except TimeoutError:
            raise _RetryableError(f"no reply within {self._section}.timeout, {self._timeout:g} s") from None
        except openai.APIConnectionError as error:
            cause = self._redact(str(error.__cause__ or error) or type(error.__cause__).__name__)
            raise _RetryableError(f"the connection failed: {cause}") from None
        try:
            choice = json.loads(content)["choices"][0]
            text = choice["message"].get("content") or ""
            text = text if isinstance(text, str) else "".join(block.get("text") or "" for block in text)
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            raise _RetryableError(f"the reply is not a chat completion: {self._error_text(content)}") from None
        return ChatReply(text=self._redact(text), truncated=choice.get("finish_reason") == "length")

    def _handle_status(self, response: httpx2.Response) -> ChatReply:
        """Return a refusal if only this request is at fault, and otherwise raise."""
        status = response.status_code
        cause = f"HTTP {status}: {self._error_text(response.content) or response.reason_phrase}"
        if status == 402 or _NO_CREDIT.search(response.content):
            raise RunError(f"{self.url}: the account is out of credit ({cause}); top up its balance")
        if status in _REFUSED:
            return ChatReply(refusal=cause)
        if status in _RETRYABLE or (status >= 500 and status != 501):
            wait = retry_after(response.headers)
            raise _RetryableError(cause, wait, pauses_all=status == 429 or wait is not None)
        if status in (401, 403):
            advice = f"check ${self._api_key_env}" if self._key else "name the variable that holds your key"
            raise InputError(f"{self._section}.api_key_env: {self.url} returned {cause}; {advice}")
        raise InputError(
            f"{self._section}.url: {self.url} returned {cause}; check the model and the URL, which often ends in /v1"
        )

    async def _wait_for_rate_limit(self) -> None:
        while (wait := self._next_request_time - time.monotonic()) > 0:
            await self._sleep(wait)
        if self._draining.is_set():
            raise asyncio.CancelledError
        self._next_request_time = time.monotonic() + self._interval

    async def _wait_to_retry(self, error: _RetryableError, attempt: int) -> None:
        if attempt == self._retries:
            raise RunError(f"{self.url}: gave up after attempt {attempt + 1}: {error}") from None
        wait = backoff(attempt) if error.wait is None else error.wait
        if wait > MAX_RETRY_AFTER:
            raise RunError(
                f"{self.url}: asks to retry after {wait:.0f} s, which is too long to wait: {error}"
            ) from None
        if error.pauses_all:
            self._next_request_time = max(self._next_request_time, time.monotonic() + wait)
        if (kind := str(error).partition(":")[0]) not in self._warned:
            self._warned.add(kind)
            self._warn(f"{self.url}: {error}; retrying")
        await self._sleep(wait)

    async def _sleep(self, seconds: float) -> None:
        with suppress(TimeoutError):
            await asyncio.wait_for(self._draining.wait(), seconds)
        if self._draining.is_set():
            raise asyncio.CancelledError

    async def _set_headers(self, request: httpx2.Request) -> None:
        """Drop the headers that `openai` takes from the environment, which are meant for another server."""
        for name in set(request.headers) - set(_SENT_HEADERS):
            del request.headers[name]
        request.headers["Accept-Encoding"] = "identity"  # the size limit counts bytes as they arrive
        if self._key:
            request.headers["Authorization"] = f"Bearer {self._key}"

    def _read_key(self) -> str:
        if (variable := self._api_key_env) is None:
            return ""
        key = os.environ.get(variable, "").strip()
        if not key:
            raise InputError(f"{self._section}.api_key_env: the environment variable {variable} is not set")
        if not (key.isascii() and key.isprintable()):
            raise InputError(f"{self._section}.api_key_env: ${variable} contains a line break or a non-ASCII character")
        return key

    def _error_text(self, content: bytes) -> str:
        text = content.decode(errors="replace")
        with suppress(ValueError, LookupError, TypeError, RecursionError):
            error = json.loads(text)["error"]
            text = str(error["message"] if isinstance(error, dict) else error)
        return " ".join(self._redact(text).split())[:300].rstrip(".")

    def _redact(self, text: str) -> str:
        """Hide the key, which servers quote when they reject it. A short key is a placeholder such as `none`."""
        return text.replace(self._key, "[key]") if len(self._key) >= 8 else text


def backoff(attempt: int) -> float:
    """Return the seconds to wait after a failed attempt, counted from 0: exponential, with jitter."""
    return min(FIRST_BACKOFF * 2**attempt, MAX_BACKOFF) * random.SystemRandom().uniform(0.75, 1.25)


def retry_after(headers: Mapping[str, str]) -> float | None:
    """Return the seconds that a server asks us to wait, which it may give as a number or a date."""
    for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1.0)):
        with suppress(KeyError, ValueError):
            if math.isfinite(seconds := float(headers[name]) * unit):
                return max(seconds, 0.0)
    with suppress(KeyError, ValueError, OverflowError):
        date = parsedate_to_datetime(headers["retry-after"])
        return max(date.replace(tzinfo=date.tzinfo or UTC).timestamp() - time.time(), 0.0)
    return None


async def _limit_size(response: httpx2.Response) -> None:
    response.stream = _LimitedStream(response.stream)


class _LimitedStream(httpx2.AsyncByteStream):
    """A response body that raises once it passes `MAX_RESPONSE_BYTES`."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream

    async def __aiter__(self) -> AsyncIterator[bytes]:
        size = 0
        async for chunk in self._stream:
            if (size := size + len(chunk)) > MAX_RESPONSE_BYTES:
                raise httpx2.ReadError(f"the reply has more than {MAX_RESPONSE_BYTES:,} bytes")
            yield chunk

    async def aclose(self) -> None:
        await self._stream.aclose()
