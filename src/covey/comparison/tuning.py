"""Picking each arm's value under `--tune`, and keeping the luck of that pick from making a winner.

A pick rests on one run per value, and all of an arm's seeds share it, so a bad pick looks like a worse method however
many seeds there are. An arm therefore wins only if it beats the other at every value that the other could have picked.
If the other arm is as good at its best value, that one test passes by chance no more often than an untuned comparison
does. This is an intersection-union test, which needs no allowance for the number of values.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any

from covey.comparison.arms import ArmRuns, sign_among
from covey.comparison.results import Difference, Doubt
from covey.comparison.scores import sign_of
from covey.config.comparing import differing_keys

ValidationScores = Mapping[str, float | None]
"""One arm's validation score for each value. None where the run failed."""


def pick(
    scores: ValidationScores,
    all_arms: Sequence[ValidationScores],
    measure: str,
    trained: str | None = None,
    infos: Sequence[Mapping[str, Any]] = (),
) -> str | None:
    """The best value, or None if every run failed.

    A tie goes to the value at which the arm is already `trained`, and then to the best on average over all the arms.
    `infos` are the tuning runs' `Run.info`, which say whether the measure is a penalty.
    """
    sign = sign_of(measure, infos)
    known = {value: sign * score for value, score in scores.items() if score is not None}

    def rank(value: str) -> tuple[float, bool, float]:
        pooled = fmean(sign * score for arm in all_arms if (score := arm.get(value)) is not None)
        return float(f"{known[value]:.12g}"), value == trained, pooled  # rounding error must not break a tie

    return max(known, key=rank, default=None)


def confirm_difference(
    arm: ArmRuns,
    baseline: ArmRuns,
    difference: Callable[[ArmRuns, ArmRuns], Difference | None],
    *,
    measure: str,
    deciding: bool,
) -> Difference | None:
    """`difference(arm, baseline)`, with its call withdrawn unless it holds at the loser's other values too."""
    found = difference(arm, baseline)
    if found is None or found.call not in ("higher", "lower"):
        return found
    winner, loser = (arm, baseline) if found.mean * sign_among(measure, arm, baseline) > 0 else (baseline, arm)
    for value in _values_to_beat(winner, loser, measure, deciding):
        again = None
        if trials := loser.rechecks.get(value):
            rival = replace(loser, trials=trials)
            again = difference(rival, baseline) if loser is arm else difference(arm, rival)
        if again is None or again.call != found.call:
            return replace(found, call="unconfirmed", doubt=Doubt(arm=loser.name, value=value, difference=again))
    return found


def _values_to_beat(winner: ArmRuns, loser: ArmRuns, measure: str, deciding: bool) -> list[str]:
    """The likeliest to overturn the call come first, since the rest then need no runs.

    Values are picked for the deciding measure alone. A gap in another only has to hold at the winner's value.
    """
    if (tuning := loser.tuning) is None:
        return []
    if winner.tuning is None:
        tuned = [{key: value for key, value in each.settings.items() if key in tuning.keys} for each in (winner, loser)]
        if tuned[0] and not differing_keys(tuned):
            return []  # the winner was given the loser's value, so the two differ in no pick
    theirs = winner.tuning.picked if winner.tuning else None
    others = {value: score for value, score in tuning.scores.items() if score is not None and value != tuning.picked}
    if not deciding and theirs in tuning.scores:
        return [value for value in others if value == theirs]
    return sorted(others, key=lambda value: (value != theirs, -sign_among(measure, winner, loser) * others[value]))
