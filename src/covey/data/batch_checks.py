"""Vectorised checks on Arrow batches, which spare a large table from being converted row by row.

A check can only accept a row. Any other row is converted in the ordinary way, which reports what is wrong with it.
"""

from collections.abc import Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from covey.data.columns import Column, is_conversation
from covey.data.prompts import ROLES

_NUMBER_BYTES = 24
_PUNCTUATION_BYTES = 6


def valid_prompt_texts(batch: pa.RecordBatch, prompt: Column, answer: Column) -> list[str | None]:
    """Return the text of each row's prompt, or None for a row that must be checked individually."""
    texts = [_prompt_texts(_column(batch, name), is_conversation(name)) for name in prompt.names]
    answers = [_column(batch, name) for name in answer.names]
    cleared = np.ones(len(batch), bool)
    for first, *others in filter(None, (texts, answers)):
        cleared &= _filled(first)
        for other in others:
            cleared &= _equal(first, other)
    return pc.if_else(cleared, texts[0], None).to_pylist()


def column_bytes(batch: pa.RecordBatch, names: Iterable[str]) -> np.ndarray:
    """Estimate, for each row, the most bytes that these columns could take up in a prompt."""
    return sum((_bytes(_column(batch, name)) for name in names), np.zeros(len(batch), np.int64))


def _column(batch: pa.RecordBatch, name: str) -> pa.Array:
    first, *fields = [name] if name in batch.schema.names else name.split(".")
    column = batch.column(first)
    for field in fields:
        column = pc.struct_field(column, field) if _has_field(column, field) else pa.nulls(len(batch))
    return column.dictionary_decode() if pa.types.is_dictionary(column.type) else column


def _prompt_texts(column: pa.Array, drop_reply: bool) -> pa.Array:
    """Join each row's messages into one text. The result is null for a row that is not plainly valid."""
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
    """Sum flattened list items by row, where `counts` is the number of items in each row."""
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
