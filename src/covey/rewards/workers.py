"""A pool of worker processes for rewards, which replaces any worker that hangs, crashes or uses too much memory."""

import contextlib
import os
import pickle
import selectors
import signal
import socket
import subprocess
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import ModuleType
from typing import Any

import cloudpickle

from covey.errors import InputError, RunError
from covey.rewards import worker as worker_side
from covey.rewards.config import VERL_FUNCTION, RewardConfig
from covey.rewards.results import Fault
from covey.rewards.worker import LOAD_SECONDS, RewardCall
from covey.utils import plugins
from covey.utils import plugins as naming
from covey.utils.process_guard import ProcessGuard

# A fresh interpreter: multiprocessing would rerun the user's script, and a fork would inherit the model.
_WORKER = "import sys; sys.path[:] = sys.argv[2:]; from covey.rewards.worker import serve; serve(int(sys.argv[1]))"

_TRANSFER_SECONDS = 120.0


class WorkerProcess:
    """It has a process group of its own, which Ctrl-C at the terminal does not reach."""

    def __init__(self) -> None:
        if worker_side.is_serving:
            raise InputError('it starts Covey when imported: put that under `if __name__ == "__main__":`')
        self._guard = ProcessGuard()
        self.channel, theirs = socket.socketpair()
        self.channel.settimeout(_TRANSFER_SECONDS)
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-u", "-c", _WORKER, str(theirs.fileno()), *map(str, sys.path)],
                stdin=subprocess.DEVNULL,
                stdout=2,  # our stdout is for results
                pass_fds=[theirs.fileno()],
                process_group=self._guard.group,
                env={"PYTHONHASHSEED": "0", **os.environ},  # so that all workers, and a resumed run's, agree
            )

    def send(self, message: bytes) -> None:
        worker_side.send(self.channel, message)

    def receive(self) -> Any:
        return pickle.loads(worker_side.receive(self.channel))

    def has_ended(self) -> bool:
        return self._process.poll() is not None

    def how_it_ended(self) -> str:
        try:
            status = self._process.wait(1.0)
        except subprocess.TimeoutExpired:
            return "its worker stopped answering"
        if status < 0:
            return f"its worker was ended by signal {-status} ({signal.strsignal(-status)})"
        return f"its worker exited with status {status}"

    def memory(self) -> int:
        """Resident bytes, or 0 where there is no /proc to ask."""
        try:
            with open(f"/proc/{self._process.pid}/statm") as file:
                return int(file.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")
        except (OSError, IndexError):
            return 0

    def end(self, *, grace: float) -> None:
        """Kill it and its process group, after `grace` seconds in which it may leave by itself and flush its files."""
        self.channel.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(grace)
        self._guard.close()
        self._process.kill()  # in case it left the group
        self._process.wait()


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


def reachable(config: RewardConfig) -> RewardConfig:
    """The config, with the function itself in place of a name that points into the running script."""
    if not isinstance(config.name, str) or config.is_built_in:
        return config
    place, attribute = plugins.split(config.name)
    if place == naming.NOT_IMPORTABLE:
        raise InputError(
            f"reward {config.label!r} was a Python object, which a config file cannot hold: pass the function again "
            "from Python, as covey.train(..., rewards=[...]), or move it to a file and name it as FILE.py:NAME"
        )
    script = sys.modules["__main__"]
    if place == "__main__" or os.path.realpath(place) == os.path.realpath(getattr(script, "__file__", None) or ""):
        function = getattr(script, attribute or VERL_FUNCTION, None)
        if not callable(function):
            raise InputError(f"reward {config.label!r}: the running script has not yet defined it")
        return config.model_copy(update={"name": function})
    return config


def pickled(config: RewardConfig) -> bytes:
    try:
        with _by_value(None if isinstance(config.name, str) else naming.home_of(config.name)):
            return cloudpickle.dumps(config)
    except Exception as error:
        raise InputError(
            f"reward {config.label!r} cannot be sent to a worker process ({error}); to run it in the training "
            'process, set in_process = true: rewards=[{"name": function, "in_process": True}]'
        ) from None


@contextlib.contextmanager
def _by_value(module: ModuleType | None) -> Iterator[None]:
    """cloudpickle would refer to any imported module by name, even one that a worker cannot import."""
    with contextlib.ExitStack() as stack:
        registered = cloudpickle.list_registry_pickle_by_value()
        if module is not None and module.__name__ not in registered and not naming.is_importable(module):
            cloudpickle.register_pickle_by_value(module)
            stack.callback(cloudpickle.unregister_pickle_by_value, module)
        yield
