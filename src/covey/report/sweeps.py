"""The pages of `covey replace` and `covey extrapolate`."""

from collections.abc import Sequence
from pathlib import Path

from covey.diff import points
from covey.diff.extrapolation import Extrapolation
from covey.diff.points import Line
from covey.diff.replacement import Replacement
from covey.display.text import title_of
from covey.report.blocks import Block, Charts, Note, Page, PageTable, Section, Tone, Verdict
from covey.report.charts import Chart, Series, with_intervals
from covey.report.page import write_page
from covey.run.evaluations import is_rate

_AXES = {"fired": "positions at which the gate fired", "changed": "tokens changed"}
_TONES: tuple[Tone, ...] = ("plain", "good", "bad")


def write_replacement(sweeps: Sequence[Replacement], base: str, tuned: str, path: Path) -> None:
    def blocks(sweep: Replacement) -> list[Block]:
        charts = Charts([_recovery(sweep, share) for share in _AXES])
        tables = [_table(rows) for rows in (sweep.needs_table(), sweep.points_table()) if rows]
        return [Verdict(text=sweep.verdict(), subject=title_of(sweep.base)), charts, *tables]

    sections = [Section(sweep.base["set"], blocks(sweep)) for sweep in sweeps]
    write_page(Page(title="Selective replacement", subtitle=f"{tuned} against {base}", sections=sections), path)


def write_extrapolation(sweeps: Sequence[Extrapolation], base: str, tuned: str, path: Path) -> None:
    def blocks(sweep: Extrapolation) -> list[Block]:
        verdict = Verdict(text=sweep.verdict(), tone=_TONES[sweep.sign], subject=title_of(sweep.arms[0]))
        return [verdict, *map(Note, sweep.notes()), _table(sweep.arms_table())]

    sections = [Section(sweep.arms[0]["set"], blocks(sweep)) for sweep in sweeps]
    sections.append(Section("The search", [Charts([_search(sweeps[0].grid)]), _table(sweeps[0].grid_table())]))
    write_page(Page(title="Extrapolation", subtitle=f"{tuned} against {base}", sections=sections), path)


def _table(rows: Sequence[Sequence[str]]) -> PageTable:
    return PageTable(title="", columns=rows[0], rows=[[cell.replace(" (", "\n(") for cell in r] for r in rows[1:]])


def _series(name: str, x: Sequence[float], lines: Sequence[Line]) -> Series:
    return with_intervals(
        Series(name=name, x=x, y=[line["avg"] for line in lines]), [line["interval"] for line in lines]
    )


def _recovery(sweep: Replacement, share: str) -> Chart:
    curves = {gate: sorted(sweep.curve(gate)[:-1], key=lambda line: line[share]) for gate in sweep.gates}
    series = [_series(gate, [line[share] for line in curve], curve) for gate, curve in curves.items()]
    widest = max(line[share] for curve in curves.values() for line in curve)
    tuned = Series(name="the tuned model", x=[0.0, widest], y=[sweep.tuned["avg"]] * 2, faint=True)
    return Chart(
        title=f"{points.measure_name(sweep.base)} against {_AXES[share]}",
        series=[*series, with_intervals(tuned, [sweep.tuned["interval"]] * 2)],
        x_title=_AXES[share],
        percent=is_rate(sweep.base),
        percent_x=True,
        tall=True,
    )


def _search(grid: Sequence[Line]) -> Chart:
    ordered = sorted(grid, key=lambda line: line["guide"]["gamma"])
    by_tau = {
        tau: [line for line in ordered if line["guide"]["tau"] == tau]
        for tau in sorted({line["guide"]["tau"] for line in grid})
    }
    return Chart(
        title=f"{points.measure_name(grid[0])} on the validation split",
        series=[_series(f"τ = {tau:g}", [line["guide"]["gamma"] for line in own], own) for tau, own in by_tau.items()],
        x_title="γ",
        percent=is_rate(grid[0]),
        tall=True,
    )
