"""The task of a published file, where the config names none."""

import re
from collections.abc import Callable
from dataclasses import replace

from covey import plugins
from covey.errors import InputError, brief
from covey.tasks.columns import is_missing, plain_name
from covey.tasks.recipe import DatasetSpec
from covey.tasks.registry import TASKS
from covey.tasks.tables import LazyRows, Table
from covey.types import Row

_MATHS = "math"
"""Read and graded as with no task at all."""

# The names that verl, ToolRL and TinyZero choose their rewards by.
_BY_DATA_SOURCE = {
    "toolrl": r".*rlla.*",
    "countdown": r".*countdown.*",
    "stdio": r"codecontests|apps|codeforces|taco",
    _MATHS: r"openai/gsm8k|lighteval/MATH|DigitalLearningGmbH/MATH-lighteval|HuggingFaceH4/MATH-500"
    r"|math|math_dapo.*|aime.*|numina_.*|hiyouga/geometry3k",
}
_BY_COLUMNS = {"humaneval": ("entry_point", "test"), "mbpp": ("test_list",), "stdio": ("tests",)}
_ANSWERS = {plain_name(name) for name in ("reward_model", "answer", "ground_truth", "final_answer")}
_CODE_REWARDS = ("pass-rate", "bug")


def recognise(recipe: DatasetSpec, table: Table, warn: Callable[[str], None]) -> DatasetSpec:
    """The recipe with the task that the rows belong to. Rows for a user's own rewards are left as they are."""
    if recipe.task_name or recipe.environment or not len(table.rows):
        return recipe
    listed = recipe.listed_rewards
    signs: dict[str, str] = {}
    if not recipe.answer_column and (not listed or any(reward.name in _CODE_REWARDS for reward in listed)):
        rows = [table.rows[0]] if isinstance(table.rows, LazyRows) else table.rows
        signs = {task: f"column {_BY_COLUMNS[task][0]!r}" for row in rows if (task := _task_by_columns(row))}
    if not signs and not listed:
        signs = _tasks_by_data_source(table, warn)
    if len(signs) > 1:
        kinds = ", ".join(f"{task} ({sign})" for task, sign in signs.items())
        raise InputError(
            f"{table.place}: mixes kinds of problem: {kinds}. Give each kind a file of its own in task.sources, "
            "or set task.name or [[rewards]] to grade all rows alike. "
            'With task.name = "stdio", training takes only the code rows of PRIME\'s Parquet files'
        )
    task = next(iter(signs), _MATHS)
    return recipe if task == _MATHS else replace(recipe, task=plugins.load(TASKS[task])())


def _task_by_columns(row: Row) -> str | None:
    for task, columns in _BY_COLUMNS.items():
        if all(row.get(column) is not None for column in columns):
            return task if _ANSWERS.isdisjoint(map(plain_name, row)) else None
    return None


def _tasks_by_data_source(table: Table, warn: Callable[[str], None]) -> dict[str, str]:
    signs, unknown = {}, []
    for source in _data_sources(table):
        task = next((task for task, names in _BY_DATA_SOURCE.items() if re.fullmatch(names, source)), None)
        signs[task or _MATHS] = f"data_source {brief(source)}"
        if task is None:
            unknown.append(source)
    if unknown and len(signs) == 1:
        names = ", ".join(map(brief, unknown[:5])) + (f" and {len(unknown) - 5} more" if len(unknown) > 5 else "")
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
