"""What the server holds for one API key: its handler, and its recent calls."""

import asyncio
import hashlib
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from covey.serving.protocol import ApiError, Call, Handler, Request

MAX_CONCURRENT_CALLS = 256
MAX_STORED_CALLS = 1024
MAX_STORED_BYTES = 64 * 2**20


def closed_key() -> ApiError:
    message = "the API key is wrong or no longer valid; an episode's key ends with the episode"
    return ApiError(message, code="invalid_api_key", status=401)


@dataclass
class _Record:
    call: Call
    digest: bytes
    idempotency_key: str | None
    size: int
    """Roughly the bytes of the request, with any history that it inherited."""
    timer: asyncio.TimerHandle | None = None
    """Cancels the call unless a retry comes first."""

    @property
    def has_failed(self) -> bool:
        return self.call.cancelled() or (self.call.done() and self.call.exception() is not None)


class Key:
    """Passes each request to the handler once, however often it is retried.

    A call whose client has disconnected is cancelled after `patience` seconds, unless a retry takes it up. Only `close`
    may be called from outside the server's thread.
    """

    def __init__(self, handler: Handler, model: str, patience: float) -> None:
        self.model, self._handler, self._patience = model, handler, patience
        self._records: dict[str, _Record] = {}  # by call id, oldest first
        self._bytes = 0
        self._pending: set[Call] = set()
        self._lock, self._closed = threading.RLock(), False

    def close(self) -> None:
        """Cancel the unanswered calls. The handler gets no more once this returns."""
        with self._lock:
            self._closed = True
        for call in tuple(self._pending):
            call.cancel()

    def answered(self, id: str) -> Call | None:
        """Return the call with this id, if it has a reply and is still stored."""
        record = self._records.get(id)
        return record.call if record and record.call.done() and not record.has_failed else None

    def call_for(self, request: Request, body: bytes, is_retry: bool, idempotency_key: str | None) -> Call:
        """Return the call that a request repeats, or else start a new one."""
        digest = hashlib.sha256(body).digest()
        if (earlier := self._repeated(digest, is_retry, idempotency_key)) is not None:
            if not earlier.has_failed:
                return earlier.call
            self._forget(earlier)
        call = Call(request)
        size = max(len(body), sum(len(message["content"]) for message in request.messages))
        self._store(_Record(call, digest, idempotency_key, size))
        with self._lock:
            if self._closed:
                call.cancel()
            elif len(self._pending) >= MAX_CONCURRENT_CALLS:
                message = f"this key has {MAX_CONCURRENT_CALLS} calls in progress, the limit"
                call.refuse(ApiError(message, code="rate_limit_exceeded", status=429))
            else:
                self._pending.add(call)
                call.add_done_callback(self._pending.discard)  # type: ignore[arg-type]
                self._hand_over(call)
        return call

    @contextmanager
    def waiting(self, call: Call, listener: Callable[[], object]) -> Iterator[None]:
        """Mark a block in which a client waits for a call."""
        record = self._records.get(call.id)
        if record is not None and record.timer is not None:
            record.timer.cancel()
        call.listeners.add(listener)
        try:
            yield
        finally:
            call.listeners.remove(listener)
            if record is not None and not call.listeners and not call.done():
                record.timer = asyncio.get_running_loop().call_later(self._patience, call.cancel)

    def _hand_over(self, call: Call) -> None:
        try:
            self._handler(call)
        except BaseException:
            call.cancel()
            raise

    def _repeated(self, digest: bytes, is_retry: bool, idempotency_key: str | None) -> _Record | None:
        if idempotency_key is not None:
            found = next((each for each in self._records.values() if each.idempotency_key == idempotency_key), None)
            if found is not None and found.digest != digest:
                raise ApiError("this Idempotency-Key was used for a different request", code="idempotency_error")
            return found
        if not is_retry:
            return None
        # An agent may send one request many times to get many samples. A retry belongs to one that lost its client.
        same = [each for each in self._records.values() if each.digest == digest]
        lost = [each for each in same if not each.call.delivered and not each.call.listeners]
        return min(lost, key=lambda each: each.has_failed) if lost else same[-1] if same else None

    def _store(self, record: _Record) -> None:
        while len(self._records) >= MAX_STORED_CALLS or self._bytes + record.size > MAX_STORED_BYTES:
            if (oldest := next((each for each in self._records.values() if each.call.done()), None)) is None:
                break
            self._forget(oldest)
        self._records[record.call.id] = record
        self._bytes += record.size

    def _forget(self, record: _Record) -> None:
        self._bytes -= self._records.pop(record.call.id).size
