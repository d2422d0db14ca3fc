"""A group whose responses are graded in the background, each from the moment that its episode ends."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace
from typing import Any

from covey.rewards.functions import RewardContext
from covey.rewards.results import Fault
from covey.rewards.runner import RewardCall
from covey.types import Response

StartedCall = tuple[RewardCall, list[int], Future[Any]]
"""A call, the indices in the group of the responses that it covers, and its result or `Fault`."""


class PendingGroup:
    """The responses to one problem, between `Grader.open_group` and `Grader.collect`. It is thread-safe.

    `seed` orders the responses for a reward that compares them. With None, each is graded alone.
    """

    def __init__(
        self,
        size: int,
        seed: int | None,
        context: RewardContext,
        start: Callable[["PendingGroup", int], list[StartedCall]],
    ) -> None:
        self.size, self.seed, self.context = size, seed, context
        self.responses: dict[int, Response] = {}
        self.faults: dict[int, Fault] = {}
        self.calls: list[StartedCall] = []
        self.done: Future[None] = Future()
        """Resolves, in any thread, once every response is in and the rewards that run in the background have ended."""
        self._start = start
        self._unfinished = size  # responses to come, and calls under way
        self._lock = threading.RLock()

    @property
    def is_full(self) -> bool:
        return len(self.responses) == self.size

    def submit(self, index: int, response: Response, fault: Fault | None = None) -> None:
        """Start grading a response, without waiting. With the `fault` of its environment, it gets no rewards."""
        with self._lock:
            assert 0 <= index < self.size and index not in self.responses
            self.responses[index] = response
            if fault is not None:
                self.faults[index] = fault
            started = self._start(self, index)
            self.calls += started
            self._unfinished += len(started)
        for _, _, future in started:
            future.add_done_callback(self._finish_one)
        self._finish_one()

    def set_step(self, step: int) -> None:
        """Give `step` as `global_step` to the rewards that have yet to start."""
        self.context = replace(self.context, state=replace(self.context.state, global_step=step))

    def cancel(self) -> None:
        """Drop the calls that have not begun. The group cannot be collected afterwards."""
        for _, _, future in self.calls:
            future.cancel()

    def _finish_one(self, _: object = None) -> None:
        with self._lock:
            self._unfinished -= 1
            is_last = self._unfinished == 0
        if is_last:
            self.done.set_result(None)
