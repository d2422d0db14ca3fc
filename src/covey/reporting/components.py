"""The components of a page: sections, tables, charts and numbers. Every string is plain text."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from covey.run.statistics import mean

MAX_POINTS = 500

HIGHER_IS_BETTER = "Higher is better."
LOWER_IS_BETTER = "Lower is better."

Tone = Literal["good", "bad", "plain"]


@dataclass(frozen=True, kw_only=True)
class Series:
    """One curve, or one set of bars or points. `low` and `high` give a band or error bars."""

    x: Sequence[float] | Sequence[str]
    y: Sequence[float | None]
    low: Sequence[float | None] = ()
    high: Sequence[float | None] = ()
    name: str = ""
    owner: int | None = None
    """An index into `ReportPage.owners`, which sets the colour. If it is None, the name sets the colour."""
    faint: bool = False
    """A reference for the others, such as the untrained model."""
    noisy: bool = False
    """Drawn pale, under its moving average."""
    notes: Sequence[str] = ()
    """Shown on hovering over each point."""


@dataclass(frozen=True, kw_only=True)
class Mark:
    """A vertical line on a chart, under a short label, or else under an arrow that points up or down."""

    x: float
    note: str
    label: str = ""
    up: bool = True
    owner: int | None = None


@dataclass(frozen=True, kw_only=True)
class Chart:
    """A chart, which must say what it shows and which way is good."""

    title: str
    caption: str
    """What the chart shows, with its unit."""
    guidance: str
    """Which way is good, such as "Higher is better.", or what to watch for if neither is."""
    series: Sequence[Series]
    kind: Literal["lines", "stack", "bars", "stacked-bars", "dots", "points"] = "lines"
    x_title: str = "step"
    categories: Sequence[str] = ()
    """The order of the x values, where they are names."""
    percent: bool = False
    percent_x: bool = False
    log_x: bool = False
    log_y: bool = False
    zero_line: bool = False
    tall: bool = False
    marks: Sequence[Mark] = ()
    level: float | None = None
    """The height of a horizontal reference line."""
    bounds: tuple[float, float] | None = None
    """Limits for the value axis. Points beyond them are cropped."""
    links: Sequence[int] = ()
    """A value per category. Clicking the category's row sends it to the page's widget in a `covey:pick` event."""

    def __post_init__(self) -> None:
        if not (self.caption and self.guidance):
            raise ValueError(f"the chart {self.title!r} needs both a caption and guidance")

    def without_blanks(self) -> "Chart":
        return replace(self, series=[series for series in self.series if any(map(is_number, series.y))])


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)


def with_intervals(series: Series, intervals: Sequence[Sequence[float] | None]) -> Series:
    """Add one interval per point to a series. A point without one gets an interval of zero width."""
    ends = [interval or (y, y) for y, interval in zip(series.y, intervals, strict=True)]
    return replace(series, low=[end[0] for end in ends], high=[end[1] for end in ends])


def thinned(series: Series) -> Series:
    """Average neighbouring points until at most `MAX_POINTS` remain. A min-max band keeps spikes visible."""
    width = math.ceil(len(series.x) / MAX_POINTS)
    if width <= 1:
        return series
    starts = range(0, len(series.x), width)

    def merged(values: Sequence[Any], merge: Any) -> list[Any]:
        spans = ([value for value in values[start : start + width] if is_number(value)] for start in starts)
        return [merge(span) if span else None for span in spans]

    low, high = merged(series.low or series.y, min), merged(series.high or series.y, max)
    return replace(series, x=merged(series.x, max), y=merged(series.y, mean), low=low, high=high, noisy=False)


@dataclass(frozen=True)
class Note:
    """A line of small print."""

    text: str


@dataclass(frozen=True, kw_only=True)
class Statistic:
    """A headline number, shown as "before → value" above a line of detail."""

    label: str
    value: str
    before: str = ""
    detail: str = ""


@dataclass(frozen=True, kw_only=True)
class Verdict:
    """A conclusion in large type, with the statistics that support it."""

    text: str
    cause: str = ""
    tone: Tone = "plain"
    subject: str = ""
    statistics: Sequence[Statistic] = ()
    owner: int | None = None
    """An index into `ReportPage.owners`."""


@dataclass(frozen=True, kw_only=True)
class Alert:
    """A highlighted warning, with what to do about it."""

    label: str
    text: str
    advice: str = ""


@dataclass(frozen=True, kw_only=True)
class ReportTable:
    """A table. The first cell of a row is its heading, and a cell's second line is in small type."""

    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[str]]


@dataclass(frozen=True)
class Charts:
    """A grid of charts. Those with nothing to draw are left out."""

    charts: Sequence[Chart]


@dataclass(frozen=True)
class Widget:
    """An interactive block, made of `assets/<name>.html` and `assets/<name>.js`, which receives `data`."""

    name: str
    data: Any


Block = Note | Verdict | Alert | ReportTable | Charts | Widget


@dataclass(frozen=True)
class ReportSection:
    """A titled part of a page. A folded one is closed until the reader opens it."""

    title: str
    blocks: Sequence[Block]
    folded: bool = False


@dataclass(frozen=True, kw_only=True)
class ReportPage:
    """Everything that `write_page` needs to write one HTML file."""

    title: str
    subtitle: str
    sections: Sequence[ReportSection]
    """Those with no blocks are left out."""
    owners: Sequence[str] = ()
    """The runs or arms that charts overlay. Each has one colour, and one switch for the whole page."""
    refresh_seconds: float | None = None
    """How often the open page reloads itself, if its file is being kept up to date."""


def number(value: float | None, percent: bool = False) -> str:
    """Format a value as a percentage, or else to about three significant digits."""
    if value is None:
        return "–"
    if percent:
        return f"{value:.1%}"
    return f"{value:,.0f}" if 999.5 <= abs(value) < 1e9 else f"{value:.3g}"


def span(interval: Sequence[float] | None, percent: bool = False) -> str:
    """Format an interval as "low to high"."""
    return f"{number(interval[0], percent)} to {number(interval[1], percent)}" if interval else ""
