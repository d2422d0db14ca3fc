"""Each step's batch, sampled on demand or, with `rollout.max_staleness`, in a thread while the learner trains."""

from collections import deque
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import TYPE_CHECKING, Any, NamedTuple

from covey.rollout.collector import Collector
from covey.rollout.worker import Rollout, RolloutWorker
from covey.types import Group

if TYPE_CHECKING:
    from covey.model.policy import Policy


class QueuedBatch(NamedTuple):
    groups: list[Group]
    """The groups to train on, after edits and filtering."""
    rollout: Rollout
    """Everything that was sampled to get them."""
    staleness: int
    """How many steps the weights that sampled it lag behind those that learn from it."""


class RolloutQueue:
    """Hands out one batch per step. Call `sync_weights` and then `next` for each step, in order.

    Weights sync between batches, on a fixed step schedule that neither timing nor evaluations affect.
    """

    def __init__(self, collector: Collector, worker: RolloutWorker, steps: int) -> None:
        self._collector, self._worker, self._steps = collector, worker, steps
        self._max_staleness = worker.config.max_staleness
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="covey-sampling")
        self._pending: deque[Future[tuple[QueuedBatch, dict[str, Any]]]] = deque()
        self._version = 0  # the step whose weights sample for training; an evaluation changes the engine's own
        self._last_started = 0  # the latest step whose sampling has begun
        self.state = collector.state()
        """The collector's state after the latest batch that was handed out. Batches sampled ahead are not saved."""

    def restore(self, state: Mapping[str, Any]) -> None:
        self._collector.restore(state)
        self.state = self._collector.state()

    def sync_weights(self, policy: "Policy", step: int) -> None:
        """Give the engine the policy's weights, unless those that it has are fresh enough for its next batch."""
        if self._pending:
            if len(self._pending) > 1 or step == self._steps or self._can_sample_ahead():
                return
            self._pending[0].result()  # the weights must not change under a batch in progress
        self._worker.use(policy, step - 1)
        self._version = step - 1

    def next(self, step: int) -> QueuedBatch:
        """Return this step's batch. If staleness is allowed, start sampling the following one."""
        if self._pending:
            batch, state = self._pending.popleft().result()
        else:
            self._last_started = step
            batch, state = self._collect(step)
        if not self._max_staleness:
            self._worker.engine.rest(updating=True)
        elif not self._pending and step < self._steps:
            self._sample_ahead()
        self.state = state
        return batch

    def free_engine(self) -> None:
        """Sample every batch that is due from the current weights, so that an evaluation can replace them."""
        while self._pending and self._last_started < self._steps and self._can_sample_ahead():
            self._sample_ahead()
        wait(self._pending)

    def close(self) -> None:
        self._thread.shutdown()

    def _can_sample_ahead(self) -> bool:
        return self._last_started - self._version <= self._max_staleness

    def _sample_ahead(self) -> None:
        self._last_started += 1
        self._pending.append(self._thread.submit(self._collect, self._last_started))

    def _collect(self, step: int) -> tuple[QueuedBatch, dict[str, Any]]:
        """Return a step's batch, and the collector's state after it."""
        return QueuedBatch(*self._collector.collect(step), staleness=step - 1 - self._version), self._collector.state()
