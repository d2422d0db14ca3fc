"""Share calls among worker processes, and replace any that hangs, crashes or swells."""

import os
import pickle
import selectors
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import cloudpickle

from covey.errors import InputError, RunError
from covey.rewards.process import WorkerProcess
from covey.rewards.results import Fault
from covey.rewards.scorers import LOAD_SECONDS, RewardCall

MAX_GROWTH = max(2 << 30, os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 4)
"""The bytes by which a worker may grow while it grades one chunk."""

_MAX_CHUNK = 64  # jobs in one message
_PATIENCE = 1.0  # seconds that jobs wait before more workers are worth their memory
_GRACE = 1.0  # seconds for an idle worker to exit
_TICK = 0.05  # seconds between looks at a silent worker
_MAX_FALSE_STARTS = 3

RewardJob = Sequence[RewardCall]
"""Calls to make one after another in the same worker."""
OnResult = Callable[[RewardCall, Any], None]
"""Told of each call's result or `Fault` as soon as it is known. If it raises, the remaining calls are given up."""


class _Results:
    def __init__(self, on_result: OnResult | None) -> None:
        self._on_result = on_result
        self.by_call: dict[RewardCall, Any] = {}
        self.unloadable: dict[int, Fault] = {}

    def record(self, call: RewardCall, result: Any) -> None:
        self.by_call[call] = result
        if call.method == "load" and isinstance(result, Fault):
            self.unloadable[call.scorer] = result
        if self._on_result is not None:
            self._on_result(call, result)


class WorkerPool:
    """Up to `size` workers, started as the work needs them. `configs` holds each scorer's pickled config."""

    def __init__(self, configs: Mapping[int, bytes], size: int) -> None:
        self._workers = [_Worker(configs) for _ in range(size)]

    def run(
        self, jobs: Sequence[RewardJob], *, pinned: RewardJob = (), on_result: OnResult | None = None
    ) -> dict[RewardCall, Any]:
        """Each call's result or `Fault`. `pinned` goes to the first worker, so its functions keep their state."""
        queue = deque(job for job in jobs if job)
        self._workers[0].own = [pinned] if pinned else []
        results = _Results(on_result)
        waiting_since = time.monotonic()
        try:
            while queue or any(worker.is_busy or worker.own for worker in self._workers):
                if any(worker.is_loading for worker in self._workers):
                    waiting_since = time.monotonic()
                self._hand_out(queue, results, may_grow=time.monotonic() - waiting_since > _PATIENCE)
                self._listen(results)
        except BaseException:
            self.close()  # or the next run would read this one's answers
            raise
        return results.by_call

    def close(self) -> None:
        for worker in self._workers:
            worker.stop()
            worker.own.clear()

    def _hand_out(self, queue: deque[RewardJob], results: _Results, *, may_grow: bool) -> None:
        running = sum(worker.process is not None for worker in self._workers)
        in_use = 2 * running if may_grow else running
        for place, worker in enumerate(self._workers):
            if worker.is_busy:
                continue
            if queue and not worker.own and (worker.process or place < max(1, in_use)):
                # Chunks shrink with the queue, so that the workers finish together.
                count = min(_MAX_CHUNK, max(1, len(queue) // (2 * len(self._workers))))
                worker.own.extend(queue.popleft() for _ in range(count))
            if worker.own:
                worker.begin(results)

    def _listen(self, results: _Results) -> None:
        busy = [worker for worker in self._workers if worker.is_busy]
        with selectors.PollSelector() as selector:
            for worker in busy:
                assert worker.process is not None
                selector.register(worker.process.channel, selectors.EVENT_READ, worker)
            # Judged before the wait, so that an answer that came in time is read however late we are to look.
            overdue = {worker: worker.trouble() for worker in busy}
            ready = [key.data for key, _ in selector.select(_TICK if busy else 0)]
        for worker in busy:
            if worker in ready:
                worker.read(results)
            elif fault := overdue[worker]:
                worker.fail(fault, results)


class _Worker:
    """A place in the pool, which outlives the processes that fill it."""

    def __init__(self, configs: Mapping[int, bytes]) -> None:
        self.process: WorkerProcess | None = None
        self.own: list[RewardJob] = []
        """Taken from the queue, and not yet sent."""
        self._configs = configs
        self._loaded: set[int] = set()
        self._sent: deque[RewardCall] = deque()
        self._has_begun = False
        self._false_starts = 0
        self._since = 0.0
        self._memory = 0

    @property
    def is_busy(self) -> bool:
        return bool(self._sent)

    @property
    def is_loading(self) -> bool:
        return self.is_busy and self._sent[0].method == "load"

    def begin(self, results: _Results) -> None:
        """Send our own jobs, or first load the scorers that they need."""
        calls = []
        for call in (call for job in self.own for call in job):
            if call.scorer in results.unloadable:
                results.record(call, results.unloadable[call.scorer])
            else:
                calls.append(call)
        unloaded = sorted({call.scorer for call in calls} - self._loaded)
        self.own = [calls] if unloaded else []
        if unloaded:
            calls = [RewardCall(index, "load", (self._configs[index],)) for index in unloaded]
        if calls:
            self._send(calls, results)

    def read(self, results: _Results) -> None:
        assert self.process is not None
        try:
            result = self.process.receive()
        except (EOFError, OSError, pickle.UnpicklingError):
            self.fail(Fault("crash", self.process.how_it_ended()), results)
            return
        if self._has_begun:
            call = self._sent.popleft()
            results.record(call, result)
            if call.method == "load" and not isinstance(result, Fault):
                self._loaded.add(call.scorer)
        else:
            self._has_begun, self._false_starts, self._memory = True, 0, self.process.memory()
        self._since = time.monotonic()

    def trouble(self) -> Fault | None:
        """Why the call in progress should be given up, if it should."""
        assert self.process is not None
        elapsed, limit = time.monotonic() - self._since, self._sent[0].limit if self._has_begun else LOAD_SECONDS
        if elapsed > limit:
            return Fault("timeout", f"gave no result within {limit:g} s")
        if elapsed < _TICK:
            return None
        if self.process.has_ended():  # a child of its own may be holding the channel open
            return Fault("crash", self.process.how_it_ended())
        if self._has_begun and not self.is_loading and self.process.memory() - self._memory > MAX_GROWTH:
            return Fault("memory", f"took more than {MAX_GROWTH / 2**30:.1f} GiB of memory")
        return None

    def fail(self, fault: Fault, results: _Results) -> None:
        """Blame the call in progress, if there is one, and keep the rest for the next process."""
        if self._has_begun:
            results.record(self._sent[0], fault)
        else:
            self._false_starts += 1
            if self._false_starts >= _MAX_FALSE_STARTS:
                raise RunError(f"a reward cannot start its work: {fault.summary}")
        self.own.append([call for call in self._sent if call.method != "load" and call not in results.by_call])
        self.stop()

    def stop(self) -> None:
        if self.process is not None:
            self.process.end(grace=0 if self.is_busy else _GRACE)
        self.process = None
        self._loaded.clear()
        self._sent.clear()

    def _send(self, calls: list[RewardCall], results: _Results) -> None:
        try:
            message = cloudpickle.dumps(calls)
        except Exception as error:
            raise InputError(f"a row cannot be sent to a reward worker ({error}); set in_process = true") from None
        self.process = self.process or WorkerProcess()
        self._sent.extend(calls)
        self._has_begun, self._since = False, time.monotonic()
        try:
            self.process.send(message)
        except OSError:
            self.fail(Fault("crash", self.process.how_it_ended()), results)
