"""A run's evaluations, each with its change from the first."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from covey.rollout.sampler import RolloutWorker
from covey.run.evaluations import what_changed, with_grading
from covey.run.inputs import RunInputs
from covey.workflows.assessment import change, evaluate_set
from covey.workflows.setup import Setup

if TYPE_CHECKING:
    from covey.model.policy import Policy


class Evaluator:
    """Evaluates a run's test sets, and pairs each result with the first if both measured the same thing."""

    def __init__(self, setup: Setup, sampler: RolloutWorker) -> None:
        self._setup, self._sampler = setup, sampler
        self._first: dict[str, dict[str, Any]] = {}

    def resume(self, lines: Sequence[dict[str, Any]]) -> None:
        self._first = {line["set"]: line for line in reversed(lines)}

    def lines(self, step: int, policy: "Policy", inputs: RunInputs) -> Iterator[dict[str, Any]]:
        self._sampler.use(policy, step)
        for name in self._setup.data.tests:
            line = evaluate_set(self._setup, self._sampler, name, step)
            line |= {"left_out": self._setup.data.left_out.get(name, 0), "grading": inputs.grading}
            first = self._first.setdefault(name, line)
            line["change"] = change(first, line) if first is not line and self._alike(first, line, inputs) else None
            yield line
        self._sampler.engine.rest()

    def _alike(self, first: dict[str, Any], later: dict[str, Any], inputs: RunInputs) -> bool:
        if "grading" not in first and self._setup.data.tests[later["set"]].system.name:
            return False  # format 1 left a `system` column out of its prompts
        return what_changed(with_grading(first, inputs), later) is None
