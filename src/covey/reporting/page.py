"""Writing a page as one HTML file that works offline, with its images embedded.

All text passes through here. Markup is escaped, and invisible or reordering characters are spelt out.
"""

import base64
import hashlib
import json
import math
import re
from collections.abc import Callable
from dataclasses import fields, is_dataclass, replace
from datetime import UTC, datetime
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from markupsafe import Markup

from covey.errors import InputError, RunError
from covey.reporting.components import Block, Charts, ReportPage, ReportSection, Widget
from covey.run import files
from covey.utils.text import printable

MAX_IMAGE_CHARACTERS = 4_000_000  # characters of images, divided between the runs of a page

_ASSETS = Path(__file__).parent / "assets"
_IMAGE = re.compile(r"data:image/webp;base64,[A-Za-z0-9+/=]*")  # left alone, since it may look like a key by chance


def write_page(page: ReportPage, path: Path) -> None:
    """Write a page atomically. It never replaces a file that Covey did not write."""
    if path.is_dir():
        raise InputError(f"{path}: is a folder, and the page needs a file name, such as {path / 'report.html'}")
    files.refuse_to_replace(path)
    html = _render(page)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with files.filling(path.parent) as folder:  # of its own, as the run may be writing this page too
            files.write_text(folder / path.name, html)
    except OSError as error:
        kind = RunError if error.errno in files.NO_ROOM else InputError
        raise kind(f"{path}: cannot be written: {error.strerror}") from None


def _render(page: ReportPage) -> str:
    import jinja2

    sections = [section for section in map(_without_blanks, page.sections) if section.blocks]
    widgets = sorted({block.name for section in sections for block in section.blocks if isinstance(block, Widget)})
    scripts = [_plotly(), *(_read(_ASSETS / f"{name}.js") for name in ("page", "charts", "pager", *widgets, "live"))]
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_ASSETS),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: value if isinstance(value, Markup) else printable(str(value)),
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "json": _embed,
        "kind": lambda block: type(block).__name__,
        "anchor": lambda title: re.sub(r"\W+", "-", title.lower()),
    }
    return environment.get_template("page.html").render(
        page=replace(page, sections=sections),
        mark=Markup(files.HTML_MARK),
        written=f"{datetime.now(UTC):%Y-%m-%d %H:%M} UTC",
        style=Markup(_read(_ASSETS / "page.css")),
        scripts=list(map(Markup, scripts)),
        hashes=[base64.b64encode(hashlib.sha256(script.encode()).digest()).decode() for script in scripts],
    )


def _without_blanks(section: ReportSection) -> ReportSection:
    blocks: list[Block] = []
    for block in section.blocks:
        if not isinstance(block, Charts):
            blocks.append(block)
        elif charts := [chart for chart in (chart.without_blanks() for chart in block.charts) if chart.series]:
            blocks.append(Charts(charts))
    return replace(section, blocks=blocks)


def _embed(value: Any) -> Markup:
    """JSON for a script element. With no "<" in it, nothing in it can end the element."""
    return Markup(json.dumps(_plain(value), ensure_ascii=False, separators=(",", ":")).replace("<", "\\u003c"))


def _plain(value: Any) -> Any:
    if isinstance(value, float):
        return float(f"{value:.6g}") if math.isfinite(value) else None
    if isinstance(value, str):
        return value if _IMAGE.fullmatch(value) else printable(value)
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, dict):
        return {_plain(key): _plain(item) for key, item in value.items()}
    if is_dataclass(value):
        return {field.name: _plain(getattr(value, field.name)) for field in fields(value)}
    return value


def _plotly() -> str:
    """The plotly.js that the Python package ships, found without importing that."""
    spec = find_spec("plotly")
    if spec is None or spec.origin is None:
        raise RunError("pages are drawn with plotly, which is missing: pip install plotly")
    return _read(Path(spec.origin).parent / "package_data" / "plotly.min.js")


def _read(path: Path) -> str:
    return path.read_text(encoding="utf-8")


class Gallery:
    """The images embedded in a page as data URLs, each once, up to `room` characters."""

    def __init__(self, room: int) -> None:
        self.sources: list[str] = []
        self._room = room
        self._indices: dict[str, int] = {}

    @property
    def is_full(self) -> bool:
        return self._room <= 0

    def add(self, name: str, webp: Callable[[], bytes | None]) -> int | None:
        """Add an image and return its index in `sources`, or None if it does not fit or `webp` finds nothing."""
        if name not in self._indices and not self.is_full and (content := webp()):
            self._indices[name] = len(self.sources)
            self.sources.append(f"data:image/webp;base64,{base64.b64encode(content).decode()}")
            self._room -= len(self.sources[-1])
        return self._indices.get(name)
