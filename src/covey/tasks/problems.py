"""A checked set of problems, with what is needed to split, compare and measure it without reading it again."""

import hashlib
import json
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import date, time, timedelta
from decimal import Decimal
from fractions import Fraction
from typing import Any, Self

import numpy as np
import xxhash

from covey.errors import InputError
from covey.images import ImageRef
from covey.images.parts import MARK
from covey.tasks.columns import SystemColumn
from covey.tasks.conversion import RowConverter
from covey.tasks.prompts import size_of, text_of
from covey.tasks.recipe import DatasetSpec
from covey.tasks.tables import LazyRows, Table
from covey.types import Problem

_SAMPLE_BYTES = 32 * 2**20


@dataclass(frozen=True, kw_only=True, eq=False)
class ProblemSet(Sequence[Problem]):
    table: Table
    recipe: DatasetSpec
    stem: str
    """What the ids start with."""
    source: str
    problem_at: Callable[[int], Problem]
    """By index in the table."""
    system: SystemColumn
    digest: str
    unanswered: int
    """How many rows have no answer, though the table has a column for it."""
    # One entry for each problem in the set:
    indices: np.ndarray
    keys: np.ndarray
    """64-bit digests, equal for the same problem. Models keep them, so their definition must not change."""
    sizes: np.ndarray
    """The bytes of the prompt's text, or more."""
    image_counts: np.ndarray

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, position: Any) -> Any:
        if isinstance(position, slice):
            return list(self.select(position))
        problem = self.problem_at(int(self.indices[position]))
        return problem if problem.source == self.source else replace(problem, source=self.source)

    def select(self, positions: np.ndarray | slice) -> Self:
        each = ("indices", "keys", "sizes", "image_counts")
        return replace(self, **{name: getattr(self, name)[positions] for name in each})

    def without(self, ids: Collection[str]) -> Self:
        return self.select(~self._has_id(ids))

    def only(self, ids: Collection[str]) -> Self:
        return self.select(self._has_id(ids))

    def _has_id(self, ids: Collection[str]) -> np.ndarray:
        split_ids = (id.rpartition(":") for id in ids)
        wanted = [int(number) for stem, _, number in split_ids if stem == self.stem and number.isdecimal()]
        numbers = self.indices + 1 if self.table.lines is None else np.asarray(self.table.lines)[self.indices]
        return np.isin(numbers, wanted)

    def longer_than(self, size: int) -> Iterator[Problem]:
        return (problem for problem in self.select(self.sizes > size) if size_of(problem) > size)


@dataclass
class _Survey:
    """What a `ProblemSet` keeps of each row, filled in as the rows are checked."""

    keys: np.ndarray
    sizes: np.ndarray
    image_counts: np.ndarray
    by_row: bool
    """Whether a problem is known by its whole row, and not only by its prompt and images."""
    unanswered: int = 0
    of_images: str = ""
    """A digest of them all, since a file names an image by a path whose content may change."""

    @classmethod
    def blank(cls, size: int, by_row: bool = False) -> Self:
        return cls(np.zeros(size, np.uint64), np.zeros(size, np.int64), np.zeros(size, np.uint8), by_row)

    def add(self, index: int, problem: Problem, size: int, text: str) -> None:
        shown = text
        if problem.images:
            shown = "\0".join([text.replace(MARK, "").strip(), *(picture.digest for picture in problem.images)])
        self.keys[index] = key_of(f"{shown}\0{digest_of_row(problem)}" if self.by_row else shown)
        self.sizes[index], self.image_counts[index] = size, len(problem.images)
        self.unanswered += problem.answer is None
        for picture in problem.images:
            self.of_images = hashlib.sha256(f"{self.of_images} {index} {picture.digest}".encode()).hexdigest()

    def read(self, index: int, converter: RowConverter, by_column: bool) -> None:
        problem, size = converter.measured(index)
        text = converter.prompt.text(converter.table.rows[index]) if by_column else ""
        if not text and (as_stored := converter.as_stored()):
            problem = as_stored.problem(index)
        self.add(index, problem, size, text or text_of(problem.prompt))


def key_of(text: str) -> int:
    return xxhash.xxh3_64_intdigest(text.encode(errors="surrogatepass"))


def read_problems(table: Table, recipe: DatasetSpec, *, stem: str, source: str) -> ProblemSet:
    """Check every row, and raise an `InputError` that names the first bad one."""
    if not len(table.rows):
        raise InputError(f"{table.place}: has no rows")
    lazy = isinstance(table.rows, LazyRows)
    sampled = _spread(table.rows) if isinstance(table.rows, LazyRows) else range(len(table.rows))
    sample = [table.rows[index] for index in sampled]
    converter = RowConverter(table, sample, recipe, stem=stem, source=source)
    problems, sizes = zip(*map(converter.measured, sampled), strict=True)
    as_stored = converter.as_stored()
    stored = problems if as_stored is None else tuple(map(as_stored.problem, sampled))
    # A prompt is known by its text in the file, so that one problem is recognised under two tasks' instructions.
    texts, shown = [converter.prompt.text(row) for row in sample], [text_of(p.prompt) for p in stored]
    by_column = all(texts) and len(set(texts)) >= len(set(shown))
    by_row = recipe.has_users_environment  # its rows may share one prompt, and hold the start in other columns
    if isinstance(table.rows, LazyRows):
        if by_row or converter.illustrator.columns(converter.names) or any(problem.images for problem in problems):
            survey = _read_through(table.rows, converter, by_column, by_row)
        else:
            survey = _survey(table.rows, converter, dict(zip(sampled, sizes, strict=True)), by_column)
    else:
        survey = _Survey.blank(len(problems), by_row)
        for index, text in enumerate(texts if by_column else shown):
            survey.add(index, stored[index], sizes[index], text)
    return ProblemSet(
        table=table,
        recipe=recipe,
        stem=stem,
        source=source,
        problem_at=converter.problem if lazy else problems.__getitem__,
        system=converter.system,
        digest=(table.rows.digest() if isinstance(table.rows, LazyRows) else "") + _digest(stored) + survey.of_images,
        unanswered=survey.unanswered if converter.answer.names else 0,
        indices=np.arange(len(table.rows)),
        keys=survey.keys,
        sizes=survey.sizes,
        image_counts=survey.image_counts,
    )


def _spread(rows: LazyRows) -> list[int]:
    """Short runs of rows from all over a table, which may be sorted by kind."""
    size, runs = len(rows), min(64, max(2, _SAMPLE_BYTES // max(1, 16 * rows.row_bytes)))
    starts = np.linspace(0, max(size - 16, 0), runs, dtype=int).tolist()
    return sorted({index for start in starts for index in range(start, min(start + 16, size))})


def _read_through(rows: LazyRows, converter: RowConverter, by_column: bool, by_row: bool) -> _Survey:
    """One row at a time, as every image or column has to be looked at."""
    found = _Survey.blank(len(rows), by_row)
    for index in range(len(rows)):
        found.read(index, converter, by_column)
    return found


def _survey(rows: LazyRows, converter: RowConverter, sampled_sizes: dict[int, int], by_column: bool) -> _Survey:
    """With bounds on the sizes, converting only the rows that look wrong."""
    from covey.tasks import survey

    shown = converter.shown_columns([rows[index] for index in sampled_sizes])
    found, doubtful = _Survey.blank(len(rows)), []
    keys, sizes = found.keys, found.sizes
    start = 0
    for batch in rows.batches():
        texts = survey.cleared_prompts(batch, converter.prompt, converter.answer) if by_column else [None] * len(batch)
        keys[start : start + len(batch)] = [key_of(text.strip()) if text else 0 for text in texts]
        sizes[start : start + len(batch)] = survey.column_bytes(batch, shown)
        doubtful += [index for index, text in enumerate(texts, start) if text is None]
        start += len(batch)
    sizes *= max(converter.template.fields.values()) if converter.template else 1
    sizes += max(0, *(size - sizes[index] for index, size in sampled_sizes.items()))  # instructions and the like
    for index in doubtful:
        found.read(index, converter, by_column)
    return found


def digest_of_row(problem: Problem) -> str:
    return _digest([replace(problem, prompt="", tools=None)])


def _digest(problems: Sequence[Problem]) -> str:
    digest = hashlib.sha256()
    encode = json.JSONEncoder(skipkeys=True, default=_as_json).encode
    for problem in problems:
        digest.update(encode([problem.prompt, problem.answer, problem.tools, problem.columns]).encode())
    return digest.hexdigest()


def _as_json(value: Any) -> Any:
    if isinstance(value, bytes):
        return hashlib.sha256(value).hexdigest()
    if isinstance(value, ImageRef):
        return value.digest
    if isinstance(value, set | frozenset):
        return sorted(map(str, value))
    if isinstance(value, date | time | timedelta | Decimal | Fraction):
        return str(value)
    # Any other object's text may hold its address, which differs from run to run.
    return value.tolist() if hasattr(value, "tolist") else type(value).__name__
