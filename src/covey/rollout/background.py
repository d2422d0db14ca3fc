"""The thread that samples while the learner trains."""

import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from typing import NamedTuple

from covey.engine.protocol import Sampling
from covey.rollout.worker import EndedGroup, GroupStream, RolloutWorker
from covey.types import Problem

_CLOSE_SECONDS = 10.0  # an environment that is marked as instant could block the thread for ever


class GroupProgress(NamedTuple):
    """The groups that have started and have not been taken, by their keys."""

    versions: dict[int, int]
    """The version of the engine's weights when each started. None of its tokens is older."""
    ended: set[int]


class BackgroundSampler:
    """Keeps up to `max_running` of this rank's groups in flight, and starts the next that is queued as each ends.

    Its methods are for one other thread, which may use the engine only while this one is `paused`, or after `finish`.
    An error in the sampling thread is raised by the next call to `progress` or `finish`.
    """

    def __init__(self, worker: RolloutWorker, sampling: Sampling, max_running: int) -> None:
        self._worker, self._sampling, self._max_running = worker, sampling, max_running
        self._queued: deque[tuple[int, Problem, tuple[int, ...]]] = deque()
        self._versions: dict[int, int] = {}
        self._ended: dict[int, EndedGroup] = {}
        self._error: BaseException | None = None
        self._changed = threading.Condition()  # guards the three above
        # A lock is not fair, so the thread would take `_working` again at once if it did not have to pass `_entrance`.
        self._working, self._entrance = threading.Lock(), threading.Lock()
        self._thread: threading.Thread | None = None
        self._wake: Callable[[], None] = lambda: None
        self._finishing = self._closing = False

    def add(self, key: int, problem: Problem, seeds: tuple[int, ...]) -> None:
        """Queue a group, with an episode per seed."""
        self._queued.append((key, problem, seeds))

    def run(self) -> None:
        """Start or continue sampling the queued groups."""
        if self._thread is None:
            stream, self._finishing, self._closing = self._worker.stream(self._sampling), False, False
            self._wake = stream.wake
            self._thread = threading.Thread(target=self._sample, args=[stream], name="covey-sampling", daemon=True)
            self._thread.start()
        self._wake()

    def progress(self, known: set[int], timeout: float) -> GroupProgress:
        """Return the groups' progress, once one has ended that is not `known` to have, or after `timeout` seconds."""
        with self._changed:
            self._changed.wait_for(lambda: self._error is not None or not known.issuperset(self._ended), timeout)
            if self._error is not None:
                raise self._error
            return GroupProgress(dict(self._versions), set(self._ended))

    def take(self, keys: list[int]) -> dict[int, EndedGroup]:
        """Remove and return those of the groups that have ended on this rank."""
        with self._changed:
            taken = {key: self._ended.pop(key) for key in keys if key in self._ended}
            for key in taken:
                del self._versions[key]
        return taken

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Keep the thread out of the engine within the block. Environments, agents and rewards go on."""
        with self._entrance:
            self._wake()
            self._worker.engine.interrupt()
            with self._working:
                try:
                    yield
                except BaseException:
                    self._closing = True  # the weights may be half updated
                    raise

    def finish(self) -> None:
        """Let the groups in flight end, and start no others until the next `run`."""
        if self._thread is not None:
            self._finishing = True
            self._wake()
            self._thread.join()
            self._thread = None
        self.progress(set(), timeout=0)

    def close(self) -> None:
        """Cancel the groups in flight, and any grading of those that have ended."""
        if (thread := self._thread) is not None:
            self._thread, self._closing = None, True
            self._wake()
            self._worker.engine.interrupt()
            thread.join(_CLOSE_SECONDS)
        self._error = None  # no step needs what failed
        for group in self.take(list(self._ended)).values():
            group.grading.cancel()

    def _sample(self, stream: GroupStream) -> None:
        try:
            with closing(stream):
                while not self._closing and (len(stream) or not self._finishing):
                    with self._entrance:
                        self._working.acquire()
                    try:
                        if not self._closing:
                            self._advance(stream)
                    finally:
                        self._working.release()
        except BaseException as error:
            with self._changed:
                self._error = error
                self._changed.notify()

    def _advance(self, stream: GroupStream) -> None:
        version = self._worker.engine.version
        while self._queued and len(stream) < self._max_running and not self._finishing:
            key, problem, seeds = self._queued.popleft()
            with self._changed:
                self._versions[key] = version
            stream.add(key, problem, seeds, version)
        stream.advance()
        if ended := stream.take(stream.ready):
            with self._changed:
                self._ended |= ended
                self._changed.notify()
