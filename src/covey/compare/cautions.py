"""Reasons to doubt a comparison that lie in how its runs were evaluated, or in how they came out."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from covey.compare.results import Arm, Interval
from covey.compare.scores import ACCURACY, LENGTH
from covey.compare.settings import HOW_NOT_WHAT, SAMPLING, differing
from covey.compare.trials import ArmRuns
from covey.run import inputs

_CEILING = 0.9
_NAMED_BY = {"data": "task.", "starting weights": "model.", "algorithm code": "algorithm."}


def bias_towards(winner: ArmRuns, loser: ArmRuns, measure: str, bounds: Interval) -> str | None:
    """What may have put `winner` ahead in `measure`, whose range is `bounds`, other than its training. None if nothing.

    Arms that differ only in the sampling of their evaluations are a test of that sampling, so their gap stands.
    """
    if winner.unfinished:
        seeds = winner.unfinished + len(winner.trials)
        return f"{winner.unfinished} of the {seeds} runs of {winner.name} did not finish, and may have been its worst"
    has_failures = any(line.get("failed") for trial in winner.trials for line in trial.last_evals)
    if has_failures and measure.startswith("reward/") and bounds[0] < 0:
        return f"the failed responses of {winner.name} may count for more than the wrong ones of {loser.name}"
    keys = differing([winner.settings, loser.settings], ("seed", "eval.samples", *HOW_NOT_WHAT))
    sampling = [key for key in keys if key.removeprefix("eval.") in SAMPLING]
    if sampling and sampling != keys:
        return f"they were evaluated with different {', '.join(sampling)}"
    return None


def run_cautions(entrants: Sequence[ArmRuns], measure: str) -> Iterator[str]:
    trials = [trial for entrant in entrants for trial in entrant.trials]
    sampling = {f"eval.{key}" for key in (*SAMPLING, "samples")}
    if keys := [key for key in differing(trial.settings for trial in trials) if key in sampling]:
        yield f"The arms are evaluated with different {', '.join(keys)}, which alone can open a gap."
    yield from _about_inputs(entrants)
    if left_out := max(sum(line.get("left_out", 0) for line in trial.last_evals) for trial in trials):
        yield f"{left_out} test problems are left out, because a model was trained on them."
    graded = np.isfinite([trial.after[measure] for trial in trials])
    if partly := int((graded.any(0) & ~graded.all(0)).sum()):
        yield f"{partly} problems have no value of {measure} in some runs, and are left out wherever those runs count."
    yield from _about_pairs(entrants)
    if _vary([trial.info.get("versions") for trial in trials]):
        yield "The runs were made with different versions of Covey or its libraries; see their run.json."
    if _vary([trial.info.get("hardware") for trial in trials]):
        yield "The runs were made on different hardware or numbers of threads, so their times do not compare."


def result_cautions(arms: Sequence[Arm], measure: str) -> Iterator[str]:
    baseline, own = arms[0], arms[0].measures[measure]
    if measure != LENGTH and own.before is not None and own.after.mean <= own.before.mean:
        yield f"The baseline, {baseline.name}, did not improve in {measure}, so there was little to do better or worse."
    accuracy = baseline.measures.get(ACCURACY)
    if measure == ACCURACY and accuracy and accuracy.share and accuracy.after.mean >= _CEILING:
        yield f"The baseline, {baseline.name}, ends at {accuracy.after.mean:.0%}, which leaves little room for a gap."
    for arm in arms:
        difference = arm.measures[measure].difference
        beaten = "higher" if measure == LENGTH else "lower"
        if arm.control and difference is not None and difference.call not in (beaten, "untested"):
            yield f"{baseline.name} is not detectably ahead of a random reward, so any gain may not be the reward's."
    if edges := [f"{arm.name} ({arm.tuning.picked})" for arm in arms if arm.tuning and arm.tuning.at_edge]:
        yield f"The pick is at the edge of the grid for {', '.join(edges)}; a better value may lie beyond it."


def _about_pairs(entrants: Sequence[ArmRuns]) -> Iterator[str]:
    baseline, *others = entrants
    for count in sorted({len(arm.trials) for arm in others} - {len(baseline.trials)}):
        names = ", ".join(arm.name for arm in others if len(arm.trials) == count)
        yield (
            f"{names} against {baseline.name}: the numbers of runs differ ({count} against {len(baseline.trials)}), so "
            f"the difference is over {min(count, len(baseline.trials))} of each, and is not that of the arms' means."
        )


def _about_inputs(entrants: Sequence[ArmRuns]) -> Iterator[str]:
    """What differs between arms, or changed within one, where the table of settings does not show it."""
    baseline, *others = entrants
    for arm in others:
        ours, theirs, pair = arm.trials[0], baseline.trials[0], f"{arm.name} against {baseline.name}"
        for name in ours.after:
            if name in theirs.after and (reason := ours.grading.mismatch(theirs.grading, name)):
                yield f"{pair}: {name} is not compared, because {reason}."
        keys = differing([ours.settings, theirs.settings], ("algorithm.preset",))
        for what in inputs.differences(ours.info, theirs.info):
            if what in _NAMED_BY and not any(key.startswith(_NAMED_BY[what]) for key in keys):
                yield f"{pair}: they differ in their {what}, although their settings name the same paths."
    for trial in (trial for entrant in entrants for trial in entrant.trials):
        if edits := inputs.grading_edits(trial.info):
            yield (
                f"The grading code of {trial.path} was edited after step {edits[-1].step}, "
                f"so its evaluations up to that step are left out."
            )


def _vary(values: Sequence[Any]) -> bool:
    return any(value != values[0] for value in values)
