"""Faults that stop a run, and warnings of its findings as they appear."""

from collections.abc import Mapping
from typing import Any

from covey.errors import RunError
from covey.rewards.grader import Grader
from covey.run.findings import RunSettings, Watch
from covey.run.reader import Run
from covey.training.console import Progress

_NOT_FINITE_STEPS = 3


class Health:
    def __init__(self, grader: Grader, progress: Progress, run: Run) -> None:
        self._grader, self._progress = grader, progress
        self._watch = Watch(run.path, RunSettings.read(run.config, run.info))
        self._steps = self._not_finite = self._ungraded = 0
        self._said: set[str] = set()

    def check(self, line: Mapping[str, Any], last: bool) -> str | None:
        """Return the reason to stop, or else warn of new findings. The step and its evaluations are already logged."""
        if fault := self._fault(line, last):
            return fault
        for finding in self._watch.findings(but=self._said):
            self._said.add(finding.kind)
            self._progress.warn(str(finding))
        return None

    def _fault(self, line: Mapping[str, Any], last: bool) -> str | None:
        self._steps += 1
        refused = line.get("refused_updates")
        self._not_finite = self._not_finite + 1 if refused else 0
        failures = line.get("reward_failures") or line.get("environment_failures")
        self._ungraded = self._ungraded + 1 if line.get("reward/mean") is None and failures else 0
        try:
            self._grader.raise_if_broken(last)
        except RunError as error:
            return str(error)
        if last and self._ungraded == self._steps:
            culprit = "a reward" if line.get("reward_failures") else "the environment"
            return f"{culprit} failed on every response of every step, so nothing was learnt; see the warnings above"
        if refused:
            self._progress.warn(f"step {line['step']}: the loss or gradient was not finite, so the update was dropped")
            if self._not_finite >= _NOT_FINITE_STEPS or (last and self._not_finite == self._steps):
                return f"the loss or gradient was not finite in each of the last {self._not_finite} steps"
        return None
