"""Rows as they were read, each of which knows where it came from."""

import bisect
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import accumulate
from typing import TYPE_CHECKING, Any

from covey.errors import InputError, brief
from covey.types import Row

if TYPE_CHECKING:
    import pyarrow

NarrowFloats = Mapping[str, "NarrowFloats | str"]
"""By column, and within it by field, the NumPy name of a float type of fewer than 64 bits."""


class LazyRows(Sequence[Row]):
    """Too many rows to keep as Python objects: they are checked a column at a time, and read one by one when used."""

    row_bytes = 0
    """On average, where they hold images."""

    def batches(self) -> Iterator["pyarrow.RecordBatch"]:
        raise NotImplementedError

    def digest(self) -> str:
        raise NotImplementedError


@dataclass(frozen=True)
class Table:
    place: str
    """The file, hub name or argument, for messages."""
    rows: Sequence[Row]
    lines: Sequence[int] | None = None
    """The line on which each row starts, where the format has one row to a line. Otherwise rows count from 1."""
    delimiter: str | None = None
    """Of a CSV or TSV file. It is empty for a sheet, and None for other formats."""
    narrow_floats: NarrowFloats = field(default_factory=dict)
    shards: Sequence[tuple[int, "Table"]] = ()
    """Of a table that was read from several files, the index of each file's first row, and that file."""

    def number(self, index: int) -> int:
        return index + 1 if self.lines is None else self.lines[index]

    def where(self, index: int) -> str:
        file, index = self.file_of(index)
        return f"{file.place}, row {index + 1}" if file.lines is None else f"{file.place}:{file.lines[index]}"

    def file_of(self, index: int) -> tuple["Table", int]:
        """Return the file that holds a row, and the row's index in it."""
        if not self.shards:
            return self, index
        start, shard = self.shards[bisect.bisect_right(self.shards, index, key=lambda shard: shard[0]) - 1]
        return shard, index - start


def table_of(place: str, rows: Iterable[Any], lines: Sequence[int] | None = None) -> Table:
    table = Table(place, list(rows), lines)
    for index, row in enumerate(table.rows):
        if not isinstance(row, Mapping):
            raise InputError(f"{table.where(index)}: a row should be an object with named columns, not {brief(row)}")
    return table


def with_shards(place: str, rows: Sequence[Row], files: Sequence[Table], counts: Iterable[int]) -> Table:
    """Make one table of the rows of several files. `counts` says how many rows came from each."""
    return Table(place, rows, shards=list(zip(accumulate(counts, initial=0), files, strict=False)))


@contextmanager
def located(where: str) -> Iterator[None]:
    """Put the file and line in front of an `InputError`'s message."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{where}: {error}") from error.__cause__
