"""Finished runs, read once, and gathered into arms."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from covey.compare.grading import Grading, code_only
from covey.compare.results import Tuning
from covey.compare.scores import ACCURACY, Line, at_step, is_rate, scores_of
from covey.compare.settings import FlatSettings, flatten
from covey.errors import InputError
from covey.redaction import remember_secrets
from covey.rewards.coin import COIN
from covey.run import estimates
from covey.run.findings import Finding
from covey.run.inputs import RunInputs, grading_edits
from covey.run.reader import Run

TRAINING = {"reward": "reward/mean", "entropy": "entropy", "grad_norm": "grad_norm", "length": "length/mean"}


@dataclass(frozen=True, kw_only=True)
class SeedRun:
    """What a comparison needs of one run."""

    path: Path
    seed: int
    settings: FlatSettings
    info: dict[str, Any]
    last_evals: list[Line]
    shares: frozenset[str]
    """The measures that were shares of correct responses in every evaluation."""
    before: dict[str, np.ndarray]
    after: dict[str, np.ndarray]
    accuracy: dict[int, np.ndarray]
    """Each held-out problem's score, by step."""
    training: dict[str, np.ndarray]
    """A value a step, NaN where there is none."""
    seconds: np.ndarray
    """Spent in training by the end of each step, from step 0."""
    findings: list[Finding]

    @classmethod
    def read(cls, run: Run, measure: str = ACCURACY) -> Self:
        config, metrics, evals = run.config, run.metrics, run.evals
        if edits := grading_edits(run.info):  # what was graded before an edit is on another scale
            evals = [line for line in evals if line["step"] > edits[-1].step]
        first, last = at_step(evals, 0), at_step(evals, len(metrics))
        if not last:
            since = "its grading code was edited" if edits else "its last step"
            raise InputError(f"{run.path}: was not evaluated after {since}, so there is nothing to compare")
        steps, after = sorted({line["step"] for line in evals}), scores_of(last, measure)
        return cls(
            path=run.path,
            seed=config["seed"],
            settings=settings_of(run),
            info=run.info,
            last_evals=[_without_details(line) for line in last],
            shares=frozenset(name for name in after if is_rate(name, evals)),
            before=scores_of(first, measure) if first else {},
            after=after,
            accuracy={step: _pooled(lines) for step in steps if len(lines := at_step(evals, step)) == len(last)},
            training={name: np.array([m.get(key) for m in metrics], dtype=float) for name, key in TRAINING.items()},
            seconds=np.cumsum([0.0, *(line["time/step"] for line in metrics)]),
            findings=run.findings,
        )

    def with_failures_at(self, worst: dict[str, float]) -> Self:
        """This run, with the failed responses of its last evaluation given each test set's `worst` score."""
        lines = [
            {**line, "scores": estimates.scores_with_failures_at(worst[line["set"]], line)} for line in self.last_evals
        ]
        rescored = {name: values for name, values in scores_of(lines).items() if name.startswith(ACCURACY)}
        for name, values in self.after.items():  # the reward whose mean is the score must still agree with it
            if name.startswith("reward/") and np.array_equal(values, self.after.get(ACCURACY, ()), equal_nan=True):
                rescored[name] = rescored[ACCURACY]
        accuracy = self.accuracy | {lines[0]["step"]: _pooled(lines)}
        return replace(self, after=self.after | rescored, accuracy=accuracy)

    @property
    def omits_failures(self) -> bool:
        """Evaluations of format 1 left failed responses out, together with those to which no reward applied."""
        return any("failed" not in line and line.get("ungraded") for line in self.last_evals)

    @property
    def grading(self) -> Grading:
        inputs, rules = RunInputs.of(self.info), {line["set"]: line["rule"] for line in self.last_evals}
        return Grading(rules=rules, settings=self.settings, code=code_only(inputs.grading_code if inputs else {}))


@dataclass(frozen=True, kw_only=True)
class ArmRuns:
    """An arm before it is measured: one or more runs that differ only in their seeds."""

    name: str
    trials: Sequence[SeedRun]
    tuning: Tuning | None = None
    rechecks: Mapping[str, Sequence[SeedRun]] = field(default_factory=dict)
    """Its runs at tuned values that were not picked, by value."""
    unfinished: int = 0
    """How many of its seeds failed or were stopped, and so are not among its trials."""

    @property
    def settings(self) -> FlatSettings:
        return self.trials[0].settings

    @property
    def all_trials(self) -> list[SeedRun]:
        return [*self.trials, *(trial for trials in self.rechecks.values() for trial in trials)]

    @property
    def control(self) -> bool:
        return COIN in self.settings.values()


def with_failures_last(entrants: Sequence[ArmRuns]) -> list[ArmRuns]:
    """Give failed responses one score in all the runs, so that none beats a graded response of another run."""
    lines = [line for entrant in entrants for trial in entrant.all_trials for line in trial.last_evals]
    sets = {line["set"] for line in lines}
    worst = {name: estimates.worst_score(line for line in lines if line["set"] == name) for name in sets}

    def rescored(trials: Sequence[SeedRun]) -> list[SeedRun]:
        return [trial.with_failures_at(worst) for trial in trials]

    return [
        replace(each, trials=rescored(each.trials), rechecks={v: rescored(runs) for v, runs in each.rechecks.items()})
        for each in entrants
    ]


def pair_seeds(arm: ArmRuns, baseline: ArmRuns) -> list[tuple[SeedRun, SeedRun]]:
    """Runs of one seed pair up. The rest are independent, so any pairing of them is valid, and they go in order."""
    ours, theirs = ({trial.seed: trial for trial in each.trials} for each in (arm, baseline))
    shared = [(ours.pop(seed), theirs.pop(seed)) for seed in sorted(ours.keys() & theirs.keys())]
    return [*shared, *zip(ours.values(), theirs.values(), strict=False)]


def settings_of(run: Run) -> FlatSettings:
    """`covey sft` and `covey train` take the same config, so the kind of run counts as a setting."""
    remember_secrets(run.config)  # its findings may quote them
    return flatten(run.config) | {"kind": run.info.get("kind", "train")}


def has_ended(run: Run) -> bool:
    """Its model is not needed, and may have been deleted. It is saved after the last evaluation."""
    if (steps := run.config["train"]["steps"]) != len(run.metrics):
        return False
    return run.model_path.exists() or len(at_step(evals := run.evals, steps)) >= len(at_step(evals, 0))


def _without_details(line: Line) -> Line:
    """Of its figures by problem, which are large, only the share of failed responses is needed later."""
    return {**line, "by_problem": {"failed": (line.get("by_problem") or {}).get("failed")}}


def _pooled(lines: Sequence[Line]) -> np.ndarray:
    return np.array([score for line in lines for score in line["scores"]], dtype=float)
