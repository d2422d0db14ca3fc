"""Calling environments. Each one that may block gets its own thread, so that it delays only its own episode."""

import ctypes
import inspect
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from queue import Empty, SimpleQueue
from typing import Any

from covey.rewards.results import Fault
from covey.utils import aio

EnvCall = Callable[[], Any]


class EnvExecutor:
    """Runs one call at a time per episode, each within `timeout` seconds. A failed call's result is a `Fault`."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._threads: dict[int, _EnvThread] = {}
        self._deadlines: dict[int, float] = {}
        self._results: SimpleQueue[tuple[int, Any]] = SimpleQueue()

    @property
    def pending(self) -> int:
        """The number of calls whose results have not been collected."""
        return len(self._deadlines)

    def submit(self, index: int, function: EnvCall, instant: bool) -> None:
        """Start a call for the episode with this index. An `instant` call runs in this thread, with no time limit."""
        self._deadlines[index] = time.monotonic() + self._timeout
        if instant:
            self._results.put((index, _call_safely(function, lambda future: future.result())))
            return
        if index not in self._threads:
            self._threads[index] = _EnvThread(lambda result: self._results.put((index, result)))
        self._threads[index].inbox.put(function)

    def results(self, at_least: int) -> list[tuple[int, Any]]:
        """Wait for `at_least` calls to finish or time out, and return all ready results in index order."""
        found: dict[int, Any] = {}
        while self._deadlines:
            enough = len(found) >= at_least
            try:
                wait = 0 if enough else max(0, min(self._deadlines.values()) - time.monotonic())
                index, result = self._results.get(timeout=wait) if wait else self._results.get_nowait()
                if self._deadlines.pop(index, None) is not None:
                    found[index] = result
            except Empty:
                found |= self._time_out()
                if enough:
                    break
        return sorted(found.items())

    def release(self, index: int, last_call: EnvCall | None = None) -> None:
        """End the episode's thread, after an optional last call whose result is ignored."""
        if (thread := self._threads.pop(index, None)) is not None:
            thread.inbox.put(last_call)
            thread.inbox.put(None)

    def _time_out(self) -> dict[int, Fault]:
        now = time.monotonic()
        overdue = [index for index, deadline in self._deadlines.items() if deadline <= now]
        for index in overdue:
            del self._deadlines[index]
            self._threads.pop(index).abandon()
        fault = Fault("timeout", f"timed out after {self._timeout:g} s (rollout.environment_timeout)")
        return dict.fromkeys(overdue, fault)


class _EnvThread(threading.Thread):
    def __init__(self, on_result: Callable[[Any], None]) -> None:
        super().__init__(name="covey-environment", daemon=True)
        self.inbox: SimpleQueue[EnvCall | None] = SimpleQueue()
        self._on_result = on_result
        self._awaited: Future[Any] | None = None
        self.start()

    def run(self) -> None:
        while (function := self.inbox.get()) is not None:
            self._on_result(_call_safely(function, self._wait))

    def abandon(self) -> None:
        """Interrupt the running call. A thread that is blocked in a system call stays blocked until that returns."""
        ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(self.ident or 0), ctypes.py_object(SystemExit))
        if self._awaited is not None:
            self._awaited.cancel()
        self.inbox.put(None)

    def _wait(self, future: Future[Any]) -> Any:
        self._awaited = future
        return future.result()


def _call_safely(function: EnvCall, wait: Callable[[Future[Any]], Any]) -> Any:
    try:
        result = function()
        return wait(aio.start(result)) if inspect.isawaitable(result) else result
    except KeyboardInterrupt:
        raise
    except BaseException as error:  # also sys.exit(), and the timeouts that some libraries raise
        return Fault.of(error)
