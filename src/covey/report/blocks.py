"""What a page is made of. Every string here is plain text, and `page` keeps it so."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from covey.report.charts import Chart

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
