"""Generated sums, small enough for a small model to learn in minutes."""

import operator
import random
import zlib
from collections.abc import Iterable
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from covey.tasks.base import Split, Task
from covey.types import Row


def as_list(setting: Any) -> Any:
    """Let a setting that takes a list be given one value."""
    return [setting] if isinstance(setting, str | int) else setting


Operator = Literal["+", "-", "*", "/"]
Operators = Annotated[tuple[Operator, ...], BeforeValidator(as_list), Field(min_length=1)]

OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.floordiv}
_HELD_OUT_TENTHS: tuple[Split, ...] = ("test", "test", "validation")
_MAX_PAIRS = 20_000


class Arithmetic(Task):
    """Generated questions such as "What is 47 + 38?"."""

    digits: Annotated[int, Field(ge=1, le=18)] = 2
    """Of each operand; in a division, of the divisor and the quotient."""
    operators: Operators = ("+",)
    """A division always comes out even."""

    def rows(self, split: Split) -> list[Row]:
        pairs = [pair for pair in self._pairs() if split_of(pair) == split]
        rows = [_row(left, sign, right) for left, right in pairs for sign in dict.fromkeys(self.operators)]
        random.Random(0).shuffle(rows)
        return rows

    def _pairs(self) -> Iterable[tuple[int, int]]:
        operands = range(10 ** (self.digits - 1), 10**self.digits)
        if len(operands) ** 2 <= _MAX_PAIRS:
            return [(left, right) for left in operands for right in operands]
        draw = random.Random(0).choice
        return dict.fromkeys((draw(operands), draw(operands)) for _ in range(_MAX_PAIRS))


def split_of(operands: Iterable[int]) -> Split:
    """By the operands in any order, so that training on 47 + 38 gives away no test problem 38 + 47."""
    tenth = zlib.crc32(" ".join(map(str, sorted(operands))).encode()) % 10
    return _HELD_OUT_TENTHS[tenth] if tenth < len(_HELD_OUT_TENTHS) else "train"


def _row(left: int, sign: Operator, right: int) -> Row:
    if sign == "/":
        left *= right
    return {"prompt": f"What is {left} {sign} {right}?", "answer": str(OPERATIONS[sign](left, right))}
