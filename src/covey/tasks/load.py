"""From the `[task]` section to a run's problems."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from covey.errors import InputError
from covey.rewards.config import RewardConfig
from covey.rewards.environment import FromEnvironment
from covey.tasks import splits
from covey.tasks.config import TaskConfig
from covey.tasks.data import TaskData
from covey.tasks.mismatching import with_shuffled_images
from covey.tasks.origins import DataPlan, DataSource, Training, plan
from covey.tasks.problems import ProblemSet, read_problems
from covey.tasks.recipe import DatasetSpec
from covey.tasks.recognition import recognise
from covey.tasks.responses import load_responses

__all__ = ["TaskData", "load_data", "load_responses"]


def load_data(
    config: TaskConfig,
    *,
    seed: int,
    rewards: Sequence[RewardConfig] | None,
    data: Any = None,
    test: Any = None,
    need_train: bool = True,
    need_test: bool = True,
) -> TaskData:
    """Read and check what a run needs. `data` and `test` are rows from Python, which replace the config's."""
    wanted = plan(config, DatasetSpec.of(config, rewards), data, test)
    loader = _Loader(config, wanted, seed)
    for training in wanted.training:
        loader.add_source(training, need_train, need_test)
    if need_test:
        for origin in wanted.tests:
            loader.add_test(origin, loader.open_required(origin))
        # A task's own validation split goes only with its own training and test splits.
        all_its_own = data is None and test is None and not (config.train or config.test or config.sources)
        if config.validation or (need_train and all_its_own):
            loader.add_validation(wanted.validation)
    return loader.result()


class _Loader:
    def __init__(self, config: TaskConfig, wanted: DataPlan, seed: int) -> None:
        self._config = config
        self._seed = seed
        self._stems = wanted.id_stems()
        self._weights = {training.origin.name: training.weight for training in wanted.training}
        self._training: dict[str, ProblemSet] = {}
        self._tests: dict[str, ProblemSet] = {}
        self._validation: ProblemSet | None = None
        self._recipes: dict[str, DatasetSpec] = {}
        self._warnings: list[str] = []

    def add_source(self, training: Training, need_train: bool, need_test: bool) -> None:
        origin, own_test = training.origin, training.test if need_test else None
        problems = None
        if need_train:
            problems = self.open_required(origin)
            self._register(origin.name, problems.recipe)
        if own_test is not None:
            # The task's test split would not be of a piece with the user's own training rows.
            test = self._open(own_test) if origin.given is None else None
            if test is None:
                problems, test = self._hold_out(problems or self.open_required(origin), own_test.name)
            self.add_test(own_test, test)
        if need_train:
            assert problems is not None
            self._training[origin.name] = problems

    def add_test(self, origin: DataSource, problems: ProblemSet) -> None:
        self._register(origin.name, problems.recipe)
        self._tests[origin.name] = self._as_tested(problems)

    def add_validation(self, origin: DataSource) -> None:
        self._validation = self._open(origin)
        if self._validation is not None:
            self._register(origin.name, self._validation.recipe)

    def open_required(self, origin: DataSource) -> ProblemSet:
        if (problems := self._open(origin)) is not None:
            return problems
        task = origin.recipe.task_name
        lack = f"the task {task!r} has no {origin.split} split of its own" if task else "no task is named"
        if origin.split == "train":
            raise InputError(f"task.train: give a file or a hub data set, since {lack}")
        raise InputError(f"task.test.{origin.name}: give a path, since {lack}")

    def result(self) -> TaskData:
        tests = [*self._tests.values(), *filter(None, [self._validation])]
        data = TaskData(
            training=self._training,
            weights={name: self._weights[name] for name in self._training},
            tests=self._tests,
            validation=self._validation,
            recipes=self._recipes,
            seed=self._seed,
            shuffle=self._config.shuffle,
            fingerprint=_fingerprint([*self._training.values(), *tests]),
            warnings=(),
        )
        left = data.unseen(data.training_keys) if tests else data
        return replace(left, warnings=(*self._warnings, *_overlaps(data, left)))

    def _open(self, origin: DataSource) -> ProblemSet | None:
        generated = origin.generate()
        if (table := generated or origin.read()) is None:
            return None
        recipe = recognise(origin.recipe, table, self._warnings.append)
        problems = read_problems(table, recipe, stem=self._stems[origin], source=origin.name)
        if problems.unanswered and not generated:
            self._warnings.append(f"{table.place}: {problems.unanswered} of {len(problems)} rows have no answer")
        size = self._config.test_size or (splits.DEFAULT_TEST_SIZE if generated else None)
        return problems if origin.split == "train" else splits.at_most(size, problems, self._config.split_seed)

    def _hold_out(self, problems: ProblemSet, name: str) -> tuple[ProblemSet, ProblemSet]:
        size = self._config.test_size
        train, test = splits.hold_out(problems, size, self._config.split_seed, name)
        if len(test) < (size or 10):
            self._warnings.append(
                f"{problems.table.place}: only {len(test)} of its {len(problems)} rows could be held out for testing; "
                "give task.test for a better estimate, or set eval.every = 0 to train on them all"
            )
        return train, test

    def _as_tested(self, problems: ProblemSet) -> ProblemSet:
        if not problems.recipe.shuffle_test_images:
            return problems
        shuffled, unchanged = with_shuffled_images(problems, self._config.split_seed)
        if unchanged:
            self._warnings.append(
                f"task.shuffle_test_images: {unchanged} of the {len(problems)} problems of {problems.source!r} are "
                "unchanged, having no images, or no other problem with as many"
            )
        return shuffled

    def _register(self, name: str, recipe: DatasetSpec) -> None:
        """Problems find their rewards by name, so sets that share a name must be graded alike."""
        needy = (r for r in recipe.rewards if r.is_built_in and isinstance(r.built_in(), FromEnvironment))
        if not recipe.has_turns and (reward := next(needy, None)):
            raise InputError(f"rewards: {reward.name!r} comes from an environment, and {name!r} has none")
        other = self._recipes.setdefault(name, recipe)
        if any(
            getattr(other, key) != getattr(recipe, key) for key in ("rewards", "success", "environment", "tool_names")
        ):
            raise InputError(f"task: two sets called {name!r} are graded differently; rename one")


def _overlaps(data: TaskData, left: TaskData) -> Iterator[str]:
    pairs = [(problems, left.tests.get(name)) for name, problems in data.tests.items()]
    for problems, kept in [*pairs, *([(data.validation, left.validation)] if data.validation else [])]:
        if seen := problems.select(~np.isin(problems.indices, kept.indices if kept else [])):
            yield (
                f"{len(seen)} of the {len(problems)} problems of {problems.source!r} also occur in training "
                f"(the first is {seen[0].id}), so they are left out of it"
            )


def _fingerprint(sets: list[ProblemSet]) -> str:
    digest = hashlib.sha256()
    for problems in sets:
        digest.update(problems.digest.encode() + problems.indices.astype("<i8").tobytes())
    return digest.hexdigest()[:16]
