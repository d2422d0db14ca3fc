"""Seeded splits and orders of problems."""

import hashlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from fractions import Fraction
from functools import lru_cache

import numpy as np

from covey.data.images import ImageRef
from covey.data.prompts import text_of
from covey.data.table import LazyRows
from covey.tasks.problems import ProblemSet, key_of
from covey.types import Problem

_HALF = Fraction(1, 2)


@lru_cache(maxsize=64)
def permutation(size: int, seed: int, *purpose: str | int) -> np.ndarray:
    digest = hashlib.sha256(repr((seed, *purpose)).encode()).digest()
    # NumPy promises that this generator, unlike its newer ones, gives the same numbers in every version.
    order = np.random.RandomState(np.frombuffer(digest, "<u4")).permutation(size).astype(np.uint32)
    order.flags.writeable = False
    return order


def interleave(weights: Sequence[float], position: int) -> Iterator[tuple[int, int]]:
    """From `position` on: which source comes next, and how many times it has come before.

    A source's n-th turn falls at time (n + ½) / share. So every batch holds each source in proportion, where
    random draws would only on average.
    """
    total = sum(map(Fraction, weights))
    shares = [Fraction(weight) / total for weight in weights]
    time = max(position - len(shares), 0)  # at most `position` turns fall before this
    turns = [math.ceil(time * share - _HALF) for share in shares]
    while True:
        source = min(range(len(shares)), key=lambda index: (turns[index] + _HALF) / shares[index])
        if sum(turns) >= position:
            yield source, turns[source]
        turns[source] += 1


DEFAULT_TEST_SIZE = 200
_MOST_ROWS_CONVERTED = 50_000
_ROWS_PROBED = 16


def subsample(size: int | None, problems: ProblemSet, seed: int) -> ProblemSet:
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
    """Which of the test problems are among the `trained` keys, in any of their forms."""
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
    for place, problem in enumerate(problems):
        prompt = problem.prompt
        whole[place] = key_of(text_of(prompt))
        bare[place] = key_of(
            text_of(prompt if isinstance(prompt, str) else [m for m in prompt if m["role"] != "system"])
        )
    return [problems.keys, whole, bare]


def affordable_keys(problems: ProblemSet) -> list[np.ndarray]:
    """`all_keys`, but only the file's for a lazily read table that is very large, or whose first rows have one form."""
    if isinstance(problems.table.rows, LazyRows):
        stored, *others = all_keys(problems.select(slice(_ROWS_PROBED)))
        if len(problems) > _MOST_ROWS_CONVERTED or all(np.array_equal(stored, keys) for keys in others):
            return [problems.keys]
    return all_keys(problems)


def merged(*keys: np.ndarray) -> np.ndarray:
    """The distinct keys, sorted."""
    every = np.sort(np.concatenate([np.zeros(0, np.uint64), *keys]))
    return every[np.r_[True, every[1:] != every[:-1]][: len(every)]]


def _isin(keys: np.ndarray, others: np.ndarray) -> np.ndarray:
    """`np.isin`, which takes a second for a million keys."""
    others = np.sort(others)
    return others.take(np.searchsorted(others, keys), mode="clip") == keys


Images = tuple[ImageRef, ...]


def with_shuffled_images(problems: ProblemSet, seed: int) -> tuple[ProblemSet, int]:
    """Each problem gets as many images from another, never its own. Also, how many could be given none.

    Its columns stay as they are, so that rewards judge by the true row.
    """
    shown = [problem.images for problem in problems.select(problems.image_counts > 0)]
    others: dict[Images, Images] = {}
    for count in set(map(len, shown)):
        alike = list(dict.fromkeys(images for images in shown if len(images) == count))
        if len(alike) > 1:
            ring = [alike[place] for place in permutation(len(alike), seed, "images", count)]
            others |= zip(ring, [*ring[1:], ring[0]], strict=True)

    def problem_at(index: int) -> Problem:
        problem = problems.problem_at(index)
        return replace(problem, images=others.get(problem.images, problem.images))

    shuffled = replace(problems, problem_at=problem_at, digest=f"{problems.digest} shuffled by {seed}")
    return shuffled, len(problems) - sum(images in others for images in shown)
