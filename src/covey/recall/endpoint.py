"""A teacher behind an OpenAI-compatible endpoint, with a rate limit and retries."""

import functools
import json
import math
import os
import queue
import random
import ssl
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from datetime import UTC
from email.utils import parsedate_to_datetime
from typing import Any

import httpx

from covey.errors import InputError, RunError
from covey.recall.config import TeacherConfig
from covey.recall.teacher import Chat, Reply

FIRST_BACK_OFF = 1.0
LONGEST_BACK_OFF = 60.0


class Pacer:
    """Shared by all the workers: when the server tells one of them to wait, they all do."""

    def __init__(self, requests_per_minute: float | None) -> None:
        self._interval = 60 / requests_per_minute if requests_per_minute else 0.0
        self._next = 0.0
        self._lock = threading.Lock()

    def take_turn(self, stop: threading.Event) -> bool:
        """Wait until a request may go. False if told to stop first."""
        while not stop.is_set():
            with self._lock:
                now = time.monotonic()
                if (wait := self._next - now) <= 0:
                    self._next = now + self._interval
                    return True
            stop.wait(wait)
        return False

    def hold(self, seconds: float) -> None:
        with self._lock:
            self._next = max(self._next, time.monotonic() + seconds)


def back_off(attempt: int) -> float:
    """Doubles with each attempt. The jitter keeps workers that failed together from coming back together."""
    return min(FIRST_BACK_OFF * 2**attempt, LONGEST_BACK_OFF) * random.SystemRandom().uniform(0.75, 1.25)


def retry_after(headers: Mapping[str, str]) -> float | None:
    """The seconds that a server asks for, which it may give as a number or a date."""
    for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1.0)):
        with suppress(KeyError, ValueError):
            if math.isfinite(seconds := float(headers[name]) * unit):
                return max(seconds, 0.0)
    with suppress(KeyError, ValueError, OverflowError):
        date = parsedate_to_datetime(headers["retry-after"])
        return max(date.replace(tzinfo=date.tzinfo or UTC).timestamp() - time.time(), 0.0)
    return None


MAX_RESPONSE_BYTES = 4 * 2**20
LONGEST_WAIT = 600.0
_REFUSED = (400, 413, 422)
_PASSING = (408, 409, 425, 429)
_KEPT = "The replies so far are saved: run the command again to go on."


class _Passing(Exception):
    """A failure that another try may not meet."""

    def __init__(self, cause: str, wait: float | None = None, slows_all: bool = False) -> None:
        super().__init__(cause)
        self.wait, self.slows_all = wait, slows_all


class Endpoint:
    def __init__(self, config: TeacherConfig, warn: Callable[[str], None]) -> None:
        self._config, self._warn = config, warn
        try:
            base = httpx.URL(config.url or "")
        except httpx.InvalidURL as error:
            raise InputError(f"teacher.url: {error}") from None
        self._url = base.copy_with(path=base.path.rstrip("/").removesuffix("/chat/completions") + "/chat/completions")
        self._shown = str(self._url.copy_with(query=None))
        self._key = ""
        self._pacer = Pacer(config.requests_per_minute)
        self._settings: dict[str, Any] = {"max_tokens": config.max_new_tokens, "temperature": config.temperature}
        self._warned: set[str] = set()

    @property
    def identity(self) -> Sequence[object]:
        return self._shown, self._config.model, self._config.max_new_tokens, self._config.temperature

    def answer(self, chats: Sequence[Chat], on_reply: Callable[[int, Reply], None]) -> None:
        """After a failure, requests that are under way are still waited for, since they will be charged."""
        self._key = _api_key(self._config.api_key_env)
        waiting: queue.SimpleQueue[tuple[int, Chat]] = queue.SimpleQueue()
        done: queue.SimpleQueue[tuple[int, Reply] | Exception | None] = queue.SimpleQueue()
        for job in enumerate(chats):
            waiting.put(job)
        stop, failures = threading.Event(), []
        working = min(self._config.concurrency, len(chats))
        with self._client() as client:
            try:
                for _ in range(working):  # daemons, so that Ctrl-C need not wait for a slow server
                    threading.Thread(target=self._work, args=(client, waiting, done, stop), daemon=True).start()
                while working:
                    if (outcome := done.get()) is None:
                        working -= 1
                    elif isinstance(outcome, Exception):
                        failures.append(outcome)
                    else:
                        on_reply(*outcome)
            finally:
                stop.set()
        if failures:
            raise failures[0]

    def _client(self) -> httpx.Client:
        """It follows no redirect: the conversations and the key go only where the user said."""
        headers = {"Authorization": f"Bearer {self._key}"} if self._key else {}
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=self._config.concurrency)
        timeout = self._config.timeout
        return httpx.Client(headers=headers, timeout=timeout, limits=limits, verify=_tls(), follow_redirects=False)

    def _work(
        self, client: httpx.Client, waiting: queue.SimpleQueue, done: queue.SimpleQueue, stop: threading.Event
    ) -> None:
        try:
            while not stop.is_set():
                index, chat = waiting.get_nowait()
                if (reply := self._with_retries(client, chat, stop)) is not None:
                    done.put((index, reply))
        except queue.Empty:
            pass
        except Exception as error:  # raised again on the caller's thread
            stop.set()
            done.put(error)
        finally:
            done.put(None)

    def _with_retries(self, client: httpx.Client, chat: Chat, stop: threading.Event) -> Reply | None:
        attempt = 0
        while self._pacer.take_turn(stop):
            try:
                if (reply := self._request(client, chat)) is not None:
                    return reply
            except _Passing as failure:
                if attempt == self._config.retries:
                    raise RunError(f"{self._shown}: gave up at try {attempt + 1}: {failure}. {_KEPT}") from None
                wait = back_off(attempt) if failure.wait is None else failure.wait
                if wait > LONGEST_WAIT:
                    raise RunError(f"{self._shown}: asks for a wait of {wait:.0f} s: {failure}. {_KEPT}") from None
                if failure.slows_all:
                    self._pacer.hold(wait)
                self._warn_once(str(failure).partition(":")[0], f"{self._shown}: {failure}; trying again")
                stop.wait(wait)
                attempt += 1
        return None

    def _request(self, client: httpx.Client, chat: Chat) -> Reply | None:
        """None if the request should go again at once, with settings that this server takes."""
        settings = self._settings
        response, content = self._post(client, {"model": self._config.model, "messages": list(chat), **settings})
        status = response.status_code
        if response.is_success:
            return self._reply(content)
        cause = f"HTTP {status}: {self._complaint(content) or response.reason_phrase}"
        if status in _REFUSED:
            return None if self._adapt(settings, cause) else Reply(refusal=cause)
        if status in _PASSING or (status >= 500 and status != 501):
            wait = retry_after(response.headers)
            raise _Passing(cause, wait, slows_all=status == 429 or wait is not None)
        if status in (401, 403):
            advice = f"check ${self._config.api_key_env}" if self._key else "name the variable that holds your key"
            raise InputError(f"teacher.api_key_env: {self._shown} answers {cause}; {advice}")
        raise InputError(
            f"teacher.url: {self._shown} answers {cause}; check the URL, which often ends in /v1, and model"
        )

    def _post(self, client: httpx.Client, body: dict[str, Any]) -> tuple[httpx.Response, bytes]:
        # httpx times each read apart, so a server that trickles bytes would never time out.
        deadline, content = time.monotonic() + self._config.timeout, bytearray()
        too_slow = _Passing(f"no reply within teacher.timeout, {self._config.timeout:g} s")
        try:
            with client.stream("POST", self._url, json=body) as response:
                for chunk in response.iter_bytes():
                    content += chunk
                    if len(content) > MAX_RESPONSE_BYTES:
                        raise _Passing(f"the reply has more than {MAX_RESPONSE_BYTES:,} bytes")
                    if time.monotonic() > deadline:
                        raise too_slow
        except httpx.TimeoutException:
            raise too_slow from None
        except httpx.HTTPError as error:
            raise _Passing(f"the connection failed: {self._without_key(str(error))}") from None
        return response, bytes(content)

    def _reply(self, content: bytes) -> Reply:
        try:
            choice = json.loads(content)["choices"][0]
            text = choice["message"].get("content") or ""
            text = text if isinstance(text, str) else "".join(block.get("text") or "" for block in text)
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            raise _Passing(f"the reply is not a chat completion: {self._complaint(content)}") from None
        return Reply(text=self._without_key(text), truncated=choice.get("finish_reason") == "length")

    def _adapt(self, sent: dict[str, Any], cause: str) -> bool:
        """OpenAI's reasoning models take the token limit under another name, and no temperature."""
        if "support" not in cause.lower():
            return False
        if "max_tokens" in sent and "max_completion_tokens" in cause:
            self._settings = {k.replace("max_tokens", "max_completion_tokens"): v for k, v in self._settings.items()}
            return True
        if "temperature" in sent and "temperature" in cause:
            self._settings = {key: value for key, value in self._settings.items() if key != "temperature"}
            self._warn_once("temperature", f"{self._config.model} takes no temperature, so its own is used")
            return True
        return False

    def _complaint(self, content: bytes) -> str:
        text = content.decode(errors="replace")
        try:
            error = json.loads(text)["error"]
            text = str(error["message"] if isinstance(error, dict) else error)
        except (ValueError, LookupError, TypeError, RecursionError):
            pass
        return " ".join(self._without_key(text).split())[:300].rstrip(".")

    def _without_key(self, text: str) -> str:
        """Servers quote a key that they refuse. A short one is a stand-in, such as `none`, and may be a common word."""
        return text.replace(self._key, "[key]") if len(self._key) >= 8 else text

    def _warn_once(self, kind: str, text: str) -> None:
        if kind not in self._warned:
            self._warned.add(kind)
            self._warn(text)


@functools.cache
def _tls() -> ssl.SSLContext:
    """Reading the certificates takes longer than a local server does to answer."""
    return httpx.create_ssl_context()


def _api_key(variable: str | None) -> str:
    if variable is None:
        return ""
    key = os.environ.get(variable, "").strip()
    if not key:
        raise InputError(f"teacher.api_key_env: the environment variable {variable} is not set")
    if not (key.isascii() and key.isprintable()):
        raise InputError(f"teacher.api_key_env: ${variable} holds a line break or another character that no key has")
    return key
