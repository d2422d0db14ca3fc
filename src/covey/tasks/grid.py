"""Rows from a grid of text cells, as CSV files and spreadsheets hold them: finding the header and naming the cells."""

import ast
import json
import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from typing import Any

from covey.errors import InputError, brief
from covey.tasks.columns import plain_name
from covey.tasks.tables import Table

Record = tuple[int, list[str]]
"""A line number, counted from 1, and the cells of the record that starts there."""

LINES_ABOVE_HEADER = 20
_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](?:role|content)["']\s*:""")
_SHAREGPT = re.compile(r"""\s*\[\s*\{\s*["']from["']\s*:\s*["'](?:system|human|user|gpt)["']""")
_TOTALS = re.compile(r"(?:grand )?totals?:? [-\d\s.,]+", re.IGNORECASE)
_VERL_OBJECTS = ("reward_model", "extra_info")


def count_known(cells: Iterable[str], headings: Collection[str]) -> int:
    return len(set(map(plain_name, headings)).intersection(map(plain_name, cells)))


def find_header(top: Sequence[Sequence[str]], headings: Collection[str]) -> int | None:
    """Return the index of the header among the first non-blank lines, or None if no line has one of `headings`."""
    widths = [sum(bool(cell.strip()) for cell in cells) for cells in top]
    known = [count_known(cells, headings) for cells in top]
    header = None
    for index in filter(known.__getitem__, range(len(top))):
        if header is None:
            # One known word may be only a value, so it does not displace a first line that has as many cells.
            if known[index] > 1 or not (index and widths[0] >= widths[index] > 1):
                header = index
        elif all(width < widths[index] for width in widths[header + 1 : index]):
            # A title may hold a column's name too. No full row lies between it and the header, which is wider
            # or has more known names.
            is_wider = widths[index] > widths[header] and known[index] >= known[header]
            if is_wider or (widths[index] == widths[header] and known[index] > known[header]):
                header = index
    return header


def table_from(place: str, records: Iterable[Record], delimiter: str = "") -> Table:
    """Name the cells of each record after the first, which is the header. Blank records are skipped."""
    filled = [(line, cells) for line, cells in records if any(map(str.strip, cells))]
    if not filled:
        return Table(place, [])
    (header_line, header), *body = filled
    names = [name.strip() for name in header]
    if repeated := [name for name, count in Counter(names).items() if name and count > 1]:
        raise InputError(f"{place}:{header_line}: two columns are called {repeated[0]!r}")
    # Files that were joined end to end repeat the header, perhaps after a byte-order mark.
    repeats = (header, ["\ufeff" + header[0], *header[1:]])
    body = [(line, cells) for line, cells in body if cells not in repeats]
    if body and _TOTALS.fullmatch(" ".join(body[-1][1]).strip()):
        raise InputError(f"{place}:{body[-1][0]}: is a row of totals, which would be read as a problem; delete it")
    rows = [_row(names, cells, delimiter, f"{place}:{line}") for line, cells in body]
    return Table(place, rows, [line for line, _ in body], delimiter=delimiter)


def _row(names: list[str], cells: list[str], delimiter: str, where: str) -> dict[str, Any]:
    named = max(position for position, name in enumerate(names, 1) if name)
    if any(cell.strip() for cell in cells[named:]):
        remedy = f"quote a cell that holds {delimiter!r}" if delimiter else "give every column a name"
        raise InputError(f"{where}: has {len(cells)} cells, but the header names {named}; {remedy}")
    if len(cells) == 1 < named:  # a note below the table, or another delimiter
        raise InputError(f"{where}: has only one cell, {brief(cells[0])}, but the header names {named}")
    cells = cells + [""] * (len(names) - len(cells))
    return {name: _cell(name, cell, where) for name, cell in zip(names, cells, strict=False) if name}


def _cell(name: str, text: str, where: str) -> Any:
    is_object = name in _VERL_OBJECTS and text.startswith("{")
    if not (is_object or _MESSAGES.match(text) or _SHAREGPT.match(text)):
        return text
    # pandas writes lists and dicts as Python does, with single quotes.
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return parse(text.strip())
    raise InputError(f"{where}: {name!r} starts like JSON, but is not valid JSON: {brief(text)}")
