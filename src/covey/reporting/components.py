"""The components of a page: sections, tables, charts and numbers. Every string is plain text."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from covey.run.statistics import mean

MOST_POINTS = 500


@dataclass(frozen=True, kw_only=True)
class Series:
    x: Sequence[float] | Sequence[str]
    y: Sequence[float | None]
    low: Sequence[float | None] = ()
    high: Sequence[float | None] = ()
    name: str = ""
    owner: int | None = None
    """A place in `Page.owners`, which sets the colour. With none, the name does."""
    faint: bool = False
    """A reference for the others, such as the untrained model."""
    noisy: bool = False
    """Drawn pale, under its moving average."""
    notes: Sequence[str] = ()
    """Shown on hovering over each point."""


@dataclass(frozen=True, kw_only=True)
class Mark:
    """An upright line, under an arrow that points up or down."""

    x: float
    up: bool
    note: str
    owner: int | None = None


@dataclass(frozen=True, kw_only=True)
class Chart:
    title: str
    series: Sequence[Series]
    kind: Literal["lines", "stack", "bars", "stacked-bars", "dots", "points"] = "lines"
    caption: str = ""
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
    """A value to draw a line across at."""
    bounds: tuple[float, float] | None = None
    """The axis of values goes no further, whatever lies beyond."""

    def without_blanks(self) -> "Chart":
        return replace(self, series=[series for series in self.series if any(map(is_number, series.y))])


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)


def with_intervals(series: Series, intervals: Sequence[Sequence[float] | None]) -> Series:
    """A point with no interval gets one of no width."""
    ends = [interval or (y, y) for y, interval in zip(series.y, intervals, strict=True)]
    return replace(series, low=[end[0] for end in ends], high=[end[1] for end in ends])


def thinned(series: Series) -> Series:
    """At most `MOST_POINTS` means of neighbours, in a band from their least to their greatest, so spikes still show."""
    width = math.ceil(len(series.x) / MOST_POINTS)
    if width <= 1:
        return series
    starts = range(0, len(series.x), width)

    def merged(values: Sequence[Any], merge: Any) -> list[Any]:
        spans = ([value for value in values[start : start + width] if is_number(value)] for start in starts)
        return [merge(span) if span else None for span in spans]

    low, high = merged(series.low or series.y, min), merged(series.high or series.y, max)
    return replace(series, x=merged(series.x, max), y=merged(series.y, mean), low=low, high=high, noisy=False)


Tone = Literal["good", "bad", "plain"]


@dataclass(frozen=True)
class Note:
    text: str


@dataclass(frozen=True, kw_only=True)
class Statistic:
    label: str
    value: str
    before: str = ""
    detail: str = ""


@dataclass(frozen=True, kw_only=True)
class Verdict:
    text: str
    cause: str = ""
    tone: Tone = "plain"
    subject: str = ""
    figures: Sequence[Statistic] = ()
    owner: int | None = None
    """A place in `Page.owners`."""


@dataclass(frozen=True, kw_only=True)
class Alert:
    label: str
    text: str
    advice: str = ""


@dataclass(frozen=True, kw_only=True)
class PageTable:
    """The first cell of a row is its heading. A cell's second line is set small."""

    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[str]]


@dataclass(frozen=True)
class Charts:
    """A grid. Charts with nothing to draw are left out."""

    charts: Sequence[Chart]


@dataclass(frozen=True)
class Widget:
    """`assets/<name>.html`, brought to life by `assets/<name>.js`, which is given `data`."""

    name: str
    data: Any


Block = Note | Verdict | Alert | PageTable | Charts | Widget


@dataclass(frozen=True)
class Section:
    title: str
    blocks: Sequence[Block]
    folded: bool = False


@dataclass(frozen=True, kw_only=True)
class Page:
    title: str
    subtitle: str
    sections: Sequence[Section]
    """Those with no blocks are left out."""
    owners: Sequence[str] = ()
    """The runs or arms that charts overlay. Each has one colour, and one switch for the whole page."""


def number(value: float | None, share: bool = False) -> str:
    if value is None:
        return "–"
    if share:
        return f"{value:.1%}"
    return f"{value:,.0f}" if 999.5 <= abs(value) < 1e9 else f"{value:.3g}"


def span(interval: Sequence[float] | None, share: bool = False) -> str:
    return f"{number(interval[0], share)} to {number(interval[1], share)}" if interval else ""
