"""A run's held-out figures problem by problem, from its evaluations of one step."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from covey.errors import InputError, unknown
from covey.run import evaluations
from covey.run.estimates import pass_at

Line = Mapping[str, Any]

ACCURACY = "accuracy"
LENGTH = "length"


def read_measure(given: str) -> str:
    """The name that a measure goes by, from the way a user wrote it."""
    if not given.lower().startswith("pass@"):
        return given
    k = given[len("pass@") :]
    if not k.isdecimal() or len(k) > 9 or int(k) < 1:
        raise InputError(f"--measure: {given!r} should be pass@K for a whole number K, as in pass@4")
    return ACCURACY if int(k) == 1 else f"pass@{int(k)}"


def refuse_unknown_measure(measure: str, known: Iterable[str], arm: str) -> None:
    if measure in (known := list(known)):
        return
    if measure.startswith("pass@"):
        raise InputError(
            f"--measure: {measure} of {arm!r} needs eval.samples of at least {measure[len('pass@') :]}, "
            f"and a success rule that is right or wrong"
        )
    raise InputError(f"--measure: {arm!r} has an {unknown('measure', measure, known)}")


def measure_names(
    *, sets: Sequence[str], rewards: Iterable[str], samples: int, by_mean: bool, deciding: str
) -> list[str]:
    """Pass@k is given for powers of two, the number of samples, and any k that decides."""
    ks = {2**power for power in range(samples.bit_length())} | {samples}
    if deciding.startswith("pass@"):
        ks.add(int(deciding[len("pass@") :]))
    return [
        ACCURACY,
        *(f"{ACCURACY}/{name}" for name in sets if len(sets) > 1),
        *(f"pass@{k}" for k in sorted(ks) if 1 < k <= samples and not by_mean),
        *(f"reward/{name}" for name in dict.fromkeys(rewards)),
        LENGTH,
    ]


def at_step(evals: Sequence[Line], step: int) -> list[Line]:
    return sorted((line for line in evals if line["step"] == step), key=lambda line: line["set"])


def scores_of(lines: Sequence[Line], deciding: str = ACCURACY) -> dict[str, np.ndarray]:
    """Each measure's value on the problems of all the sets, end to end. NaN where a problem has none."""
    names = measure_names(
        sets=[line["set"] for line in lines],
        rewards=(name for line in lines for name in line["rewards"]),
        samples=lines[0]["samples"],
        by_mean=not all(map(evaluations.is_rate, lines)),
        deciding=deciding,
    )
    found = {name: np.concatenate([_column(line, name) for line in lines]) for name in names}
    return {name: values for name, values in found.items() if not np.isnan(values).all()}


def is_rate(measure: str, lines: Sequence[Line]) -> bool:
    kind, _, name = measure.partition("/")
    if kind == ACCURACY:
        return all(evaluations.is_rate(line) for line in lines if name in ("", line["set"]))
    return kind.startswith("pass@")


def sign_of(measure: str) -> int:
    """1 if more of the measure is better, and -1 if less is."""
    return -1 if measure == LENGTH else 1


def complete(rows: Sequence[np.ndarray | None]) -> np.ndarray | None:
    """[runs, problems], on the problems that have a value in every run. None if there is no such problem."""
    present = [row for row in rows if row is not None]
    if len(present) < len(rows):
        return None
    table = np.stack(present)
    kept = np.isfinite(table).all(0)
    return table[:, kept] if kept.any() else None


def _column(line: Line, measure: str) -> np.ndarray:
    kind, _, name = measure.partition("/")
    details = line.get("by_problem") or {}
    if kind == ACCURACY:
        values = line["scores"] if name in ("", line["set"]) else None
    elif kind == "reward":
        values = details.get("rewards", {}).get(name)
    elif kind == LENGTH:
        values = details.get("length")
    else:
        values = [_pass_at(int(kind[len("pass@") :]), outcomes) for outcomes in details.get("outcomes", ())]
    return np.array(values, dtype=float) if values else np.full(len(line["scores"]), math.nan)


def _pass_at(k: int, outcomes: Sequence[float | None]) -> float | None:
    graded = [outcome for outcome in outcomes if outcome is not None]
    return pass_at(k, len(graded), round(sum(graded))) if len(graded) >= k else None
