"""Reading and checking Parquet files and Hugging Face data sets, in memory that does not grow with their size.

Checks on a batch of rows, a column at a time.

They only ever clear a row. One that they cannot clear is read in the ordinary way, which says what is wrong with it.
"""

import bisect
import hashlib
import json
import tempfile
import threading
import weakref
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from covey.data.columns import Column, is_conversation
from covey.data.prompts import ROLES
from covey.data.table import LazyRows, NarrowFloats, Table, with_shards
from covey.errors import InputError
from covey.types import Row
from covey.utils.text import unreadable

LARGE = 20_000
"""With more rows than this, a row becomes a Python object only when it is used."""
LARGE_BYTES = 32 * 2**20
"""Likewise with more bytes than this, if the rows hold images."""
_BATCH_ROWS = 1024
_BATCH_BYTES = 2**20


def read_parquet(place: str, paths: Sequence[str]) -> Table:
    """Read one file, or the shards of one table."""
    files, counts, size, schemas = [], [], 0, []
    for path in paths:
        with _opened(path) as file:
            schemas.append(file.schema_arrow)
            counts.append(file.metadata.num_rows)
            size += sum(file.metadata.row_group(group).total_byte_size for group in range(file.num_row_groups))
        if differing := set(schemas[0].names) ^ set(schemas[-1].names):
            raise InputError(f"{path}: only one of this file and {paths[0]} has the column {min(differing)!r}")
        files.append(Table(path, (), narrow_floats=_narrow_floats(schemas[-1])))
    row_bytes = _row_bytes(schemas[0], size, sum(counts))
    batches = _batches(paths, _batch_rows(row_bytes))
    if _is_large(sum(counts), row_bytes):
        rows: Sequence[Row] = _SpooledRows(paths, batches, row_bytes)
    else:
        rows = [row for batch in batches for row in _rows(batch)]
    return with_shards(place, rows, files, counts)


def read_dataset(place: str, dataset: Any) -> Table:
    dataset, schema = dataset.with_format(None), dataset.data.schema
    lazy = _DatasetRows(dataset, _row_bytes(schema, dataset.data.nbytes, dataset.data.num_rows))
    rows: Sequence[Row] = lazy
    if not _is_large(len(lazy), lazy.row_bytes):
        rows = [row for batch in lazy.batches() for row in _rows(batch)] if lazy.row_bytes else list(dataset)
    return Table(place, rows, narrow_floats=_narrow_floats(schema))


@contextmanager
def _opened(path: str) -> Iterator[pq.ParquetFile]:
    try:
        # Without these options Arrow reads a whole row group at once, which may be the whole file.
        with pq.ParquetFile(path, pre_buffer=False, buffer_size=2**20) as file:
            yield file
    except (pa.ArrowException, UnicodeDecodeError) as error:
        raise InputError(f"{path}: is not a readable Parquet file: {error}") from None
    except OSError as error:
        raise unreadable(path, error) from None


def _batches(paths: Sequence[str], size: int) -> Iterator[pa.RecordBatch]:
    for path in paths:
        with _opened(path) as file:
            yield from file.iter_batches(size)


def _file_digest(path: str) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _narrow_floats(fields: Iterable[pa.Field]) -> NarrowFloats:
    found: dict[str, NarrowFloats | str] = {}
    for field in fields:
        kind = field.type
        while hasattr(kind, "value_type"):  # of a list or a dictionary
            kind = kind.value_type
        if kind in (pa.float16(), pa.float32()):
            found[field.name] = f"float{kind.bit_width}"
        elif pa.types.is_struct(kind) and (inner := _narrow_floats(kind)):
            found[field.name] = inner
    return found


def _row_bytes(schema: pa.Schema, size: int, count: int) -> int:
    """0 for a table that shows no sign of images."""
    signs = (sign in f"{field.name} {field.type}".lower() for field in schema for sign in ("image", "binary"))
    return max(1, size // max(1, count)) if any(signs) else 0


def _is_large(count: int, row_bytes: int) -> bool:
    return count > LARGE or count * row_bytes > LARGE_BYTES


def _batch_rows(row_bytes: int) -> int:
    """A batch is read whole for any one of its rows."""
    return min(_BATCH_ROWS, max(1, _BATCH_BYTES // max(1, row_bytes)))


class _SpooledRows(LazyRows):
    """Parquet cannot give one row without decoding its row group, so its batches are copied to a temporary file."""

    def __init__(self, paths: Sequence[str], batches: Iterator[pa.RecordBatch], row_bytes: int) -> None:
        self.row_bytes = row_bytes
        self._file = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as this object)
        weakref.finalize(self, self._file.close)
        self._lock = threading.Lock()
        self._first_rows, self._offsets = [0], [0]
        self._latest: tuple[int, Any] = (-1, None)
        with ThreadPoolExecutor(1) as meanwhile:
            digests = meanwhile.map(_file_digest, paths)
            for batch in batches:
                self._append(batch)
        self._digest = "".join(digests)

    def __len__(self) -> int:
        return self._first_rows[-1]

    def __getitem__(self, index: Any) -> Any:
        if not 0 <= index < len(self):
            raise IndexError(index)
        number = bisect.bisect_right(self._first_rows, index) - 1
        return _rows(self._batch(number).slice(index - self._first_rows[number], 1))[0]

    def batches(self) -> Iterator[pa.RecordBatch]:
        return map(self._batch, range(len(self._offsets) - 1))

    def digest(self) -> str:
        return self._digest

    def _append(self, batch: pa.RecordBatch) -> None:
        with pa.ipc.new_stream(self._file, batch.schema) as writer:
            writer.write_batch(batch)
        self._first_rows.append(self._first_rows[-1] + len(batch))
        self._offsets.append(self._file.tell())

    def _batch(self, number: int) -> pa.RecordBatch:
        with self._lock:
            if self._latest[0] != number:
                self._file.seek(self._offsets[number])
                stream = self._file.read(self._offsets[number + 1] - self._offsets[number])
                self._latest = number, pa.ipc.open_stream(stream).read_next_batch()
            return self._latest[1]


class _DatasetRows(LazyRows):
    def __init__(self, dataset: Any, row_bytes: int) -> None:
        self._dataset, self.row_bytes = dataset, row_bytes
        self._undecoded = dataset.with_format("arrow")

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, index: Any) -> Any:
        """The library would decode the row's images."""
        return _rows(self._undecoded[index])[0] if self.row_bytes else self._dataset[index]

    def batches(self) -> Iterator[pa.RecordBatch]:
        for table in self._undecoded.iter(_batch_rows(self.row_bytes)):
            yield from table.combine_chunks().to_batches()

    def digest(self) -> str:
        digest = hashlib.sha256()
        for batch in self.batches():
            digest.update(batch.take(pa.array(range(len(batch)))).serialize())  # a copy has no neighbours' bytes
        return digest.hexdigest()


def _rows(batch: pa.RecordBatch | pa.Table) -> list[Row]:
    rows = batch.to_pylist()
    for field in batch.schema:
        if "arrow.json" in str(field.type) or "map<" in str(field.type):
            for row in rows:
                row[field.name] = _decoded(row[field.name], field.type)
    if "tools" in batch.schema.names:
        for row in rows:
            row["tools"] = _without_nulls(row["tools"])
    return rows


def _decoded(value: Any, kind: pa.DataType) -> Any:
    """Arrow gives a map as a list of pairs, and the JSON in which `datasets` keeps mixed values as text."""
    if value is None:
        return None
    if getattr(kind, "extension_name", None) == "arrow.json":
        return json.loads(value)
    if pa.types.is_map(kind):
        return {key: _decoded(item, kind.item_type) for key, item in value}
    if pa.types.is_struct(kind):
        return {field.name: _decoded(value[field.name], field.type) for field in kind}
    return [_decoded(item, kind.value_type) for item in value] if isinstance(value, list) else value


def _without_nulls(value: Any) -> Any:
    """A Parquet column has one schema, so each tool gains all the other tools' parameters as nulls."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value


_NUMBER_BYTES = 24
_PUNCTUATION_BYTES = 6


def cleared_prompts(batch: pa.RecordBatch, prompt: Column, answer: Column) -> list[str | None]:
    """The text of each prompt, or None for a row that needs a closer look."""
    texts = [_prompt_texts(_column(batch, name), is_conversation(name)) for name in prompt.names]
    answers = [_column(batch, name) for name in answer.names]
    cleared = np.ones(len(batch), bool)
    for first, *others in filter(None, (texts, answers)):
        cleared &= _filled(first)
        for other in others:
            cleared &= _equal(first, other)
    return pc.if_else(cleared, texts[0], None).to_pylist()


def column_bytes(batch: pa.RecordBatch, names: Iterable[str]) -> np.ndarray:
    """Roughly the most bytes that these columns could take up in a prompt, for each row."""
    return sum((_bytes(_column(batch, name)) for name in names), np.zeros(len(batch), np.int64))


def _column(batch: pa.RecordBatch, name: str) -> pa.Array:
    first, *fields = [name] if name in batch.schema.names else name.split(".")
    column = batch.column(first)
    for field in fields:
        column = pc.struct_field(column, field) if _has_field(column, field) else pa.nulls(len(batch))
    return column.dictionary_decode() if pa.types.is_dictionary(column.type) else column


def _prompt_texts(column: pa.Array, drop_reply: bool) -> pa.Array:
    if _is_text(column):
        return column.cast(pa.string())
    messages = column.flatten() if _is_list(column) else column
    if messages is column or not (_has_field(messages, "role") and _has_field(messages, "content")):
        return pa.nulls(len(column), pa.string())
    roles, contents = pc.struct_field(messages, "role"), pc.struct_field(messages, "content")
    if not (_is_text(roles) and _is_text(contents)):
        return pa.nulls(len(column), pa.string())
    roles, contents, counts = roles.cast(pa.string()), contents.cast(pa.string()), _lengths(column)
    kept = np.ones(len(messages), bool)
    if drop_reply:
        last = np.cumsum(counts)[counts > 1] - 1
        kept[last] = ~_mask(pc.equal(roles, "assistant"))[last]
    well_formed = _mask(pc.is_in(roles, pa.array(ROLES))) & _mask(contents.is_valid())
    speaks = kept & _filled(contents) & _mask(pc.not_equal(roles, "system"))
    cleared = (_row_sums(~well_formed, counts) == 0) & (_row_sums(speaks, counts) > 0)
    offsets = np.concatenate([[0], np.cumsum(_row_sums(kept, counts))]).astype(np.int32)
    return pc.if_else(cleared, pc.binary_join(pa.ListArray.from_arrays(offsets, contents.filter(kept)), "\n"), None)


def _bytes(column: pa.Array) -> np.ndarray:
    if isinstance(column, pa.ExtensionArray):
        return _bytes(column.storage)
    if pa.types.is_dictionary(column.type):
        return _bytes(column.dictionary_decode())
    if _is_text(column):
        return pc.binary_length(column.cast(pa.string())).fill_null(0).to_numpy().astype(np.int64)
    if _is_list(column):
        return _row_sums(_bytes(column.flatten()) + _PUNCTUATION_BYTES, _lengths(column))
    if pa.types.is_struct(column.type):
        fields = zip(column.type, column.flatten(), strict=True)
        sizes = (
            _bytes(part) + (len(field.name) + _PUNCTUATION_BYTES) * _mask(part.is_valid()) for field, part in fields
        )
        return sum(sizes, np.zeros(len(column), np.int64))
    return np.full(len(column), _NUMBER_BYTES)


def _filled(column: pa.Array) -> np.ndarray:
    if _is_text(column):
        text = column.cast(pa.string())
        return _mask(pc.and_not(pc.not_equal(text, ""), pc.utf8_is_space(text)))
    return ~_mask(column.is_null(nan_is_null=True))


def _equal(first: pa.Array, second: pa.Array) -> np.ndarray:
    try:
        return _mask(pc.equal(first.cast(pa.string()), second.cast(pa.string())))
    except pa.ArrowException:
        return np.zeros(len(first), bool)


def _row_sums(values: np.ndarray, counts: np.ndarray) -> np.ndarray:
    totals = np.concatenate([[0], np.cumsum(values, dtype=np.int64)])
    ends = np.cumsum(counts)
    return totals[ends] - totals[ends - counts]


def _lengths(column: pa.Array) -> np.ndarray:
    return pc.list_value_length(column).fill_null(0).to_numpy()


def _mask(flags: pa.Array) -> np.ndarray:
    return flags.fill_null(False).to_numpy(zero_copy_only=False)


def _is_text(column: pa.Array) -> bool:
    return column.type in (pa.string(), pa.large_string(), pa.string_view())


def _is_list(column: pa.Array) -> bool:
    return pa.types.is_list(column.type) or pa.types.is_large_list(column.type)


def _has_field(column: pa.Array, name: str) -> bool:
    return pa.types.is_struct(column.type) and column.type.get_field_index(name) >= 0
