"""Each step's batch, sampled when it is asked for, or while the step before it is learnt."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, NamedTuple

from covey.engine.protocol import Engine
from covey.rollout.collector import Collector
from covey.rollout.worker import Rollout
from covey.types import Group


class QueuedBatch(NamedTuple):
    groups: list[Group]
    rollout: Rollout
    staleness: int
    """How many steps the weights that sampled it lag behind those that learn from it."""


class RolloutQueue:
    """Weights change only between two batches, and at steps that neither timing nor evaluations affect.

    `refresh` gives the engine the learner's weights, as those after the step that it is passed.
    """

    def __init__(
        self, collector: Collector, engine: Engine, refresh: Callable[[int], None], max_staleness: int, steps: int
    ) -> None:
        self._collector, self._engine, self._refresh = collector, engine, refresh
        self._max_staleness, self._steps = max_staleness, steps
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="covey-sampling")
        self._ahead: deque[Future[tuple[QueuedBatch, dict[str, Any]]]] = deque()
        self._version = 0  # the step whose weights sample for training; an evaluation changes the engine's own
        self._last = 0  # the last step whose batch has been started
        self.state = collector.state()
        """The collector's, after the last batch that was handed out. One sampled ahead is not in a checkpoint."""

    def restore(self, state: dict[str, Any]) -> None:
        self._collector.restore(state)
        self.state = self._collector.state()

    def batch(self, step: int) -> QueuedBatch:
        if self._ahead:
            fed, state = self._ahead.popleft().result()
        else:
            self._use_weights(step - 1)
            self._last = step
            fed, state = self._collect(step)
        if not self._max_staleness:
            self._engine.rest()
        elif not self._ahead and step < self._steps:
            if not self._fresh_enough_for_next():
                self._use_weights(step - 1)
            self._start_next()
        self.state = state
        return fed

    def free_engine(self) -> None:
        """Sample every batch that is due from the present weights, so that an evaluation may replace them."""
        while self._ahead and self._last < self._steps and self._fresh_enough_for_next():
            self._start_next()
        wait(self._ahead)

    def close(self) -> None:
        self._thread.shutdown()

    def _use_weights(self, version: int) -> None:
        self._refresh(version)
        self._version = version

    def _fresh_enough_for_next(self) -> bool:
        return self._last - self._version <= self._max_staleness

    def _start_next(self) -> None:
        self._last += 1
        self._ahead.append(self._thread.submit(self._collect, self._last))

    def _collect(self, step: int) -> tuple[QueuedBatch, dict[str, Any]]:
        """A step's batch, and the collector's state after it."""
        return QueuedBatch(*self._collector.collect(step), staleness=step - 1 - self._version), self._collector.state()
