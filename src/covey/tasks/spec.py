"""How one data set is read and graded, and recognising the task of a published file."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

from covey.data.columns import is_missing, plain_name
from covey.data.table import LazyRows, Table
from covey.envs.base import Environment
from covey.envs.config import ENVIRONMENT_REWARDS, Named, environment_class
from covey.envs.tools import Tool
from covey.errors import InputError, brief
from covey.rewards.config import RewardConfig, Success
from covey.tasks.base import Task
from covey.tasks.config import SourceConfig, TaskConfig, TaskTable, TestSet
from covey.tasks.registry import TASKS
from covey.types import Problem, Row
from covey.utils import plugins

_PROMPT_SETTINGS = ("system_prompt", "prompt_template", "shuffle_test_images")
_COLUMN_SETTINGS = ("prompt_column", "answer_column", "decimal_mark", "system_column", "image_column")


@dataclass(frozen=True, kw_only=True)
class DatasetSpec:
    task: Task
    task_name: str | None
    defaults_version: int
    prompt_column: str | None
    answer_column: str | None
    decimal_mark: str | None
    system_column: str | None
    image_column: str | None
    fetch_images: bool
    shuffle_test_images: bool | None
    system_prompt: str | None
    prompt_template: str | None
    listed_rewards: tuple[RewardConfig, ...] | None
    """From the config. None leaves the choice to the task."""
    listed_success: Success | None
    environment: Named | None = None
    tool_names: tuple[Named, ...] | None = None

    def __post_init__(self) -> None:
        if self.environment and self.tool_names:
            raise InputError("task.tools: cannot be given beside task.environment, which answers every reply itself")
        if self._task_has_turns and (self.environment or self.tool_names):
            key = "environment" if self.environment else "tools"
            raise InputError(f"task.{key}: the task {self.task_name!r} has an environment of its own")

    @classmethod
    def of(cls, config: TaskConfig, rewards: Sequence[RewardConfig] | None) -> Self:
        return cls(
            task=config.task(config.defaults_version),
            defaults_version=config.defaults_version,
            task_name=config.name,
            fetch_images=bool(config.fetch_images),
            listed_rewards=tuple(rewards) if rewards else None,
            listed_success=config.success,
            environment=config.environment,
            tool_names=config.tools,
            **_settings_in(config, _PROMPT_SETTINGS + _COLUMN_SETTINGS, or_none=True),
        )

    def within(self, table: SourceConfig | TestSet) -> Self:
        """An inner table inherits what it leaves out, except what made sense only for another task or reward."""
        changes = _settings_in(table, _PROMPT_SETTINGS + _COLUMN_SETTINGS)
        if table.name:
            changes |= {"task": table.task(self.defaults_version), "task_name": table.name}
        if table.name and table.name != self.task_name:
            changes |= _settings_in(table, _COLUMN_SETTINGS, or_none=True)
        if table.environment or table.tools or (table.name and table.name != self.task_name):
            changes |= {"environment": table.environment, "tool_names": table.tools}
        inner = replace(self, listed_rewards=table.rewards or self.listed_rewards, **changes)
        inherits = inner.rewards == self.rewards or inner._gives(self.listed_success)
        return replace(inner, listed_success=table.success or (self.listed_success if inherits else None))

    @property
    def has_turns(self) -> bool:
        return bool(self.environment or self.tool_names or self._task_has_turns)

    @property
    def has_users_environment(self) -> bool:
        return bool(self.environment) or (self._task_has_turns and self.task_name not in TASKS)

    @property
    def make_environment(self) -> Callable[[Problem, int], Environment]:
        return environment_class(self.environment) if self.environment else self.task.environment

    @cached_property
    def tools(self) -> tuple[Tool, ...]:
        return tuple(map(Tool, self.tool_names or ()))

    @property
    def rewards(self) -> tuple[RewardConfig, ...]:
        if self.listed_rewards:
            return self.listed_rewards
        if self._graded_by_environment:
            return tuple(map(RewardConfig.read, ENVIRONMENT_REWARDS))
        where = f"{type(self.task).__name__}.rewards"
        if not isinstance(self.task.rewards, list | tuple) or not self.task.rewards:
            raise InputError(f"{where}: should be a list of one or more rewards, not {self.task.rewards!r}")
        return tuple(RewardConfig.read(reward, where) for reward in self.task.rewards)

    @property
    def success(self) -> Success | None:
        if self.listed_success:
            return self.listed_success
        if (default := self.task._default_success()) is None:
            told = next((reward.label for reward in self.rewards if reward.name == "success"), None)
            return None if told is None else Success(reward=told)
        rule = Success.read(default, f"{type(self.task).__name__}.success")
        return rule if self.listed_rewards is None or self._gives(rule) else None

    @property
    def _task_has_turns(self) -> bool:
        return type(self.task).environment is not Task.environment

    @property
    def _graded_by_environment(self) -> bool:
        """A task that names rewards of its own keeps them."""
        return bool(self.environment or self._task_has_turns) and self.task.rewards is Task.rewards

    def _gives(self, rule: Success | None) -> bool:
        return rule is not None and any(rule.reward in reward.columns for reward in self.rewards)


def _settings_in(table: TaskTable, keys: Sequence[str], or_none: bool = False) -> dict[str, Any]:
    return {key: getattr(table, key) for key in keys if or_none or getattr(table, key) is not None}


_MATHS = "math"
"""Read and graded as with no task at all."""

# The names that verl, ToolRL and TinyZero choose their rewards by.
_BY_DATA_SOURCE = {
    "toolrl": r".*rlla.*",
    "countdown": r".*countdown.*",
    "stdio": r"codecontests|apps|codeforces|taco",
    _MATHS: r"openai/gsm8k|lighteval/MATH|DigitalLearningGmbH/MATH-lighteval|HuggingFaceH4/MATH-500"
    r"|math|math_dapo.*|aime.*|numina_.*|hiyouga/geometry3k"
    r"|(?i:(.*/)?(gsm8k|math|math[-_]?500|aime[-_]?\d+|amc[-_]?\d*|minerva(_?math)?|olympiad_?bench|dapo-math.*))",
}
_BY_COLUMNS = {"humaneval": ("entry_point", "test"), "mbpp": ("test_list",), "stdio": ("tests",)}
_ANSWERS = {plain_name(name) for name in ("reward_model", "answer", "ground_truth", "final_answer")}
_CODE_REWARDS = ("pass-rate", "bug")


def detect_task(spec: DatasetSpec, table: Table, warn: Callable[[str], None]) -> DatasetSpec:
    """The spec with the task that the rows belong to. Rows for a user's own rewards are left as they are."""
    if spec.task_name or spec.environment or not len(table.rows):
        return spec
    listed = spec.listed_rewards
    signs: dict[str, str] = {}
    if not spec.answer_column and (not listed or any(reward.name in _CODE_REWARDS for reward in listed)):
        rows = [table.rows[0]] if isinstance(table.rows, LazyRows) else table.rows
        signs = {task: f"column {_BY_COLUMNS[task][0]!r}" for row in rows if (task := _task_by_columns(row))}
    if not signs and not listed:
        signs = _tasks_by_data_source(table, spec.defaults_version, warn)
    if len(signs) > 1:
        kinds = ", ".join(f"{task} ({sign})" for task, sign in signs.items())
        raise InputError(
            f"{table.place}: mixes kinds of problem: {kinds}. Give each kind a file of its own in task.sources, "
            "or set task.name or [[rewards]] to grade all rows alike. "
            'With task.name = "stdio", training takes only the code rows of PRIME\'s Parquet files'
        )
    task = next(iter(signs), _MATHS)
    return spec if task == _MATHS else replace(spec, task=plugins.load(TASKS[task])())


def _task_by_columns(row: Row) -> str | None:
    for task, columns in _BY_COLUMNS.items():
        if all(row.get(column) is not None for column in columns):
            return task if _ANSWERS.isdisjoint(map(plain_name, row)) else None
    return None


def _tasks_by_data_source(table: Table, defaults_version: int, warn: Callable[[str], None]) -> dict[str, str]:
    signs, unknown = {}, []
    for source in _data_sources(table):
        task = next((task for task, names in _BY_DATA_SOURCE.items() if re.fullmatch(names, source)), None)
        signs[task or _MATHS] = f"data_source {brief(source)}"
        if task is None:
            unknown.append(source)
    if unknown and len(signs) == 1:
        names = ", ".join(map(brief, unknown[:5])) + (f" and {len(unknown) - 5} more" if len(unknown) > 5 else "")
        if defaults_version > 1:
            raise InputError(
                f"{table.place}: data_source {names} is unknown, so no reward can be chosen for it. "
                'List your reward under [[rewards]], or name = "math" there if the answers are maths'
            )
        warn(f"{table.place}: data_source {names} is unknown, so 'math' grades it; to choose, set [[rewards]]")
    return signs


def _data_sources(table: Table) -> list[str]:
    if not isinstance(table.rows, LazyRows):
        values = (row.get("data_source") for row in table.rows)
    elif "data_source" in table.rows[0] and isinstance(table.rows[0]["data_source"], str | None):
        values = (value for batch in table.rows.batches() for value in batch["data_source"].unique().to_pylist())
    else:
        return []
    return list(dict.fromkeys(str(value) for value in values if not is_missing(value)))
