"""Training many runs: in this process, or side by side in workers that each import torch once."""

import gc
import multiprocessing
import os
import shutil
import signal
import socket
import threading
import traceback
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, Self

from covey.config.schema import Config
from covey.errors import InputError, RunError
from covey.utils.process_guard import ProcessGuard


@dataclass(frozen=True, kw_only=True)
class TrainingJob:
    settings: dict[str, Any]
    """A table and not a `Config`, whose parts may be classes that only their own file can load."""
    folder: Path
    validate: bool = False


JobResult = tuple[TrainingJob, str | None]
"""A job, and why it failed if it did."""


class TrainingWorkers:
    """With a `count` of 1 there are none, and jobs run in this process."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._idle: list[_Worker] = []
        self._busy: dict[_Worker, TrainingJob] = {}

    def __enter__(self) -> Self:
        self._in_main_thread = threading.current_thread() is threading.main_thread()
        if self._in_main_thread:
            self._on_terminate = signal.signal(signal.SIGTERM, signal.default_int_handler)
        return self

    def __exit__(self, *_: object) -> None:
        """A busy worker finishes its step and saves a checkpoint. A second interrupt stops it at once."""
        everyone = [*self._idle, *self._busy]
        try:
            for worker in everyone:
                worker.channel.close()
                worker.process.terminate()
            for worker in everyone:
                worker.process.join()
        finally:
            for worker in everyone:
                worker.process.kill()  # it may not have joined the group yet
                worker.guard.close()
            if self._in_main_thread:
                signal.signal(signal.SIGTERM, self._on_terminate)

    def run(self, jobs: Sequence[TrainingJob], on_start: Callable[[TrainingJob], object]) -> Iterator[JobResult]:
        waiting = deque(jobs)
        while self._count == 1 and waiting:
            on_start(job := waiting.popleft())
            with _stopping_if_signalled() if self._in_main_thread else nullcontext():
                reason = attempt(job)
            yield job, reason
        while waiting or self._busy:
            while waiting and len(self._busy) < self._count:
                worker = self._idle.pop() if self._idle else _Worker(max(1, _threads() // self._count))
                on_start(job := waiting.popleft())
                self._busy[worker] = job
                with suppress(OSError):  # if it has died, the answer will say so
                    worker.channel.send(job)
            ready = wait([worker.channel for worker in self._busy])
            for worker in [worker for worker in self._busy if worker.channel in ready]:
                yield self._collect(worker)

    def _collect(self, worker: "_Worker") -> JobResult:
        try:
            reason = worker.channel.recv()
        except (EOFError, OSError):
            worker.process.join()
            worker.guard.close()
            return self._busy.pop(worker), _how_it_ended(worker.process.exitcode or 0)
        self._idle.append(worker)
        return self._busy.pop(worker), reason


def attempt(job: TrainingJob) -> str | None:
    """Train or resume one run, and say why if that fails. Checkpoints, three times the model's size, are not kept."""
    from covey.training.rl import train

    try:
        train(Config.read(job.settings), out=job.folder, resume=True, quiet=True, validate=job.validate)
    except (InputError, RunError, OSError) as error:
        return str(error)
    except Exception as error:
        traceback.print_exc()
        return f"{type(error).__name__}: {error}"
    finally:
        gc.collect()  # so that two models are never held at once
    shutil.rmtree(job.folder / "checkpoints", ignore_errors=True)
    return None


@contextmanager
def _stopping_if_signalled() -> Iterator[None]:
    """A run that is interrupted in its last step simply ends, but the runs after it must not begin."""
    reader, writer = socket.socketpair()
    with reader, writer:
        writer.setblocking(False)
        previous = signal.set_wakeup_fd(writer.fileno(), warn_on_full_buffer=False)
        try:
            yield
        finally:
            signal.set_wakeup_fd(previous)
        writer.close()
        if {signal.SIGINT, signal.SIGTERM} & set(reader.recv(1 << 16)):
            raise KeyboardInterrupt


class _Worker:
    def __init__(self, threads: int) -> None:
        context = multiprocessing.get_context("spawn")
        self.guard = ProcessGuard()
        self.channel, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(theirs, threads, self.guard.group))
        self.process.start()
        theirs.close()


def _serve(channel: Connection, threads: int, group: int) -> None:
    with suppress(PermissionError):  # the group has gone if the parent has
        os.setpgid(0, group)  # Ctrl-C then reaches it only through the parent, and so only once
    if os.getppid() != getattr(multiprocessing.parent_process(), "pid", None):
        return
    os.dup2(2, 1)  # stdout is for results
    os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = str(threads)
    with suppress(EOFError, BrokenPipeError, KeyboardInterrupt):
        while True:
            channel.send(attempt(channel.recv()))


def _threads() -> int:
    """As many as one run would have."""
    asked = os.environ.get("OMP_NUM_THREADS", "")
    if asked.isdecimal():
        return int(asked)
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _how_it_ended(status: int) -> str:
    if status == -signal.SIGKILL:
        return "its process was killed, perhaps for lack of memory; try fewer --jobs"
    return f"its process was ended by signal {-status}" if status < 0 else f"its process exited with status {status}"
