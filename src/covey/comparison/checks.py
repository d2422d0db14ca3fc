"""What a comparison refuses before anything trains."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from covey.comparison.arms import SeedRun
from covey.comparison.scores import Grading, code_only, measure_names, refuse_unknown_measure
from covey.config.comparing import EXECUTION_SETTINGS, differing_keys, flatten, format_setting
from covey.config.schema import Config, as_table
from covey.errors import InputError
from covey.rewards.grader import Grader
from covey.rewards.success import SuccessCriterion
from covey.run.inputs import RunInputs
from covey.run.reader import load_run
from covey.run.sinks import check_sinks
from covey.run.writer import holds_a_run, refuse_if_taken
from covey.tasks.loading import TaskData, load_data
from covey.training.evaluator import fingerprint_of
from covey.training.provenance import edited_files, grading_code
from covey.training.setup import set_up
from covey.training.trained_model import read_named_model


@dataclass(frozen=True, kw_only=True)
class TestSetup:
    """What an arm is tested on."""

    problems: dict[str, tuple[int, str | None]]
    """Each set's size and fingerprint."""
    grading: Grading

    @classmethod
    def of_trial(cls, trial: SeedRun) -> Self:
        problems = {line["set"]: (line["problems"], line.get("fingerprint")) for line in trial.last_evals}
        return cls(problems=problems, grading=trial.grading)


class Inspector:
    """Looks into configs, loading the data once for all those that share it."""

    def __init__(self) -> None:
        self._data: dict[str, TaskData] = {}
        self._weights: dict[str, dict[str, str]] = {}
        self._rehearsed: set[str] = set()

    def data(self, config: Config) -> TaskData:
        key = _key(config, "task", "rewards")
        if key not in self._data:
            self._data[key] = load_data(config.task, seed=config.seed, rewards=config.rewards)
        return self._data[key]

    def test_setup(self, config: Config) -> TestSetup:
        data = self.data(config)
        judge = SuccessCriterion(data.success, Grader(data.rewards))
        return TestSetup(
            problems={name: (len(problems), fingerprint_of(list(problems))) for name, problems in data.tests.items()},
            grading=Grading(
                rules={name: judge.rule(name).model_dump() for name in data.tests},
                settings=flatten(as_table(config)),
                code=code_only(grading_code(config)),
            ),
        )

    def check_measure(self, config: Config, measure: str, arm: str, tuning: bool) -> None:
        data = self.data(config)
        if tuning and data.validation is None:
            raise InputError("--tune: needs a validation split, and this task has none; set task.validation")
        judge = SuccessCriterion(data.success, Grader(data.rewards))
        for sets in (list(data.tests), *([["validation"]] if tuning else [])):
            known = measure_names(
                sets=sets,
                rewards=(name for each in sets for reward in data.rewards[each] for name in reward.columns),
                samples=config.eval.samples,
                by_mean=not all(map(judge.may_have_accuracy, sets)),
                deciding=measure,
            )
            refuse_unknown_measure(measure, known, arm)

    def rehearse(self, config: Config) -> None:
        """Everything that a run checks before it loads its weights. The runs are quiet, so warnings are given here."""
        check_sinks(config.log)
        key = f"{_key(config, 'model', 'task', 'rewards', 'engine')} {config.rollout.max_prompt_tokens}"
        key += f" {config.algorithm.needs('demonstration')}"
        if key not in self._rehearsed:
            self._rehearsed.add(key)
            with set_up(config, training=True):
                pass

    def refuse_other_run(self, config: Config, folder: Path, undecided: Sequence[str] = ()) -> None:
        """`folder` must be free, or hold a run of this config, apart from the keys that are still to be tuned."""
        refuse_if_taken(folder, resume=True)
        if not holds_a_run(folder):
            return
        run = load_run(folder)
        saved, given = flatten(run.config), flatten(as_table(config))
        remedy = f"go back to that, choose another --out, or delete {folder.parent}/{folder.name.partition('-')[0]}-*"
        # A change to the rollout shows in the evaluation too, and the user is looking for the former.
        for key in sorted(
            differing_keys([saved, given], (*EXECUTION_SETTINGS, *undecided)), key=lambda k: k.startswith("eval.")
        ):
            raise InputError(
                f"{key}: is {format_setting(given.get(key))}, "
                f"but the run in {folder} has {format_setting(saved.get(key))}; {remedy}"
            )
        undecided_data = any(key.startswith("task.") for key in undecided)
        if not undecided_data and run.info["data_fingerprint"] != self.data(config).fingerprint:
            raise InputError(f"the data is not what the run in {folder} had; {remedy}")
        if files := edited_files(run, config):
            raise InputError(f"{', '.join(files)} has been edited since the run in {folder} was trained; {remedy}")
        inputs, undecided_model = RunInputs.of(run.info), any(key.startswith("model.") for key in undecided)
        if inputs and not undecided_model and inputs.model != self._weights_of(config):
            raise InputError(f"{config.model.name} has other weights than the run in {folder} began from; {remedy}")

    def _weights_of(self, config: Config) -> dict[str, str]:
        key = _key(config, "model")
        if key not in self._weights:
            self._weights[key] = read_named_model(config.model).identities()
        return self._weights[key]


def refuse_different_tests(test_setups: Sequence[tuple[str, TestSetup]], measure: str) -> None:
    """Refuse arms or runs that are not all tested on the same problems, with `measure` graded in the same way."""
    first_name, first = test_setups[0]
    for name, test_setup in test_setups[1:]:
        if not _same_problems(test_setup, first):
            raise InputError(
                f"{name} and {first_name} are tested on different problems, so they cannot be compared; "
                f"give them the same task.test, task.test_size and task.split_seed, "
                f"and test problems that none of their models was trained on"
            )
    distinct: list[tuple[str, Grading]] = []
    for name, test_setup in test_setups:
        grading = replace(test_setup.grading, settings=test_setup.grading.settings | {"seed": None})
        if any(grading == seen for _, seen in distinct):
            continue
        for other, seen in distinct:
            if reason := seen.mismatch(grading, measure):
                raise InputError(f"{name} and {other} cannot be compared in {measure}, because {reason}")
        distinct.append((name, grading))


def _same_problems(one: TestSetup, other: TestSetup) -> bool:
    if one.problems.keys() != other.problems.keys():
        return False
    pairs = ((one.problems[name], other.problems[name]) for name in one.problems)
    return all(a == b or (a[0] == b[0] and None in (a[1], b[1])) for a, b in pairs)


def _key(config: Config, *sections: str) -> str:
    table = as_table(config)
    return json.dumps([table.get(section) for section in sections])
