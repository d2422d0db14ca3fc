"""From a row to a `Problem`."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import replace
from functools import cache
from typing import Any, Self

from covey.errors import InputError, brief
from covey.tasks import numbers, prompts
from covey.tasks.columns import USUAL, Column, SystemColumn, column_names, is_missing, plain_name
from covey.tasks.illustration import ImageColumn
from covey.tasks.recipe import DatasetSpec
from covey.tasks.tables import Table, located
from covey.tasks.template import Template
from covey.types import Problem, Row


class RowConverter:
    """Reads the rows of one table. Its columns are chosen once, from `sample`, so that all are read alike."""

    def __init__(
        self,
        table: Table,
        sample: Sequence[Row],
        recipe: DatasetSpec,
        *,
        stem: str,
        source: str,
        need_prompt: bool = True,
    ) -> None:
        self.table = table
        self.stem = stem
        self._recipe = recipe
        self._source = source
        self._need_prompt = need_prompt
        self._built_ins = {reward.label: reward.built_in() for reward in recipe.rewards if reward.is_built_in}
        self._schemas = [tool.schema for tool in recipe.tools]
        self.names = column_names(sample)
        self.prompt = Column("prompt", ())
        self.template: Template | None = None
        # A saved response can be graded without the columns that its prompt was made from.
        with located(table.place) if need_prompt else suppress(InputError):
            self.prompt = Column.find("prompt", recipe.prompt_column, sample, self.names)
            if recipe.prompt_template:
                self.template = Template(recipe.prompt_template, self.names)
        with located(table.place):
            self.answer = Column.find("answer", recipe.answer_column, sample, self.names)
            self.illustrator = ImageColumn.of(
                table.place, self.names, recipe.image_column, recipe.fetch_images, lenient=not need_prompt
            )
            self.system = SystemColumn.find(recipe.system_column, self.names)
        if self.template and recipe.system_column is None and self.system.name in self.template.fields:
            self.system = SystemColumn()  # the template puts it where the user wants it
        self._illustrator_beside = cache(self.illustrator.beside)
        files = [file for _, file in table.shards] or [table]
        self._narrow_floats = any(file.narrow_floats for file in files)
        self._decimal_commas = self._has_decimal_commas(sample, {file.delimiter for file in files})

    def _has_decimal_commas(self, sample: Sequence[Row], delimiters: set[str | None]) -> bool:
        if self._recipe.decimal_mark:
            return self._recipe.decimal_mark == ","
        # Only `math` reads an answer as a number. To any other reward, `1,5` may be text or a list.
        if delimiters == {None} or not any(reward.name == "math" for reward in self._recipe.rewards):
            return False
        answers = [row.get(name) for row in sample for name in self.answer.names]
        if ";" in delimiters:
            return numbers.has_decimal_commas(answers)
        if text := numbers.doubtful_comma(answers):
            raise InputError(
                f"{self.table.place}: the answer {text!r} could be a number with a decimal comma or a list of two; "
                'set task.decimal_mark to "," for a number, or to "." for a list'
            )
        return False

    def as_stored(self) -> Self | None:
        """Return a converter that adds no system message and rewrites no number, or None if this one does neither.

        A data set's fingerprint and split come from its problems as stored, so that saved runs keep theirs.
        """
        if not (self.system.name or self._narrow_floats or self._decimal_commas):
            return None
        literal = copy(self)
        literal.system, literal._narrow_floats, literal._decimal_commas = SystemColumn(), False, False
        return literal

    def problem(self, index: int) -> Problem:
        return self.measured(index)[0]

    def measured(self, index: int) -> tuple[Problem, int]:
        """The problem, and the size of its prompt in bytes."""
        row, (file, _) = self.table.rows[index], self.table.file_of(index)
        if self._narrow_floats:
            row = numbers.as_typed(row, file.narrow_floats)
        with located(where := self.table.where(index)):
            problem = self._problem(row, f"{self.stem}:{self.table.number(index)}")
            if self._decimal_commas and (self._recipe.decimal_mark or file.delimiter == ";"):
                if not self._recipe.decimal_mark:
                    numbers.refuse_ambiguous(problem.answer)
                problem = replace(problem, answer=numbers.with_decimal_point(problem.answer))
            problem = self._illustrator_beside(file.place).illustrated(problem, where)
            return problem, prompts.size_of(problem)

    def shown_columns(self, sample: Sequence[Row]) -> list[str]:
        """The columns that may find their way into a prompt. A task is trusted not to show the answer."""
        shown = {*self.prompt.names, "tools", *(self.template.fields if self.template else ())}
        shown |= {self.system.name} if self.system.name else set()
        if any(self._converted(row).keys() & {"prompt", "tools"} for row in sample):
            shown |= set(self.names) - set(self.answer.names)
        return [name for name in shown if name in self.names or name.partition(".")[0] in self.names]

    def _problem(self, row: Row, id: str) -> Problem:
        converted = self._converted(row)
        columns = {**row, **{key: value for key, value in converted.items() if key not in ("prompt", "tools")}}
        answer = converted["answer"] if "answer" in converted else self._answer(row)
        if not is_missing(answer):
            columns.setdefault("answer", answer)
        prompt = self._prompt(row, converted, columns)
        problem = Problem(
            id=id,
            prompt=self._with_system(prompt, row) if prompt else prompt,
            from_text=isinstance(prompt, str),
            answer=None if is_missing(answer) else answer,
            columns=columns,
            tools=self._schemas or prompts.checked_tools(converted.get("tools", row.get("tools"))),
            source=self._source,
        )
        if problem.answer is None:
            self._check_without_answer(problem)
        return problem

    def _converted(self, row: Row) -> Row:
        task = type(self._recipe.task).__name__
        try:
            converted = self._recipe.task.convert(self._as_chosen(row))
        except InputError:
            raise
        except Exception as error:
            if isinstance(error, KeyError) and error.args and error.args[0] not in row:
                raise InputError(f"{task} looked for {error}, and the row has {brief(list(row))}") from error
            raise InputError(f"{task}.convert failed: {type(error).__name__}: {error}") from error
        if not isinstance(converted, Mapping):
            raise InputError(f"{task}.convert should return a dict, not {brief(converted)}")
        return converted

    def _as_chosen(self, row: Row) -> Row:
        """The row with the columns that the user chose under the usual names, where a task will look for them."""
        chosen = dict(row)
        if self._recipe.prompt_column:
            names = ["prompt", *(name for name in row if plain_name(name) in ("question", "problem"))]
            chosen |= dict.fromkeys(names, self.prompt.value(row))
        if self._recipe.answer_column:
            chosen["answer"] = self.answer.value(row)
        return chosen

    def _answer(self, row: Row) -> Any:
        return self.answer.value(row) if self.answer.names else self.prompt.reply(row)

    def _prompt(self, row: Row, converted: Row, columns: Row) -> prompts.Prompt:
        from_fields = self.template is not None and "prompt" not in self.template.fields
        if "prompt" in converted:
            given = converted["prompt"]
        else:
            given = None if from_fields and len(self.prompt.names) > 1 else self.prompt.value(row)
        if is_missing(given) and not from_fields:
            if self._need_prompt:
                raise InputError(self._lack_of(self.prompt))
            return ""
        prompt = None if is_missing(given) else prompts.checked(given)
        if self.template is not None:
            prompt = self.template.apply(prompt, columns)
        assert prompt is not None
        return prompt

    def _with_system(self, prompt: prompts.Prompt, row: Row) -> prompts.Prompt:
        prompt = self.system.added_to(prompt, row)
        return prompts.with_system_prompt(prompt, self._recipe.system_prompt) if self._recipe.system_prompt else prompt

    def _check_without_answer(self, problem: Problem) -> None:
        for label, reward in self._built_ins.items():
            if fault := reward.fault_in(problem):
                raise InputError(f"{self._lack_of(self.answer)}. The {label!r} reward cannot grade this row: {fault}")

    def _lack_of(self, column: Column) -> str:
        if column.names:
            return f"the {column.role} ({' or '.join(map(repr, column.names))}) is empty or missing"
        if column.role == "prompt" and {"instruction", "input"} <= set(self.names):
            return r'no prompt in any usual column; set task.prompt_template = "{instruction}\n\n{input}"'
        usual = ", ".join(name for rank in USUAL[column.role] for name in rank)
        return (
            f"no {column.role} in any usual column ({usual}); "
            f"set task.{column.role}_column to one of {', '.join(map(repr, self.names[:20]))}"
        )
