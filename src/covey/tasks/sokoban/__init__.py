"""Sokoban: push every box onto a target."""

import functools
import itertools
import random
from typing import Annotated

from pydantic import Field

from covey.errors import InputError, RunError
from covey.tasks.base import Split
from covey.tasks.moves.game import cell, distinct_maps
from covey.tasks.moves.grid import MOVES, GridEnvironment, GridGame
from covey.tasks.sokoban.generator import draw_level
from covey.tasks.sokoban.level import Level, State
from covey.tasks.sokoban.solver import Solver
from covey.tasks.tables import located
from covey.textfile import read_text
from covey.types import Problem, Row

HELD_OUT = 250
_RULES = (
    "You are P. Push each box B onto a target T. You cannot pull a box, push two, or enter a wall W. "
    "X is a box on a target, and Q is you on one."
)
_STEP, _PLACED, _SOLVED = -0.1, 1.0, 10.0


class Sokoban(GridGame):
    """Generated Sokoban levels, or Boxoban's: push the boxes onto the targets over several turns."""

    size: Annotated[int, Field(ge=5, le=12)] = 6
    """Cells along a side, with the outer walls."""
    boxes: Annotated[int, Field(ge=1, le=4)] = 1
    """More boxes need a higher `max_actions`."""
    shaped: bool = True
    """False gives 1 for solving the level and nothing else."""
    train_size: Annotated[int, Field(ge=1, le=100_000)] = 2000
    """Training levels."""

    def rows(self, split: Split) -> list[Row]:
        return distinct_maps(self._draw, split, self.train_size if split == "train" else HELD_OUT)

    def read_file(self, path: str, split: Split) -> list[Row] | None:
        if not path.lower().removesuffix(".gz").endswith((".txt", ".xsb", ".sok")):
            return None
        text = read_text(path)
        if text.lstrip().startswith(("{", "[")):
            return None
        rows: list[Row] = []
        for is_level, numbered in itertools.groupby(enumerate(text.split("\n"), 1), lambda line: _is_row(line[1])):
            numbers, lines = zip(*numbered, strict=True)
            if is_level:
                with located(f"{path}:{numbers[0]}"):
                    rows.append({"map": str(self._checked(Level.read(lines)))})
        return rows

    def convert(self, row: Row) -> Row:
        level = self._checked(Level.read(cell(row, "map")))
        return {"prompt": self.grid_opening(_RULES, level.picture(level.start)), "map": str(level)}

    def environment(self, problem: Problem, seed: int) -> "SokobanEnv":
        return SokobanEnv(self, problem, seed)

    def _checked(self, level: Level) -> Level:
        """Refuse what is plainly out of reach. To solve every level would take too long."""
        if (pushes := Solver(level.room).least_pushes(level.start.boxes)) is None:
            raise InputError("the map has a box that can never reach a target")
        if pushes > self.max_actions:
            raise InputError(
                f"the level takes at least {pushes} moves, and task.max_actions is {self.max_actions}; "
                "120 suits Boxoban's levels"
            )
        return level

    def _draw(self, rng: random.Random, split: Split) -> str | None:
        level = draw_level(rng, split, self.size, self.boxes, self.max_actions)
        return None if level is None else str(level)


class SokobanEnv(GridEnvironment):
    def __init__(self, task: Sokoban, problem: Problem, seed: int) -> None:
        super().__init__(task, problem, seed)
        self.level = Level.read(problem.columns["map"])
        self.state = self.level.start
        self._shaped = task.shaped
        self._plans: dict[State, list[int]] = {}

    def move(self, move: int) -> float:
        placed = self._placed()
        self.state = self.level.room.after(self.state, move)
        solved = float(bool(self.outcome()))
        return _STEP + _PLACED * (self._placed() - placed) + _SOLVED * solved if self._shaped else solved

    def outcome(self) -> bool | None:
        return self.state.boxes == self.level.room.targets or None

    def picture(self) -> str:
        return "Solved." if self.outcome() else self.level.picture(self.state)

    def expert(self) -> str:
        if self.state not in self._plans:
            self._plan()
        if not (plan := self._plans[self.state]):
            return self.game.reply(MOVES[:1], "No move can help.")
        moves = [MOVES[move] for move in plan[: self.game.actions_per_turn]]
        return self.game.reply(moves, f"Moves to go: {len(plan)}.")

    def _plan(self) -> None:
        try:
            moves = self._solver.solve(self.state) or []
        except RunError as error:
            raise RunError(f"{self.problem.id}: {error}") from None
        for done, state in enumerate(itertools.accumulate(moves, self.level.room.after, initial=self.state)):
            self._plans[state] = moves[done:]

    @functools.cached_property
    def _solver(self) -> Solver:
        return Solver(self.level.room)

    def _placed(self) -> int:
        return (self.state.boxes & self.level.room.targets).bit_count()


def _is_row(line: str) -> bool:
    """Any other line, such as Boxoban's `; 17` or a title, stands between levels."""
    return line.lstrip(" \t-_").startswith(("#", "*"))
