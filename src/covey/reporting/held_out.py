"""Charts of the evaluations, and of reward by difficulty.

Without a difficulty column, problems are binned by how the untrained model did on them. A bin of problems that it
failed holds the unlucky ones too, which would do better next time with no training at all. So half of the samples
choose the bin, and the other half are measured: after training too, as every evaluation uses the same random streams.
"""

import re
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from covey.reporting.components import (
    HIGHER_IS_BETTER,
    Block,
    Chart,
    Charts,
    Note,
    ReportSection,
    Series,
    is_number,
    number,
    thinned,
    with_intervals,
)
from covey.reporting.curves import reward_guidance
from covey.reporting.logs import RunLog, distinct
from covey.reporting.verdict import measure_name
from covey.run.divergence import TEACHER_KL, is_judged_by_kl
from covey.run.findings.evidence import span
from covey.run.logs import Line, comparable, is_rate, stretches, what_changed
from covey.run.statistics import mean, mean_interval, proportion_interval, range_of
from covey.utils.text import one_line

_MAX_LEVELS = 10
_RANGES = 5
_BY_COLUMN = "Problems are grouped by their difficulty column. Error bars are 95% intervals."
_BY_OUTCOME = (
    "Problems are binned using half of the untrained model's samples and scored on the other half, "
    "to avoid regression to the mean."
)

Bins = dict[str, list[int]]
"""The indices of each bin's problems, with the bins in the order to show them."""

Evaluated = Sequence[tuple[RunLog, Sequence[Line]]]
"""Runs, each with its evaluations of one test set."""


@dataclass(frozen=True)
class _Binned:
    log: RunLog
    stages: dict[str, Line]
    bins: Bins
    first_sample: int
    """The first sample that is scored. The earlier ones were used to choose the bins."""


def held_out_section(logs: Sequence[RunLog]) -> ReportSection:
    """Chart the evaluations on each test set, and then the score on any validation set."""
    blocks: list[Block] = []
    names = distinct(name for log in logs for name in log.test_evals)
    for name in names:
        runs = [(log, comparable(log.evals[name])) for log in logs if name in log.test_evals]
        suffix = f" ({name})" if len(names) > 1 else ""
        charts = []
        # Runs that are judged by different rules do not share an axis.
        for measure in distinct(measure_name(lines[-1]) for _, lines in runs if not is_judged_by_kl(lines[-1])):
            alike = [(log, lines) for log, lines in runs if measure_name(lines[-1]) == measure]
            charts += [_score(alike, f"Held-out {measure[0].lower()}{measure[1:]}{suffix}"), _pass_at(alike, suffix)]
            charts += _difficulty_charts(alike, measure, suffix)
        blocks.append(Charts([*charts, _teacher_kl(runs, suffix), *_other_charts(runs, suffix)]))
    blocks.append(Charts(list(_validation_charts(logs))))
    firsts = (lines[0] for log in logs for lines in log.test_evals.values())
    reasons = (_why_no_difficulty(line) for line in firsts if not is_judged_by_kl(line))
    return ReportSection("Evaluation", [*blocks, *map(Note, distinct([*_left_out(logs), *filter(None, reasons)]))])


def _validation_charts(logs: Sequence[RunLog]) -> Iterator[Chart]:
    by_title: dict[str, list[tuple[RunLog, Sequence[Line]]]] = {}
    for log in logs:
        for name, lines in log.evals.items():
            if name not in log.test_evals:
                by_title.setdefault(f"{measure_name(lines[-1])} ({name})", []).append((log, comparable(lines)))
    caption = "The mean over the validation problems, which chooses the best step (★). The band is a 95% interval."
    return (replace(_score(runs, title), caption=caption) for title, runs in by_title.items())


def _left_out(logs: Sequence[RunLog]) -> Iterator[str]:
    for log in logs:
        for lines in log.evals.values():
            for stretch in stretches(lines):
                if changed := what_changed(stretch[-1], lines[-1]):
                    yield log.about(f"The charts leave out the evaluation of {span(stretch)}, as {changed} later.")


def _score(runs: Evaluated, title: str) -> Chart:
    series = [
        with_intervals(_curve(log, lines, [line["avg"] for line in lines]), [line["interval"] for line in lines])
        for log, lines in runs
    ]
    percent = is_rate(runs[0][1][-1])
    return Chart(
        title=title,
        caption="The mean over the test problems. The band is a 95% interval.",
        guidance=HIGHER_IS_BETTER,
        series=list(map(thinned, series)),
        percent=percent,
    )


def _teacher_kl(runs: Evaluated, suffix: str) -> Chart:
    series = []
    for log, lines in runs:
        estimates = [line.get(TEACHER_KL, {}) for line in lines]
        curve = _curve(log, lines, [each.get("avg") for each in estimates])
        series.append(thinned(with_intervals(curve, [each.get("interval") for each in estimates])))
    return Chart(
        title=f"Held-out KL to the teacher{suffix}",
        caption="Nats per token, on the model's own responses to the test problems. The band is a 95% interval.",
        guidance="Lower is closer to the teacher, which is good only if the teacher is.",
        series=series,
    )


def _pass_at(runs: Evaluated, suffix: str) -> Chart:
    series = []
    for log, lines in runs:
        for name, line in log.stages(lines).items():
            ks = sorted(line["pass_at"] or {}, key=int)
            passes = [line["pass_at"][k] for k in ks]
            curve = Series(x=list(map(int, ks)), y=passes, name=name, owner=log.owner, faint=name == "before")
            # Pass@1 is the mean score, so it has the interval that the page gives for that.
            intervals = [line["interval"] if k == "1" else line["pass_at_interval"][k] for k in ks]
            series.append(with_intervals(curve, intervals))
    return Chart(
        title=f"Pass@k{suffix}",
        caption="The chance that at least one of k samples is correct.",
        guidance=HIGHER_IS_BETTER,
        series=series,
        x_title="k (samples per problem)",
        log_x=True,
        percent=True,
    )


def _other_charts(runs: Evaluated, suffix: str) -> Iterator[Chart]:
    yield Chart(
        title=f"Distinct answers{suffix}",
        caption="Different final answers, as a percentage of the samples per problem.",
        guidance="A fall is good only if accuracy rises with it.",
        series=[thinned(_curve(log, lines, [line.get("distinct_answers") for line in lines])) for log, lines in runs],
        percent=True,
    )
    for name in distinct(name for _, lines in runs for name in lines[-1]["rewards"]):
        if any(name != lines[-1]["rule"]["reward"] for _, lines in runs):
            series = [_curve(log, lines, [line["rewards"].get(name) for line in lines]) for log, lines in runs]
            yield Chart(
                title=f"Held-out reward: {name}{suffix}",
                caption="The mean over the test problems, before weighting.",
                guidance=reward_guidance([log for log, _ in runs], name),
                series=list(map(thinned, series)),
            )


def _curve(log: RunLog, lines: Sequence[Line], values: Sequence[float | None]) -> Series:
    return Series(x=[line["step"] for line in lines], y=values, owner=log.owner)


def _why_no_difficulty(line: Line) -> str | None:
    if not line.get("by_problem"):
        return "Reward by difficulty needs each problem's outcomes, which were not logged."
    if not _has_column(line) and line["samples"] < 2:
        return "Reward by difficulty needs a difficulty or level column, or eval.samples of 2 or more."
    return None


def _difficulty_charts(runs: Evaluated, measure: str, suffix: str) -> list[Chart]:
    binned = [_bin(log, lines) for log, lines in runs if not _why_no_difficulty(lines[0])]
    by_column = [run for run in binned if not run.first_sample]
    # A single bin would only repeat the headline figure, with another interval.
    by_outcome = [run for run in binned if run.first_sample and "before" in run.stages and len(run.bins) > 1]
    percent = is_rate(runs[0][1][-1])
    title = f"{measure} by difficulty{suffix}"
    charts = [
        _chart(title, by_column, None, percent, "difficulty", _BY_COLUMN),
        _chart(
            title,
            by_outcome,
            None,
            percent,
            "success rate before training" if percent else "score before training",
            _BY_OUTCOME,
        ),
    ]
    # Rewards are logged as a mean per problem, which cannot be halved. So they need the column.
    judged = runs[0][1][-1]["rule"]["reward"]
    for name in distinct(
        name for run in by_column for line in run.stages.values() for name in line["by_problem"]["rewards"]
    ):
        if name != judged:
            title = f"Reward: {name} by difficulty{suffix}"
            charts.append(_chart(title, by_column, name, False, "difficulty", _BY_COLUMN))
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
    return _Binned(log, stages, _by_number(scores, _RANGES, percent=is_rate(before)), half)


def _by_level(levels: Sequence[Any], scores: Sequence[float | None]) -> Bins:
    if all(level is None or is_number(level) for level in levels):
        bins = _by_number(levels, _MAX_LEVELS, percent=False)
    else:
        names = [None if level is None else one_line(str(level), 24) for level in levels]
        common = [name for name, _ in Counter(filter(None, names)).most_common(_MAX_LEVELS)]
        bins = {name: [index for index, own in enumerate(names) if own == name] for name in common}
        # "Level 2" goes before "Level 10", and words such as "easy" go by how the untrained model did.
        order = sorted(bins, key=lambda name: (_numbers_in(name), -(mean([scores[p] for p in bins[name]]) or 0)))
        bins = {name: bins[name] for name in order}
    rest = sorted(set(range(len(levels))).difference(*bins.values()))
    return bins | ({"(other)": rest} if rest else {})


def _by_number(values: Sequence[float | None], most: int, percent: bool) -> Bins:
    """Make a bin per value, or if there are more than `most`, ranges that hold about as many problems each."""
    ordered = sorted(value for value in values if value is not None)
    tops = sorted(set(ordered))
    if len(tops) > most:
        tops = sorted({ordered[(len(ordered) * part - 1) // _RANGES] for part in range(1, _RANGES + 1)})
    members: list[list[tuple[float, int]]] = [[] for _ in tops]
    for index, value in enumerate(values):
        if value is not None:
            members[bisect_left(tops, value)].append((value, index))
    bins: Bins = {}
    for own in members:
        ends = (f"{end:.0%}" if percent else number(end) for end, _ in (min(own), max(own)))
        bins.setdefault(" to ".join(distinct(ends)), []).extend(index for _, index in own)
    return bins


def _chart(title: str, runs: Sequence[_Binned], reward: str | None, percent: bool, x_title: str, caption: str) -> Chart:
    names = distinct(name for run in runs for name in run.bins)
    return Chart(
        title=title,
        kind="bars",
        series=[_series(run, stage, reward, percent) for run in runs for stage in run.stages],
        categories=sorted(names, key=_numbers_in) if len(runs) > 1 and all(map(_numbers_in, names)) else names,
        x_title=x_title,
        caption=caption,
        guidance=HIGHER_IS_BETTER if reward is None else reward_guidance([run.log for run in runs], reward),
        percent=percent,
    )


def _series(run: _Binned, stage: str, reward: str | None, percent: bool) -> Series:
    line = run.stages[stage]
    if reward is None:
        scores = [mean(outcomes[run.first_sample :]) for outcomes in line["by_problem"]["outcomes"]]
    else:
        scores = line["by_problem"]["rewards"].get(reward) or [None] * len(line["scores"])
    graded = {name: [scores[p] for p in indices if scores[p] is not None] for name, indices in run.bins.items()}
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
    intervals = [proportion_interval(own, samples) if percent else mean_interval(own, bounds) for own in bins.values()]
    return with_intervals(series, intervals)


def _numbers_in(name: str) -> list[float]:
    return [float(found) for found in re.findall(r"(?:(?<!\w)-)?\d+(?:\.\d+)?", name.replace(",", ""))]
