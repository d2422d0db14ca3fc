"""Seeded test sets, and what they share with training."""

from dataclasses import replace

import numpy as np

from covey.tasks.mixing import permutation
from covey.tasks.problems import ProblemSet, key_of
from covey.tasks.prompts import text_of
from covey.tasks.tables import LazyRows

DEFAULT_TEST_SIZE = 200
_MOST_ROWS_CONVERTED = 50_000
_ROWS_PROBED = 16


def at_most(size: int | None, problems: ProblemSet, seed: int) -> ProblemSet:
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
    test = replace(at_most(max(wanted, 1), problems.select(distinct), seed), source=name)
    return (problems.select(~_among(problems.keys, test.keys)) if len(distinct) > 1 else problems), test


def seen_in(trained: np.ndarray, test: ProblemSet) -> np.ndarray:
    """Which of the test problems are among the `trained` keys, in any of their forms."""
    seen = np.zeros(len(test), bool)
    if len(trained):
        distinct = len(np.unique(test.keys))
        # A form that does not tell the set's problems apart, such as a fixed last message, identifies none of them.
        forms = np.stack([keys for keys in all_keys(test) if len(np.unique(keys)) >= distinct])
        seen |= _among(forms, trained).any(axis=0)
    return seen


def all_keys(problems: ProblemSet) -> list[np.ndarray]:
    """The keys of the problems as their file has them, as the model sees them, and without a system prompt.

    A problem is then recognised where one file holds a bare question and another the finished conversation.
    """
    if problems.recipe.has_users_environment or problems.image_counts.any():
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


def _among(keys: np.ndarray, others: np.ndarray) -> np.ndarray:
    """`np.isin`, which takes a second for a million keys."""
    others = np.sort(others)
    return others.take(np.searchsorted(others, keys), mode="clip") == keys
