"""Generated problems with independent parts, for methods that fork."""

import random
from typing import Annotated

from pydantic import Field

from covey.tasks.base import Split, Task
from covey.tasks.builtin.games import split_for
from covey.types import Row

PROMPT = (
    "Replace x with (3x + 7) mod 100, {steps} times in a row, starting from each of these numbers: {starts}. Write the "
    "results side by side with two digits each, as one number in <answer> tags."
)
_DRAWS = 10_000


class Chains(Task):
    """Generated problems with independent parts: iterate one map from several numbers."""

    parts: Annotated[int, Field(ge=2, le=9)] = 3
    """The number of independent chains per problem."""
    steps: Annotated[int, Field(ge=1, le=19)] = 6
    """The number of steps per chain."""
    preamble: bool = True
    """Whether the prompt explains the task. If false, it holds only the numbers."""

    def rows(self, split: Split) -> list[Row]:
        rng = random.Random(0)
        drawn = dict.fromkeys(tuple(f"{rng.randrange(100):02}" for _ in range(self.parts)) for _ in range(_DRAWS))
        return [self._row(starts) for starts in drawn if split_for(" ".join(sorted(starts))) == split]

    def _row(self, starts: tuple[str, ...]) -> Row:
        prompt = PROMPT.format(steps=self.steps, starts=", ".join(starts)) if self.preamble else " ".join(starts)
        answer = "".join(chain(start, self.steps)[-1] for start in starts)
        return {"prompt": prompt, "answer": answer, "starts": list(starts), "steps": self.steps}


def chain(start: str, steps: int) -> list[str]:
    """Return the value after each step, with two digits."""
    values = [int(start)]
    for _ in range(steps):
        values.append((3 * values[-1] + 7) % 100)
    return [f"{value:02}" for value in values[1:]]
