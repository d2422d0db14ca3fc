"""Running `task.agent` in a host, and replacing a host that an episode has broken.

A function that the config names is hosted in a worker process, where it can neither crash the trainer nor hold its
GIL. A function that was passed from Python is hosted in a thread, since it may use the caller's objects.

Episodes share their host, so one of them can take the others down. Those then start again in a new host. If the culprit
is not known, they are split between two hosts, and so on until it is alone.
"""

import itertools
import os
import socket
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import cloudpickle

from covey.envs.config import Named
from covey.errors import InputError
from covey.rewards.failures import Warn
from covey.rewards.results import Fault
from covey.rewards.runner import LOAD_SECONDS
from covey.rollout.agents import host
from covey.rollout.agents.host import BEAT_SECONDS, UNKNOWN, Beat, Ended, Start, Stop
from covey.rollout.agents.launching import QUIET_VARIABLES, Outcome, Restart
from covey.types import Endpoint, Problem
from covey.utils.workers import MessageChannel, WorkerProcess, describe_exit, wait_for_messages

_GRACE_SECONDS = 1.0  # for a stopped episode to let go, or for a host to exit
_WARN_AFTER_SECONDS = 5.0
_BLOCKING = (
    "the agent is blocking the event loop that all its episodes share, so they wait for each other; await its slow "
    "calls, or make it a plain function"
)
_ids = itertools.count()


class FunctionLauncher:
    """Starts the function's episodes. It is imported at once, so that a broken file is refused before a model loads."""

    def __init__(self, function: Named, timeout: float, warn: Warn) -> None:
        if host.is_own_process:
            raise InputError('it starts Covey when imported; put that call under `if __name__ == "__main__":`')
        self._function, self._timeout, self._warn = function, timeout, warn
        self._has_warned = False
        self._hosts = [self._new_host("")]
        try:
            if (fault := self._hosts[0].wait_until_loaded()) is not None:
                raise InputError(f"task.agent: {fault.summary}")
        except BaseException:
            self.close()
            raise

    def start(self, problem: Problem, endpoint: Endpoint, post: Callable[[Outcome], None], place: str) -> "_Run":
        id = next(_ids)
        try:
            message = cloudpickle.dumps(Start(id, problem, endpoint))
        except Exception as error:
            raise InputError(f"{problem.id}: the row cannot be copied for the agent ({error})") from None
        while True:
            for supervisor in self._hosts:
                if supervisor.place == place and (run := supervisor.admit(id, message, post)):
                    return run
            self._hosts = [*(each for each in self._hosts if each.is_alive()), self._new_host(place)]

    def close(self) -> None:
        for supervisor in self._hosts:
            supervisor.is_closing = True
        for supervisor in self._hosts:
            supervisor.join()

    def _new_host(self, place: str) -> "_Supervisor":
        return _Supervisor(self._function, place, self._timeout, self._warn_of_blocking)

    def _warn_of_blocking(self) -> None:
        if not self._has_warned:
            self._has_warned = True
            self._warn(_BLOCKING)


@dataclass
class _Run:
    id: int
    supervisor: "_Supervisor"
    post: Callable[[Outcome], None]
    admitted_at: float
    held_up_at: float = 0.0

    @property
    def started_at(self) -> float | None:
        return self.supervisor.loaded_at and max(self.supervisor.loaded_at, self.admitted_at)

    def stop(self, has_hung: bool) -> None:
        self.supervisor.stop(self.id, has_hung)


class _HostThread:
    """A host in this process, with the interface of `WorkerProcess`."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.channel, theirs = map(MessageChannel, socket.socketpair())
        for name, value in QUIET_VARIABLES.items():
            os.environ.setdefault(name, value)
        self.host = host.Host(theirs, function)
        threading.Thread(target=self.host.serve, name="covey-agent-host", daemon=True).start()

    def wait(self, timeout: float) -> None:
        """Return no exit status, since a thread has none."""

    def close(self, grace: float) -> None:
        self.channel.close()


class _Supervisor(threading.Thread):
    """Starts one host, passes on its episodes' outcomes, and ends it. Only the `place` "" keeps an idle host."""

    def __init__(self, function: Named, place: str, timeout: float, on_blocking: Callable[[], None]) -> None:
        super().__init__(name="covey-agent-supervisor", daemon=True)
        self.place, self._timeout, self._on_blocking = place, timeout, on_blocking
        self._worker: Any
        if isinstance(function, str):
            defaults = {**QUIET_VARIABLES, "PYTHONHASHSEED": "0"}  # so that a resumed run iterates over sets alike
            self._worker = WorkerProcess(host.serve_in_process, {**defaults, **os.environ})
            self._worker.channel.send(function)
        else:
            self._worker = _HostThread(function)
        self._sender = ThreadPoolExecutor(1)  # a host that is not reading must not block sampling
        self._lock = threading.Lock()
        self._runs: dict[int, _Run] = {}
        self._hung: set[int] = set()
        self._has_admitted = self._is_retired = self.is_closing = False
        self._loading_ended = threading.Event()
        self._fault: Fault | None = None
        self.loaded_at: float | None = None
        self.start()

    def wait_until_loaded(self) -> Fault | None:
        self._loading_ended.wait()
        return self._fault

    def admit(self, id: int, message: bytes, post: Callable[[Outcome], None]) -> _Run | None:
        """Start an episode, unless the host is unfit. A thread that has hung may hold a lock or a core for good."""
        with self._lock:
            self._is_retired |= bool(self._hung)
            if self._is_retired:
                return None
            run = self._runs[id] = _Run(id, self, post, time.monotonic())
            self._has_admitted = True
            self._sender.submit(self._worker.channel.send_pickled, message)
            return run

    def stop(self, id: int, has_hung: bool) -> None:
        with self._lock:
            if self._runs.pop(id, None) is not None:
                self._hung |= {id} if has_hung else set()
                self._sender.submit(self._worker.channel.send, Stop(id))

    def run(self) -> None:
        try:
            self._fault = self._load() or self._watch()
        except (EOFError, OSError):
            self._fault = Fault("crash", f"ended its process, which {describe_exit(self._worker.wait(_GRACE_SECONDS))}")
        with self._lock:
            runs, self._runs, self._is_retired = list(self._runs.values()), {}, True
        self._worker.close(_GRACE_SECONDS if self.is_closing else 0)
        self._sender.shutdown(wait=False, cancel_futures=True)
        self._loading_ended.set()
        for number, run in enumerate(runs):
            if self._fault is None:
                run.post(Restart(self.place))
            else:
                run.post(self._fault if len(runs) == 1 else Restart(f"{self.place}{number % 2}"))

    def _load(self) -> Fault | None:
        deadline = time.monotonic() + LOAD_SECONDS
        while not wait_for_messages([self._worker], BEAT_SECONDS):
            if self.is_closing or time.monotonic() > deadline:
                return Fault("timeout", f"took more than {LOAD_SECONDS:g} s to import")
        if isinstance(first := self._worker.channel.receive(), Fault):
            return first
        self.loaded_at = time.monotonic()
        self._loading_ended.set()
        if isinstance(first, Ended):
            self._pass_on(first)
        return None

    def _watch(self) -> Fault | None:
        """Return when the host has to end, with a fault if one of its episodes is to blame, but not known."""
        blocker: int | None = None
        since = hung_since = time.monotonic()
        while not self.is_closing:
            # Silence means that some episode's native code is holding the GIL.
            is_silent = not wait_for_messages([self._worker], 5 * BEAT_SECONDS)
            message = Beat(UNKNOWN, frozenset(self._hung)) if is_silent else self._worker.channel.receive()
            if isinstance(message, Ended):
                self._pass_on(message)
                continue
            now = time.monotonic()
            blocker, since = message.blocker, since if message.blocker == blocker else now
            with self._lock:
                self._hung &= message.alive
                hung_since = hung_since if self._hung else now
                self._is_retired |= now - hung_since > _GRACE_SECONDS
                self._is_retired |= bool(self.place) and self._has_admitted and not self._runs
                runs, is_done = dict(self._runs), self._is_retired and not self._runs
            if blocker is not None:
                for run in runs.values():
                    run.held_up_at = run.held_up_at if run.id == blocker else now
                is_stuck = now - since > (self._timeout if blocker == UNKNOWN else _GRACE_SECONDS)
                if blocker not in runs and (is_stuck or is_done):
                    if isinstance(self._worker, _HostThread):  # its loop does not end with it
                        self._worker.host.loop.abandon()
                    fault = Fault(
                        "timeout", f"blocked its process for {self._timeout:g} s (rollout.environment_timeout)"
                    )
                    return fault if blocker == UNKNOWN else None
                if now - since > _WARN_AFTER_SECONDS:
                    self._on_blocking()
            if is_done:
                break
        return None

    def _pass_on(self, ended: Ended) -> None:
        with self._lock:
            run = self._runs.pop(ended.id, None)
        if run is not None:
            run.post(ended.outcome)
