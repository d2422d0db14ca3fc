"""Reading the lines of `evals.jsonl`: what a line measures, and which lines may be compared."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeVar

from covey.run.inputs import RunInputs

Line = Mapping[str, Any]
L = TypeVar("L", bound=Line)


def is_rate(line: Line) -> bool:
    """Whether the line's `avg` is an accuracy, as opposed to the mean of a reward on any scale.

    It is if the rule is a threshold, or if the reward's values were all 0 or 1, which gives the line a `pass_at`.
    """
    return not line["rule"].get("mean") or line.get("pass_at") is not None


def direction(line: Line) -> int:
    """1 if the evaluation is better than the run's first beyond its interval, -1 if it is worse, and otherwise 0."""
    low, high = (line.get("change") or {}).get("interval") or (0, 0)
    return int(low > 0) - int(high < 0)


def what_changed(before: Line, after: Line) -> str | None:
    """Why two evaluations of one set may not be compared, in words. None if they may."""
    if before["rule"] != after["rule"]:
        return "the success rule changed"
    if "failed" in after and "failed" not in before and before.get("ungraded"):
        return "failed responses began to count as wrong"
    if _differ(before, after, "grading"):
        return "the grading code was edited"
    if _differ(before, after, "fingerprint"):
        return "the test problems changed"
    return None


def _differ(before: Line, after: Line, key: str) -> bool:
    """A key that a line lacks, as one of format 1 lacks `grading`, is no evidence of a change."""
    return len({before.get(key), after.get(key)} - {None}) > 1


def by_set(lines: Iterable[Line], info: Mapping[str, Any]) -> dict[str, list[dict[str, Any]]]:
    """Group a run's evaluations by test set. `info` is its `run.json`."""
    inputs = RunInputs.of(info)
    sets: dict[str, list[dict[str, Any]]] = {}
    for line in lines:
        sets.setdefault(line["set"], []).append(with_grading(line, inputs))
    return {name: [line for stretch in stretches(own) for line in _on_one_scale(stretch)] for name, own in sets.items()}


def _on_one_scale(lines: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """A reward whose values were all 0 or 1 in only some evaluations is a mean in all of them."""
    if all(map(is_rate, lines)):
        return lines
    return [line | {"pass_at": None, "pass_at_interval": None} for line in lines]


def with_grading(line: Line, inputs: RunInputs | None) -> dict[str, Any]:
    """Give a line of format 1 the digest of the grading code with which its run began, if that is known."""
    return {"grading": inputs and (inputs.first_grading or inputs.grading), **line}


def stretches(lines: Sequence[L]) -> list[list[L]]:
    """Split one set's evaluations wherever the grading or the problems changed."""
    found: list[list[L]] = []
    for line in lines:
        if not found or what_changed(found[-1][-1], line):
            found.append([])
        found[-1].append(line)
    return found


def comparable(lines: Sequence[L]) -> list[L]:
    """Those of one set's evaluations that were graded like the latest."""
    return [line for stretch in stretches(lines) if not what_changed(stretch[-1], lines[-1]) for line in stretch]
