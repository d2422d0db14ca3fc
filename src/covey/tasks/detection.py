"""Detects the built-in task of a published file from its columns or its `data_source`."""

import re
from collections.abc import Callable
from dataclasses import replace

from covey.data.columns import is_missing, plain_name
from covey.data.table import LazyRows, Table
from covey.errors import InputError, short_repr
from covey.tasks.registry import TASKS
from covey.tasks.spec import DatasetSpec
from covey.types import Row
from covey.utils import plugins

_MATHS = "math"
"""Stands for plain rows, which need no task and are graded by `math`."""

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
    """Return the spec with the built-in task that the rows belong to, unless the config already decides."""
    if spec.task_name or spec.environment or spec.has_agent or not len(table.rows):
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
            f"{table.location}: mixes kinds of problem: {kinds}. Give each kind a file of its own in task.sources, "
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
    """Map each task that the `data_source` column implies to its evidence, for error messages."""
    signs, unknown = {}, []
    for source in _data_sources(table):
        task = next((task for task, names in _BY_DATA_SOURCE.items() if re.fullmatch(names, source)), None)
        signs[task or _MATHS] = f"data_source {short_repr(source)}"
        if task is None:
            unknown.append(source)
    if unknown and len(signs) == 1:
        names = ", ".join(map(short_repr, unknown[:5])) + (f" and {len(unknown) - 5} more" if len(unknown) > 5 else "")
        if defaults_version > 1:
            raise InputError(
                f"{table.location}: data_source {names} is unknown, so no reward can be chosen for it. "
                'List your reward under [[rewards]]. For maths answers, use name = "math"'
            )
        warn(
            f"{table.location}: data_source {names} is unknown, so the 'math' reward grades it; to use another reward, "
            "set [[rewards]]"
        )
    return signs


def _data_sources(table: Table) -> list[str]:
    if not isinstance(table.rows, LazyRows):
        values = (row.get("data_source") for row in table.rows)
    elif "data_source" in table.rows[0] and isinstance(table.rows[0]["data_source"], str | None):
        values = (value for batch in table.rows.batches() for value in batch["data_source"].unique().to_pylist())
    else:
        return []
    return list(dict.fromkeys(str(value) for value in values if not is_missing(value)))
