"""A run's evaluations, each with its change from the first."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from covey.rollout.sampler import Sampler
from covey.workflows.assessment import assess, change
from covey.workflows.setup import Setup

if TYPE_CHECKING:
    from covey.model.policy import Policy


class Examiner:
    def __init__(self, setup: Setup, sampler: Sampler) -> None:
        self._setup, self._sampler = setup, sampler
        self._first: dict[str, dict[str, Any]] = {}

    def resume(self, lines: Sequence[dict[str, Any]]) -> None:
        self._first = {line["set"]: line for line in reversed(lines)}

    def lines(self, step: int, policy: "Policy") -> Iterator[dict[str, Any]]:
        self._sampler.use(policy, step)
        for name in self._setup.data.tests:
            line = assess(self._setup, self._sampler, name, step)
            first = self._first.setdefault(name, line)
            line["change"] = None if first is line else change(first, line)
            yield line
        self._sampler.engine.rest()
