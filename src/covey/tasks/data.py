"""A run's problems, loaded and checked."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Self

import numpy as np

from covey.errors import InputError
from covey.rewards.config import RewardConfig, Success
from covey.tasks import splits
from covey.tasks.mixing import interleave, permutation
from covey.tasks.problems import ProblemSet
from covey.tasks.recipe import DatasetSpec
from covey.types import Problem


@dataclass(frozen=True, kw_only=True)
class TaskData:
    training: Mapping[str, ProblemSet]
    weights: Mapping[str, float]
    tests: Mapping[str, ProblemSet]
    validation: ProblemSet | None
    recipes: Mapping[str, DatasetSpec]
    """By `Problem.source`."""
    seed: int
    shuffle: bool
    fingerprint: str
    warnings: tuple[str, ...]
    left_out: Mapping[str, int] = field(default_factory=dict)
    """By test set, how many problems were left out as trained on. A set that has none left is not in `tests`."""

    @property
    def rewards(self) -> dict[str, tuple[RewardConfig, ...]]:
        return {name: recipe.rewards for name, recipe in self.recipes.items()}

    @property
    def success(self) -> dict[str, Success | None]:
        return {name: recipe.success for name, recipe in self.recipes.items()}

    @property
    def train_sources(self) -> tuple[str, ...]:
        return tuple(self.training)

    @property
    def train_size(self) -> int:
        return sum(map(len, self.training.values()))

    @property
    def training_keys(self) -> np.ndarray:
        return splits.merged(*(keys for each in self.training.values() for keys in splits.affordable_keys(each)))

    def keys_of(self, ids: Collection[str]) -> np.ndarray:
        """The keys of the training problems with these ids, in all their forms."""
        return splits.merged(*(keys for each in self.training.values() for keys in splits.all_keys(each.only(ids))))

    def unseen(self, trained: np.ndarray) -> Self:
        """The data without the test and validation problems that are among the `trained` keys."""
        tests = {name: problems.select(~splits.seen_in(trained, problems)) for name, problems in self.tests.items()}
        counts = {name: self.left_out.get(name, 0) + len(self.tests[name]) - len(tests[name]) for name in tests}
        validation = self.validation and self.validation.select(~splits.seen_in(trained, self.validation))
        return replace(
            self,
            tests={name: problems for name, problems in tests.items() if problems},
            validation=validation or None,
            left_out={**self.left_out, **{name: count for name, count in counts.items() if count}},
        )

    @property
    def has_images(self) -> bool:
        return any(problems.image_counts.any() for problems in self._sets)

    @property
    def _sets(self) -> list[ProblemSet]:
        return [*self.training.values(), *self.tests.values(), *filter(None, [self.validation])]

    def take(self, position: int, count: int) -> list[Problem]:
        """Part of the endless training stream. Each source goes through its own epochs, reshuffled every time."""
        return [self.training[source][place] for source, place in self.places(position, count)]

    def places(self, position: int, count: int) -> list[tuple[str, int]]:
        """The source of each problem that `take` gives, and its place there."""
        sources = self.train_sources
        turns = islice(interleave([self.weights[source] for source in sources], position), count)
        return [(sources[source], self._place(sources[source], turn)) for source, turn in turns]

    def sample(self, count: int) -> list[Problem]:
        """The first `count` problems that each source will give."""
        return [
            rows[self._place(name, turn)]
            for name, rows in self.training.items()
            for turn in range(min(count, len(rows)))
        ]

    def longer_than(self, size: int) -> Iterator[Problem]:
        """Every problem whose prompt, with its tools and system prompt, takes more than `size` bytes."""
        for problems in self._sets:
            yield from problems.longer_than(size)

    def with_images(self) -> Iterator[Problem]:
        for problems in self._sets:
            yield from problems.select(problems.image_counts > 0)

    def without(self, ids: Collection[str]) -> Self:
        def reduced(problems: ProblemSet) -> ProblemSet:
            if not (left := problems.without(ids)):
                raise InputError(f"{problems.table.place}: every problem of {problems.source!r} was dropped")
            return left

        return replace(
            self,
            training={name: reduced(problems) for name, problems in self.training.items()},
            tests={name: reduced(problems) for name, problems in self.tests.items()},
            validation=None if self.validation is None else reduced(self.validation),
        )

    def _place(self, source: str, turn: int) -> int:
        problems = self.training[source]
        epoch, place = divmod(turn, len(problems))
        if self.shuffle:
            place = permutation(len(problems), self.seed, "order", self.train_sources.index(source), epoch)[place]
        return int(place)
