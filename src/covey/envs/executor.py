"""Where environments run. One that may wait has a thread of its own, so that it holds up only its episode."""

import ctypes
import inspect
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from queue import Empty, SimpleQueue
from typing import Any

from covey.rewards.results import Fault
from covey.utils import aio as awaiting

EnvCall = Callable[[], Any]


class EnvExecutor:
    """Runs one call at a time for each episode. A call's answer is its result, or a `Fault`."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._threads: dict[int, _Thread] = {}
        self._deadlines: dict[int, float] = {}
        self._answers: SimpleQueue[tuple[int, Any]] = SimpleQueue()

    @property
    def pending(self) -> int:
        return len(self._deadlines)

    def call(self, episode: int, function: EnvCall, instant: bool) -> None:
        self._deadlines[episode] = time.monotonic() + self._timeout
        if instant:
            self._answers.put((episode, _attempt(function, lambda future: future.result())))
            return
        if episode not in self._threads:
            self._threads[episode] = _Thread(lambda answer: self._answers.put((episode, answer)))
        self._threads[episode].inbox.put(function)

    def answers(self, at_least: int) -> list[tuple[int, Any]]:
        """Those that have come, in the order of their episodes. A call that is out of time is given up."""
        found: dict[int, Any] = {}
        while self._deadlines:
            enough = len(found) >= at_least
            try:
                wait = 0 if enough else max(0, min(self._deadlines.values()) - time.monotonic())
                episode, answer = self._answers.get(timeout=wait) if wait else self._answers.get_nowait()
                if self._deadlines.pop(episode, None) is not None:
                    found[episode] = answer
            except Empty:
                found |= self._give_up()
                if enough:
                    break
        return sorted(found.items())

    def dismiss(self, episode: int, last: EnvCall | None = None) -> None:
        """End the episode's thread, after a last call that nobody waits for."""
        if (thread := self._threads.pop(episode, None)) is not None:
            thread.inbox.put(last)
            thread.inbox.put(None)

    def _give_up(self) -> dict[int, Fault]:
        now = time.monotonic()
        overdue = [episode for episode, deadline in self._deadlines.items() if deadline <= now]
        for episode in overdue:
            del self._deadlines[episode]
            self._threads.pop(episode).abandon()
        fault = Fault("timeout", f"gave no answer in {self._timeout:g} s (rollout.environment_timeout)")
        return dict.fromkeys(overdue, fault)


class _Thread(threading.Thread):
    def __init__(self, answer: Callable[[Any], None]) -> None:
        super().__init__(name="covey-environment", daemon=True)
        self.inbox: SimpleQueue[EnvCall | None] = SimpleQueue()
        self._answer = answer
        self._awaited: Future[Any] | None = None
        self.start()

    def run(self) -> None:
        while (function := self.inbox.get()) is not None:
            self._answer(_attempt(function, self._wait))

    def abandon(self) -> None:
        """Python code is interrupted. A thread that is stuck in a system call stays so, until that returns."""
        ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(self.ident or 0), ctypes.py_object(SystemExit))
        if self._awaited is not None:
            self._awaited.cancel()
        self.inbox.put(None)

    def _wait(self, future: Future[Any]) -> Any:
        self._awaited = future
        return future.result()


def _attempt(function: EnvCall, wait: Callable[[Future[Any]], Any]) -> Any:
    try:
        result = function()
        return wait(awaiting.start(result)) if inspect.isawaitable(result) else result
    except KeyboardInterrupt:
        raise
    except BaseException as error:  # also sys.exit(), and the timeouts that some libraries raise
        return Fault.of(error)
