"""Runs reward calls in worker processes, and replaces any worker that hangs, crashes or uses too much memory."""

import contextlib
import heapq
import itertools
import os
import pickle
import sys
import threading
import time
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import CancelledError, Future, InvalidStateError
from types import ModuleType
from typing import Any, NamedTuple

import cloudpickle

from covey.errors import InputError, RunError
from covey.rewards import runner
from covey.rewards.config import VERL_FUNCTION, RewardConfig
from covey.rewards.results import Fault
from covey.rewards.runner import LOAD_SECONDS, RewardCall
from covey.utils import plugins
from covey.utils.workers import WorkerProcess, describe_exit, wait_for_messages

MAX_MEMORY_GROWTH = max(2 << 30, os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 4)
"""The bytes by which a worker may grow while it grades one chunk."""

_MAX_CHUNK = 64  # jobs per message
_SCALE_UP_SECONDS = 1.0  # how long jobs wait before more workers are worth their memory
_EXIT_SECONDS = 1.0  # how long a worker gets to exit by itself
_POLL_SECONDS = 0.05  # between checks of a silent worker
_MAX_FAILED_STARTS = 3


class WorkerPool:
    """Runs calls in the background, on dedicated workers and on up to `size` shared ones, which start as needed.

    `configs` maps each reward's index to its pickled config, from which a worker loads the reward on first use. One
    thread talks to the workers for as long as there are calls, and only that thread touches a busy slot.
    """

    def __init__(self, configs: Mapping[int, bytes], size: int) -> None:
        self._configs = configs
        self._shared = [_Slot(configs) for _ in range(size)]
        self._dedicated: dict[int, _Slot] = {}
        self._lock = threading.Lock()
        self._inbox: list[_Job] = []
        self._arrivals = itertools.count()
        self._thread: threading.Thread | None = None
        self._closing = threading.Lock()

    def dedicate(self, reward_index: int) -> None:
        """Give a reward a worker of its own, so that it keeps its state and runs in parallel with the others.

        It takes over the first shared worker, which has just loaded it, so that it is not imported twice. Call it only
        while no call is under way.
        """
        with self._lock:
            if reward_index not in self._dedicated:
                self._dedicated[reward_index], self._shared[0] = self._shared[0], _Slot(self._configs)

    def submit(self, calls: Sequence[RewardCall], rank: int = 0) -> dict[RewardCall, Future[Any]]:
        """Queue calls to be made in turn by one worker, and return the future of each one's result or `Fault`.

        Of the jobs that wait, those of lowest `rank` go first. A reward with a dedicated worker needs a job to itself.
        """
        futures: dict[RewardCall, Future[Any]] = {call: Future() for call in calls}
        with self._lock:
            if calls:
                self._inbox.append(_Job(rank, next(self._arrivals), futures))
            if calls and self._thread is None:
                self._thread = threading.Thread(target=self._serve, name="covey-rewards", daemon=True)
                self._thread.start()
        return futures

    def close(self) -> None:
        """Stop every worker, and cancel the calls that have not ended. A later call starts the workers again."""
        with self._closing:
            if (thread := self._thread) is not None:
                thread.join()
            self._stop_workers()

    @property
    def _slots(self) -> list["_Slot"]:
        return [*self._dedicated.values(), *self._shared]

    def _serve(self) -> None:
        results = _Results()
        try:
            self._run_until_idle(results)
        except BaseException as error:
            self._stop_workers()  # otherwise later calls would read these ones' results
            with self._lock:
                futures = [*results.futures.values(), *(f for job in self._inbox for f in job.futures.values())]
                self._inbox, self._thread = [], None
            for future in futures:
                with contextlib.suppress(InvalidStateError):  # it was cancelled
                    future.set_exception(error)

    def _run_until_idle(self, results: "_Results") -> None:
        queue: list[_Job] = []  # a heap
        waiting_since = time.monotonic()
        while not self._closing.locked():
            with self._lock:
                arrived, self._inbox = self._inbox, []
                if not (arrived or queue or any(slot.is_busy or slot.assigned for slot in self._slots)):
                    self._thread = None
                    return
            if not queue or any(slot.is_loading for slot in self._shared):
                waiting_since = time.monotonic()
            for job in arrived:
                results.futures |= job.futures
                if (slot := self._dedicated.get(next(iter(job.futures)).reward_index)) is None:
                    heapq.heappush(queue, job)
                else:
                    slot.assigned += job.futures
            self._assign(queue, results, scale_up=time.monotonic() - waiting_since > _SCALE_UP_SECONDS)
            for slot in self._slots:
                if slot.assigned and not slot.is_busy:
                    slot.submit(results)
            self._poll(results)
        raise CancelledError

    def _stop_workers(self) -> None:
        for slot in self._slots:
            slot.stop()
            slot.assigned.clear()

    def _assign(self, queue: list["_Job"], results: "_Results", *, scale_up: bool) -> None:
        """Give a chunk of jobs to each idle shared worker. With `scale_up`, use up to twice as many workers."""
        running = sum(slot.process is not None for slot in self._shared)
        wanted = max(1, 2 * running if scale_up else running)
        for index, slot in enumerate(self._shared):
            if queue and not slot.is_busy and not slot.assigned and (slot.process or index < wanted):
                # Chunks shrink with the queue, so that the workers finish together.
                for _ in range(min(_MAX_CHUNK, max(1, len(queue) // (2 * len(self._shared))))):
                    for call, future in heapq.heappop(queue).futures.items():
                        if future.cancelled():
                            del results.futures[call]
                        else:
                            slot.assigned.append(call)

    def _poll(self, results: "_Results") -> None:
        """Read a result from each worker that has one, and kill those that are past a limit."""
        busy = {slot.process: slot for slot in self._slots if slot.process and slot.is_busy}
        # Limits are checked before the wait, so that a result that came in time counts however late it is read.
        faults = {process: slot.check_limits() for process, slot in busy.items()}
        ready = wait_for_messages(busy, _POLL_SECONDS if busy else 0)
        for process, slot in busy.items():
            if process in ready:
                slot.receive(results)
            elif fault := faults[process]:
                slot.fail(fault, results)


class _Job(NamedTuple):
    rank: int
    arrival: int
    futures: dict[RewardCall, Future[Any]]


class _Results:
    """Hands each result to the future of its call."""

    def __init__(self) -> None:
        self.futures: dict[RewardCall, Future[Any]] = {}
        """Those of the calls that have not ended."""
        self.load_faults: dict[int, Fault] = {}

    def record(self, call: RewardCall, result: Any) -> None:
        if call.method != "load":
            with contextlib.suppress(InvalidStateError):  # it was cancelled
                self.futures.pop(call).set_result(result)
        elif isinstance(result, Fault):
            self.load_faults[call.reward_index] = result


class _Slot:
    """Tracks the calls of one worker, and starts a new process for them whenever the last one has died."""

    def __init__(self, configs: Mapping[int, bytes]) -> None:
        self.process: WorkerProcess | None = None
        self.assigned: list[RewardCall] = []  # not yet sent
        self._in_flight: deque[RewardCall] = deque()
        self._configs = configs
        self._loaded: set[int] = set()
        self._acknowledged = False  # whether the worker has started on the calls in flight
        self._failed_starts = 0
        self._call_started = 0.0
        self._memory_at_start = 0

    @property
    def is_busy(self) -> bool:
        return bool(self._in_flight)

    @property
    def is_loading(self) -> bool:
        return self.is_busy and self._in_flight[0].method == "load"

    def submit(self, results: _Results) -> None:
        """Send the assigned calls to the worker, or first make it load the rewards that they need."""
        calls = []
        for call in self.assigned:
            if call.reward_index in results.load_faults:
                results.record(call, results.load_faults[call.reward_index])
            else:
                calls.append(call)
        unloaded = sorted({call.reward_index for call in calls} - self._loaded)
        self.assigned = calls if unloaded else []
        if unloaded:
            calls = [RewardCall(index, "load", (self._configs[index],)) for index in unloaded]
        if calls:
            self._send(calls, results)

    def receive(self, results: _Results) -> None:
        """Read one message: the worker's acknowledgement, or the result of its current call."""
        assert self.process is not None
        try:
            result = self.process.channel.receive()
        except (EOFError, OSError, pickle.UnpicklingError):
            self.fail(_crash(self.process), results)
            return
        if self._acknowledged:
            call = self._in_flight.popleft()
            results.record(call, result)
            if call.method == "load" and not isinstance(result, Fault):
                self._loaded.add(call.reward_index)
        else:
            self._acknowledged, self._failed_starts = True, 0
            self._memory_at_start = self.process.resident_bytes()
        self._call_started = time.monotonic()

    def check_limits(self) -> Fault | None:
        """Return a `Fault` if the current call has timed out, crashed or used too much memory."""
        assert self.process is not None
        elapsed = time.monotonic() - self._call_started
        timeout = self._in_flight[0].timeout if self._acknowledged else LOAD_SECONDS
        if elapsed > timeout:
            return Fault("timeout", f"gave no result within {timeout:g} s")
        if elapsed < _POLL_SECONDS:
            return None
        if self.process.wait(0) is not None:  # a child of the worker may be holding the channel open
            return _crash(self.process)
        growth = self.process.resident_bytes() - self._memory_at_start
        if self._acknowledged and not self.is_loading and growth > MAX_MEMORY_GROWTH:
            return Fault("memory", f"took more than {MAX_MEMORY_GROWTH / 2**30:.1f} GiB of memory")
        return None

    def fail(self, fault: Fault, results: _Results) -> None:
        """Record the fault for the current call, kill the worker, and keep the other calls for its replacement."""
        if self._acknowledged:
            results.record(self._in_flight[0], fault)
        else:
            self._failed_starts += 1
            if self._failed_starts >= _MAX_FAILED_STARTS:
                raise RunError(f"a reward worker failed to start {self._failed_starts} times: {fault.summary}")
        self.assigned += [call for call in self._in_flight if call in results.futures]
        self.stop()

    def stop(self) -> None:
        if self.process is not None:
            self.process.close(grace=0 if self.is_busy else _EXIT_SECONDS)
        self.process = None
        self._loaded.clear()
        self._in_flight.clear()

    def _send(self, calls: list[RewardCall], results: _Results) -> None:
        try:
            message = cloudpickle.dumps(calls)
        except Exception as error:
            raise InputError(f"a row cannot be sent to a reward worker ({error}); set in_process = true") from None
        self.process = self.process or _start_worker()
        self._in_flight.extend(calls)
        self._acknowledged, self._call_started = False, time.monotonic()
        try:
            self.process.channel.send_pickled(message)
        except OSError:
            self.fail(_crash(self.process), results)


def _start_worker() -> WorkerProcess:
    if runner.in_worker:
        raise InputError('it starts Covey when imported; put that call under `if __name__ == "__main__":`')
    # A fixed hash seed makes all workers, and those of a resumed run, iterate over sets in the same order.
    return WorkerProcess(runner.serve, {"PYTHONHASHSEED": os.environ.get("PYTHONHASHSEED", "0")})


def _crash(process: WorkerProcess) -> Fault:
    return Fault("crash", f"its worker {describe_exit(process.wait(_EXIT_SECONDS))}")


def resolve_script_function(config: RewardConfig) -> RewardConfig:
    """Replace a name that points into the running script with the function itself, so that no worker reruns it."""
    if not isinstance(config.name, str) or config.is_built_in:
        return config
    location, attribute = plugins.split(config.name)
    if location == plugins.NOT_IMPORTABLE:
        raise InputError(
            f"reward {config.label!r} was a Python object, which a config file cannot store; pass the function again "
            "from Python, as covey.train(..., rewards=[...]), or move it to a file and name it as FILE.py:NAME"
        )
    script = sys.modules["__main__"]
    script_path = os.path.realpath(getattr(script, "__file__", None) or "")
    if location == "__main__" or os.path.realpath(location) == script_path:
        function = getattr(script, attribute or VERL_FUNCTION, None)
        if not callable(function):
            raise InputError(
                f"reward {config.label!r}: the running script has not yet defined it; define it before calling Covey"
            )
        return config.model_copy(update={"name": function})
    return config


def pickle_config(config: RewardConfig) -> bytes:
    """Pickle a reward's config, including its function, to send to a worker."""
    try:
        with _pickle_by_value(None if isinstance(config.name, str) else plugins.module_of(config.name)):
            return cloudpickle.dumps(config)
    except Exception as error:
        raise InputError(
            f"reward {config.label!r} cannot be sent to a worker process ({error}); to run it in the training "
            'process, set in_process = true: rewards=[{"name": function, "in_process": True}]'
        ) from None


@contextlib.contextmanager
def _pickle_by_value(module: ModuleType | None) -> Iterator[None]:
    """Make cloudpickle copy a module's functions if a worker cannot import it, instead of referring to it by name."""
    with contextlib.ExitStack() as stack:
        registered = cloudpickle.list_registry_pickle_by_value()
        if module is not None and module.__name__ not in registered and not plugins.is_importable(module):
            cloudpickle.register_pickle_by_value(module)
            stack.callback(cloudpickle.unregister_pickle_by_value, module)
        yield
