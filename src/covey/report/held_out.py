"""Charts of the evaluations."""

from collections.abc import Iterator, Sequence

from covey.report.blocks import Block, Charts, Note, Section
from covey.report.charts import Chart, Series, thinned, with_intervals
from covey.report.difficulty import difficulty_charts, why_no_difficulty
from covey.report.logs import Line, RunLog, distinct
from covey.report.verdict import measure_name
from covey.run.evaluations import comparable, is_rate, stretches, what_changed
from covey.run.findings.evidence import span

Evaluated = Sequence[tuple[RunLog, list[Line]]]
"""Runs, each with its evaluations of one set."""


def held_out_section(logs: Sequence[RunLog]) -> Section:
    blocks: list[Block] = []
    names = distinct(name for log in logs for name in log.evals)
    for name in names:
        runs = [(log, comparable(log.evals[name])) for log in logs if name in log.evals]
        suffix = f" ({name})" if len(names) > 1 else ""
        charts = []
        # Runs that are judged by different rules do not share an axis.
        for measure in distinct(measure_name(lines[-1]) for _, lines in runs):
            alike = [(log, lines) for log, lines in runs if measure_name(lines[-1]) == measure]
            charts += [_score(alike, f"Held-out {measure[0].lower()}{measure[1:]}{suffix}"), _pass_at(alike, suffix)]
            charts += difficulty_charts(alike, measure, suffix)
        blocks.append(Charts([*charts, *_other_charts(runs, suffix)]))
    reasons = (why_no_difficulty(lines[0]) for log in logs for lines in log.evals.values())
    return Section("Held out", [*blocks, *map(Note, distinct([*_left_out(logs), *filter(None, reasons)]))])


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
    share = is_rate(runs[0][1][-1])
    return Chart(title=title, caption="With its 95% band", series=list(map(thinned, series)), percent=share)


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
    caption = "The chance that one of k samples is right"
    return Chart(title=f"Pass@k{suffix}", caption=caption, series=series, x_title="k", log_x=True, percent=True)


def _other_charts(runs: Evaluated, suffix: str) -> Iterator[Chart]:
    yield Chart(
        title=f"Distinct answers{suffix}",
        caption="As a share of a problem's samples",
        series=[thinned(_curve(log, lines, [line.get("distinct_answers") for line in lines])) for log, lines in runs],
        percent=True,
    )
    for name in distinct(name for _, lines in runs for name in lines[-1]["rewards"]):
        if any(name != lines[-1]["rule"]["reward"] for _, lines in runs):
            series = [_curve(log, lines, [line["rewards"].get(name) for line in lines]) for log, lines in runs]
            yield Chart(
                title=f"Held-out reward: {name}{suffix}", caption="Unweighted", series=list(map(thinned, series))
            )


def _curve(log: RunLog, lines: Sequence[Line], values: Sequence[float | None]) -> Series:
    return Series(x=[line["step"] for line in lines], y=values, owner=log.owner)
