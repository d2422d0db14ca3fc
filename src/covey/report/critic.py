"""Charts of the critic, with the steps at which its gate switches."""

from collections.abc import Sequence
from dataclasses import replace
from statistics import median

from covey.report.blocks import Block, Charts, Note, Section
from covey.report.charts import Chart, Mark, Series, is_number
from covey.report.curves import EXPLAINED, GATE, VARIANCES, metric_chart
from covey.report.logs import RunLog

MOST_MARKS = 12
"""Shared between the runs of a page, each of which gets at least two."""

_ROUNDING = 1e-9

Switch = tuple[int, bool]
"""A step, and whether most gates are open from then on."""


def critic_section(logs: Sequence[RunLog]) -> Section:
    marks: list[Mark] = []
    notes: list[Block] = []
    for log in logs:
        if shares := [(line["step"], line[GATE]) for line in log.metrics if is_number(line.get(GATE))]:
            every, kept = switches(shares), lasting_switches(shares, max(2, MOST_MARKS // len(logs)))
            marks += [_mark(log, step, opens) for step, opens in kept]
            notes.append(Note(log.about(_about_switches(len(every), len(kept)))))
    charts = [replace(chart(logs), marks=marks) for chart in (_explained, _gate, _variances)]
    return Section("Critic", [Charts(charts), *notes])


def switches(shares: Sequence[tuple[int, float]], lead: float = 0.0) -> list[Switch]:
    """The steps at which the share crosses one half. At exactly a half it has not crossed.

    These are the turning points of the running sum of share − ½. One counts once the sum has gone on from it by more
    than `lead`, which leaves out the switches that are soon undone, and never invents one.
    """
    found: list[Switch] = []
    is_open: bool | None = None
    balance, began = 0.0, 0
    for step, share in shares:
        if is_open is None:
            balance += share - 0.5
            if abs(balance) > lead + _ROUNDING:
                is_open, balance = balance > 0, 0.0
            continue
        if balance <= _ROUNDING:
            balance, began = 0.0, step
        balance += 0.5 - share if is_open else share - 0.5
        if balance > lead + _ROUNDING:
            is_open, balance = not is_open, 0.0
            found.append((began, is_open))
    return found


def lasting_switches(shares: Sequence[tuple[int, float]], most: int) -> list[Switch]:
    lead = 0.0
    while len(found := switches(shares, lead)) > most:
        lead = max(0.25, 1.5 * lead)
    return found


def _mark(log: RunLog, step: int, opens: bool) -> Mark:
    note = f"step {step:,}: most groups switch to the {'critic' if opens else 'mean'}"
    return Mark(x=step, up=opens, note=log.about(note), owner=log.owner)


def _about_switches(count: int, marked: int) -> str:
    if not count:
        return "The share of open gates never crosses one half."
    crossings = f"The share of open gates crosses one half {'once' if count == 1 else f'{count:,} times'}"
    key = "▲ to the critic, ▼ to the mean."
    if marked == count:
        return f"{crossings}: {key}"
    return f"{crossings}. " + (
        f"Only those that last are marked ({marked}): {key}" if marked else "None of them lasts."
    )


def _explained(logs: Sequence[RunLog]) -> Chart:
    chart = metric_chart(logs, {EXPLAINED: ""}, "Explained variance", "Of the returns")
    return _cropped(replace(chart, level=0.0), -1.0, 1.0)


def _gate(logs: Sequence[RunLog]) -> Chart:
    chart = metric_chart(logs, {GATE: ""}, "Gate", "The share of groups that used the critic")
    return replace(_without_bands(chart), level=0.5)


def _variances(logs: Sequence[RunLog]) -> Chart:
    chart = _without_bands(metric_chart(logs, VARIANCES, "Advantage variance", "Under each baseline"))
    of_the_mean = [value for series in chart.series if series.name == "mean" for value in _drawn(series)]
    return _cropped(chart, 0.0, 2 * max(of_the_mean)) if any(of_the_mean) else chart


def _without_bands(chart: Chart) -> Chart:
    """In a long run the gate's would fill its chart, and the variances' would hide one another."""
    return replace(chart, series=[replace(series, low=(), high=()) for series in chart.series])


def _cropped(chart: Chart, low: float, high: float) -> Chart:
    """An untrained critic's first steps would flatten the rest. A curve that is mostly out of bounds is shown whole."""
    curves = [values for series in chart.series if (values := _drawn(series))]
    if all(low <= value <= high for values in curves for value in values):
        return chart
    if not all(low <= median(values) <= high for values in curves):
        return chart
    return replace(chart, bounds=(low, high), caption=f"{chart.caption}. Some steps are off the chart")


def _drawn(series: Series) -> list[float]:
    return [value for value in (*series.y, *series.low, *series.high) if value is not None]
