"""One evaluation of a sweep, and its difference from another."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from covey.display.text import with_interval
from covey.run import estimates
from covey.run.estimates import Interval
from covey.run.evaluations import is_rate

Line = Mapping[str, Any]
"""As in `evals.jsonl`, with an `arm`."""


@dataclass(frozen=True)
class Gap:
    mean: float
    interval: Interval | None

    @property
    def sign(self) -> int:
        """0 unless it is beyond noise."""
        return 0 if self.interval is None else (self.interval[0] > 0) - (self.interval[1] < 0)


def measure_name(line: Line) -> str:
    return f"Avg@{line['samples']}" if is_rate(line) else f"mean {line['rule']['reward']}"


def pass_k(line: Line) -> int | None:
    """The largest k that leaves half the samples over, as with Pass@16 from 32."""
    return max((k for k in map(int, line["pass_at"] or ()) if 1 < k <= line["samples"] // 2), default=None)


def gap(before: Line, after: Line, k: int | None = None) -> Gap | None:
    """Paired by problem. With `k`, in Pass@k."""
    shares, worst = is_rate(before) and is_rate(after), estimates.worst_score([before, after])
    if k is not None and not shares:
        return None
    found = estimates.paired_change(zip(_scores(before, k, worst), _scores(after, k, worst), strict=True), shares)
    return None if found is None else Gap(found["avg"], found["interval"])


def signed(found: Gap | None, line: Line) -> str:
    if found is None:
        return "-"
    scale, spec = (100, "+.1f") if is_rate(line) else (1, "+.4g")
    return with_interval(scale * found.mean, [scale * end for end in found.interval or ()], spec)


def failures(lines: Sequence[Line]) -> str:
    """A sentence to follow a verdict, which counts the failed responses behind it. Empty if there are none."""
    if not (failed := [line for line in lines if line.get("failed")]):
        return ""
    arms = {line["arm"]: [other for other in lines if other["arm"] == line["arm"]] for line in failed}
    counts = (
        f"{sum(line.get('failed', 0) for line in own):,} of "
        f"{sum(line['problems'] * line['samples'] for line in own):,} responses ({arm})"
        for arm, own in arms.items()
    )
    return f" A reward or an environment failed on {', '.join(counts)}."


def fractions(line: Line) -> list[str]:
    """Of positions fired and of tokens changed."""
    return ["-" if line.get(key) is None else f"{line[key]:.1%}" for key in ("fired", "changed")]


def _scores(line: Line, k: int | None, worst: float) -> Sequence[float | None]:
    if k is None:
        return estimates.scores_with_failures_at(worst, line)
    graded = ([outcome for outcome in own if outcome is not None] for own in line["by_problem"]["outcomes"])
    return [estimates.pass_at(k, len(own), round(sum(own))) if len(own) >= k else None for own in graded]
