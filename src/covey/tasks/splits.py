"""Seeded splits and orders of problems."""

import hashlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from fractions import Fraction
from functools import lru_cache

import numpy as np

from covey.data.prompts import text_of
from covey.data.table import LazyRows
from covey.tasks.problems import ProblemSet, key_of
from covey.types import ImageRef, Problem

_HALF = Fraction(1, 2)

DEFAULT_TEST_SIZE = 200
_MAX_ROWS_CONVERTED = 50_000
_ROWS_PROBED = 16
Images = tuple[ImageRef, ...]


@lru_cache(maxsize=64)
def permutation(size: int, seed: int, *purpose: str | int) -> np.ndarray:
    """Return a read-only permutation of `range(size)` that depends only on `seed` and `purpose`."""
    digest = hashlib.sha256(repr((seed, *purpose)).encode()).digest()
    # NumPy promises that this generator, unlike its newer ones, gives the same numbers in every version.
    order = np.random.RandomState(np.frombuffer(digest, "<u4")).permutation(size).astype(np.uint32)
    order.flags.writeable = False
    return order


def interleave(weights: Sequence[float], position: int) -> Iterator[tuple[int, int]]:
    """Yield, from `position` on, the index of the next source and the number of times it has come before.

    A source with a fraction f of the weight has its n-th turn at time (n + ½) / f. Every batch therefore holds the
    sources in proportion, which random draws would do only on average.
    """
    total = sum(map(Fraction, weights))
    fractions = [Fraction(weight) / total for weight in weights]
    time = max(position - len(fractions), 0)  # at most `position` turns fall before this
    turns = [math.ceil(time * fraction - _HALF) for fraction in fractions]
    while True:
        source = min(range(len(fractions)), key=lambda index: (turns[index] + _HALF) / fractions[index])
        if sum(turns) >= position:
            yield source, turns[source]
        turns[source] += 1


def subsample(size: int | None, problems: ProblemSet, seed: int) -> ProblemSet:
    """Return a seeded subset of at most `size` problems, in their original order."""
    if size is None or len(problems) <= size:
        return problems
    return problems.select(np.sort(permutation(len(problems), seed, "subset")[:size]))


def hold_out(problems: ProblemSet, size: int | None, seed: int, name: str) -> tuple[ProblemSet, ProblemSet]:
    """Split into training and test problems. Every copy of a test prompt leaves the training set.

    By default a tenth of the distinct prompts is held out, up to `DEFAULT_TEST_SIZE`, and never more than half.
    A lone prompt is in both, and so is later left out of the test.
    """
    distinct = np.sort(np.unique(problems.keys, return_index=True)[1])
    wanted = min(len(distinct) // 10, DEFAULT_TEST_SIZE) if size is None else min(size, len(distinct) // 2)
    test = replace(subsample(max(wanted, 1), problems.select(distinct), seed), source=name)
    return (problems.select(~_isin(problems.keys, test.keys)) if len(distinct) > 1 else problems), test


def seen_in(trained: np.ndarray, test: ProblemSet) -> np.ndarray:
    """Return a mask of the test problems whose keys, in any of their forms, are in `trained`."""
    seen = np.zeros(len(test), bool)
    if len(trained):
        distinct = len(np.unique(test.keys))
        # A form that does not tell the set's problems apart, such as a fixed last message, identifies none of them.
        forms = np.stack([keys for keys in all_keys(test) if len(np.unique(keys)) >= distinct])
        seen |= _isin(forms, trained).any(axis=0)
    return seen


def all_keys(problems: ProblemSet) -> list[np.ndarray]:
    """The keys of the problems as their file has them, as the model sees them, and without a system prompt.

    A problem is then recognised where one file holds a bare question and another the finished conversation.
    """
    if problems.spec.has_users_environment or problems.image_counts.any():
        return [problems.keys]
    whole, bare = np.zeros((2, len(problems)), np.uint64)
    for index, problem in enumerate(problems):
        prompt = problem.prompt
        whole[index] = key_of(text_of(prompt))
        bare[index] = key_of(
            text_of(prompt if isinstance(prompt, str) else [m for m in prompt if m["role"] != "system"])
        )
    return [problems.keys, whole, bare]


def affordable_keys(problems: ProblemSet) -> list[np.ndarray]:
    """Return `all_keys`, or only the stored keys if a lazy table is very large or its first rows have one form."""
    if isinstance(problems.table.rows, LazyRows):
        stored, *others = all_keys(problems.select(slice(_ROWS_PROBED)))
        if len(problems) > _MAX_ROWS_CONVERTED or all(np.array_equal(stored, keys) for keys in others):
            return [problems.keys]
    return all_keys(problems)


def union_of_keys(*keys: np.ndarray) -> np.ndarray:
    """Return the distinct keys of all the arrays, sorted."""
    every = np.sort(np.concatenate([np.zeros(0, np.uint64), *keys]))
    return every[np.r_[True, every[1:] != every[:-1]][: len(every)]]


def _isin(keys: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Compute `np.isin`, which itself takes a second for a million keys."""
    others = np.sort(others)
    return others.take(np.searchsorted(others, keys), mode="clip") == keys


def with_shuffled_images(problems: ProblemSet, seed: int) -> tuple[ProblemSet, int]:
    """Give each problem the images of another that has as many, and count those left unchanged.

    Columns do not change, so rewards still grade against the true row.
    """
    shown = [problem.images for problem in problems.select(problems.image_counts > 0)]
    others: dict[Images, Images] = {}
    for count in set(map(len, shown)):
        alike = list(dict.fromkeys(images for images in shown if len(images) == count))
        if len(alike) > 1:
            ring = [alike[index] for index in permutation(len(alike), seed, "images", count)]
            others |= zip(ring, [*ring[1:], ring[0]], strict=True)

    def problem_at(index: int) -> Problem:
        problem = problems.problem_at(index)
        return replace(problem, images=others.get(problem.images, problem.images))

    shuffled = replace(problems, problem_at=problem_at, digest=f"{problems.digest} shuffled by {seed}")
    return shuffled, len(problems) - sum(images in others for images in shown)
