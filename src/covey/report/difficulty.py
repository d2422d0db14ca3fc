"""Reward by difficulty, before training and after.

Without a difficulty column, problems are binned by how the untrained model did on them. A bin of problems that it
failed holds the unlucky ones too, which would do better next time with no training at all. So half of the samples
choose the bin, and the other half are measured: after training too, as every evaluation uses the same random streams.
"""

import re
from bisect import bisect_left
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from covey.display.text import one_line
from covey.report.charts import Chart, Series, is_number, with_intervals
from covey.report.logs import Line, RunLog, distinct
from covey.report.numbers import number
from covey.run.estimates import mean, mean_interval, proportion_interval, range_of
from covey.run.evaluations import is_rate

_MOST_LEVELS = 10
_RANGES = 5

Bins = dict[str, list[int]]
"""The places of each bin's problems, with the bins in the order to show them."""


@dataclass(frozen=True)
class _Binned:
    log: RunLog
    stages: dict[str, Line]
    bins: Bins
    first_sample: int
    """Those before it chose the bins."""


def why_no_difficulty(line: Line) -> str | None:
    if not line.get("by_problem"):
        return "Reward by difficulty needs each problem's outcomes, which were not logged."
    if not _has_column(line) and line["samples"] < 2:
        return "Reward by difficulty needs a difficulty or level column, or eval.samples of 2 or more."
    return None


def difficulty_charts(runs: Sequence[tuple[RunLog, list[Line]]], measure: str, suffix: str) -> list[Chart]:
    binned = [_bin(log, lines) for log, lines in runs if not why_no_difficulty(lines[0])]
    by_column = [run for run in binned if not run.first_sample]
    # A single bin would only repeat the headline figure, with another interval.
    by_outcome = [run for run in binned if run.first_sample and "before" in run.stages and len(run.bins) > 1]
    share = is_rate(runs[0][1][-1])
    title = f"{measure} by difficulty{suffix}"
    charts = [
        _chart(title, by_column, None, share, "difficulty", "With 95% intervals"),
        _chart(
            title,
            by_outcome,
            None,
            share,
            "solved before training" if share else "score before training",
            "Half the samples bin, and half are measured",
        ),
    ]
    # Rewards are logged as a mean a problem, which cannot be halved. So they need the column.
    judged = runs[0][1][-1]["rule"]["reward"]
    for name in distinct(
        name for run in by_column for line in run.stages.values() for name in line["by_problem"]["rewards"]
    ):
        if name != judged:
            title = f"Reward: {name} by difficulty{suffix}"
            charts.append(_chart(title, by_column, name, False, "difficulty", "With 95% intervals"))
    return charts


def _has_column(line: Line) -> bool:
    return len({str(level) for level in line["by_problem"].get("difficulty") or ()}) > 1


def _bin(log: RunLog, lines: Sequence[Line]) -> _Binned:
    before = lines[0]
    stages = log.stages(lines)
    if _has_column(before):
        return _Binned(log, stages, _by_level(before["by_problem"]["difficulty"], before["scores"]), 0)
    half = before["samples"] // 2
    scores = [mean(outcomes[:half]) for outcomes in before["by_problem"]["outcomes"]]
    return _Binned(log, stages, _by_number(scores, _RANGES, share=is_rate(before)), half)


def _by_level(levels: Sequence[Any], scores: Sequence[float | None]) -> Bins:
    if all(level is None or is_number(level) for level in levels):
        bins = _by_number(levels, _MOST_LEVELS, share=False)
    else:
        names = [None if level is None else one_line(str(level), 24) for level in levels]
        common = [name for name, _ in Counter(filter(None, names)).most_common(_MOST_LEVELS)]
        bins = {name: [place for place, own in enumerate(names) if own == name] for name in common}
        # "Level 2" goes before "Level 10", and words such as "easy" go by how the untrained model did.
        order = sorted(bins, key=lambda name: (_numbers_in(name), -(mean([scores[p] for p in bins[name]]) or 0)))
        bins = {name: bins[name] for name in order}
    rest = sorted(set(range(len(levels))).difference(*bins.values()))
    return bins | ({"(other)": rest} if rest else {})


def _by_number(values: Sequence[float | None], most: int, share: bool) -> Bins:
    """A bin for each value, or if there are more than `most`, ranges that hold about as many problems each."""
    ordered = sorted(value for value in values if value is not None)
    tops = sorted(set(ordered))
    if len(tops) > most:
        tops = sorted({ordered[(len(ordered) * part - 1) // _RANGES] for part in range(1, _RANGES + 1)})
    members: list[list[tuple[float, int]]] = [[] for _ in tops]
    for place, value in enumerate(values):
        if value is not None:
            members[bisect_left(tops, value)].append((value, place))
    bins: Bins = {}
    for own in members:
        ends = (f"{end:.0%}" if share else number(end) for end, _ in (min(own), max(own)))
        bins.setdefault(" to ".join(distinct(ends)), []).extend(place for _, place in own)
    return bins


def _chart(title: str, runs: Sequence[_Binned], reward: str | None, share: bool, x_title: str, caption: str) -> Chart:
    names = distinct(name for run in runs for name in run.bins)
    return Chart(
        title=title,
        kind="bars",
        series=[_series(run, stage, reward, share) for run in runs for stage in run.stages],
        categories=sorted(names, key=_numbers_in) if len(runs) > 1 and all(map(_numbers_in, names)) else names,
        x_title=x_title,
        caption=caption,
        percent=share,
    )


def _series(run: _Binned, stage: str, reward: str | None, share: bool) -> Series:
    line = run.stages[stage]
    if reward is None:
        scores = [mean(outcomes[run.first_sample :]) for outcomes in line["by_problem"]["outcomes"]]
    else:
        scores = line["by_problem"]["rewards"].get(reward) or [None] * len(line["scores"])
    graded = {name: [scores[p] for p in places if scores[p] is not None] for name, places in run.bins.items()}
    bins: dict[str, Any] = {name: own for name, own in graded.items() if own}
    series = Series(
        x=list(bins),
        y=[mean(own) for own in bins.values()],
        notes=[f"{len(own):,} problem{'s' * (len(own) > 1)}" for own in bins.values()],
        name=stage,
        owner=run.log.owner,
        faint=stage == "before",
    )
    samples = line["samples"] - run.first_sample
    bounds = range_of([score for own in bins.values() for score in own] or [0])
    intervals = [proportion_interval(own, samples) if share else mean_interval(own, bounds) for own in bins.values()]
    return with_intervals(series, intervals)


def _numbers_in(name: str) -> list[float]:
    return [float(found) for found in re.findall(r"(?:(?<!\w)-)?\d+(?:\.\d+)?", name.replace(",", ""))]
