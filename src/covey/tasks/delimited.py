"""CSV and TSV. Cells stay text, so that `007` and `1/2` reach the grader as written."""

import csv
import io
import re
from collections.abc import Collection, Iterator

from covey.errors import InputError
from covey.tasks.grid import LINES_ABOVE_HEADER, Record, count_known, find_header, table_from
from covey.tasks.tables import Table
from covey.textfile import MAX_BYTES, read_text


def read_delimited(path: str, headings: Collection[str]) -> Table:
    lines = io.StringIO(read_text(path)).readlines()
    csv.field_size_limit(MAX_BYTES)
    is_csv = ".csv" in path.lower()[-7:]
    start, delimiter = _find_layout(lines, ",;\t|" if is_csv else "\t,;|", headings)
    records = _records(path, lines, start, delimiter, must_quote=is_csv or delimiter != "\t")
    return table_from(path, records, delimiter)


def _find_layout(lines: list[str], delimiters: str, headings: Collection[str]) -> tuple[int, str]:
    """Return the index of the header's line and the delimiter. With no known heading, the first line is the header."""
    top = [(index, line) for index, line in enumerate(lines[:LINES_ABOVE_HEADER]) if line.strip(delimiters + ' "\n')]
    top = [(index, line) for index, line in top if not re.fullmatch(r'"?sep=."?\n', line)]
    found = {}
    for delimiter in delimiters:
        grid = [next(csv.reader([line], delimiter=delimiter, skipinitialspace=True)) for _, line in top]
        if (header := find_header(grid, headings)) is not None:
            # A title such as "Question, answer" passes for a header too, but its delimiter is not in the lines below.
            divided = [len(cells) > 1 for cells in grid[header:]]
            known = count_known(grid[header], headings)
            found[top[header][0], delimiter] = known, all(divided[:2]), divided[0] * sum(divided) / len(divided)
    if found:
        return max(found, key=found.__getitem__)
    index, line = top[0] if top else (0, "")
    return index, max(delimiters, key=line.count)


def _records(path: str, lines: list[str], start: int, delimiter: str, must_quote: bool) -> Iterator[Record]:
    """Yield the header and every record after it.

    Many programs write TSV with no quoting. Unless `must_quote`, a line that is not a well-formed quoted record is
    therefore split at its tabs, and its quotation marks are text. Each record is judged alone.
    """
    spaced = bool(lines) and f"{delimiter} " in lines[start]
    width = 0
    while start < len(lines):
        rest = map(lines.__getitem__, range(start, len(lines)))
        reader = csv.reader(rest, delimiter=delimiter, skipinitialspace=spaced, strict=True)
        first = start
        try:
            for cells in reader:
                end = first + reader.line_num
                width = width or len(cells)
                if not must_quote and any("\t" in cell for cell in cells):
                    cells = _with_quoted_tabs(f"{path}:{start + 1}", lines[start:end], cells, width)
                yield start + 1, cells
                start = end
        except csv.Error as error:
            if must_quote:
                cause = f'a quoted cell is malformed ({error}); write " inside one as ""'
                raise InputError(f"{path}:{start + 1}: {cause}") from None
            yield start + 1, _split(lines[start])
            start += 1


def _with_quoted_tabs(where: str, lines: list[str], cells: list[str], width: int) -> list[str]:
    """Check a TSV record that has a tab between quotation marks, which may be two stray marks in different cells."""
    unquoted = [_split(line) for line in lines if line.strip()]
    if len(unquoted) == 1:
        return unquoted[0] if len(cells) < len(unquoted[0]) == width else cells
    # Lines that all start with a tab are indented text, and lines with no tab cannot be rows.
    if all(len(row) > 1 for row in unquoted) and any(row[0].strip() for row in unquoted[1:]):
        raise InputError(
            f'{where}: a cell starts with " and a cell on a later line ends with one, so these lines '
            f"could be {len(unquoted)} rows or one row with a quoted cell; save the file as CSV or JSON Lines"
        )
    return cells


def _split(line: str) -> list[str]:
    return line.removesuffix("\n").split("\t")
