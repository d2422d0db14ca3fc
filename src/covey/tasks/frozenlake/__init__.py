"""FrozenLake: cross slippery ice to a goal, without falling into a hole."""

import functools
import random
from typing import Annotated

from pydantic import Field

from covey.errors import InputError
from covey.tasks.base import Split
from covey.tasks.frozenlake.lake import LARGEST, Lake, slips
from covey.tasks.frozenlake.planner import Planner
from covey.tasks.moves.game import cell, distinct_maps, split_for
from covey.tasks.moves.grid import MOVES, GridEnvironment, GridGame
from covey.types import Problem, Row

HELD_OUT = 500


class FrozenLake(GridGame):
    """Generated frozen lakes: reach the goal over several turns, and avoid the holes."""

    # Tighter than for other grids, since the expert weighs every sequence of a turn's moves.
    actions_per_turn: Annotated[int, Field(ge=1, le=5)] = 2
    max_actions: Annotated[int, Field(ge=1, le=100)] = 10
    size: Annotated[int, Field(ge=3, le=LARGEST)] = 4
    """Cells along a side."""
    ice: Annotated[float, Field(ge=0.3, le=1)] = 0.9
    """The probability that a cell is no hole."""
    slip: Annotated[float, Field(ge=0, lt=1)] = 0.2
    """The probability that a move goes sideways, half to each side. 0.6667 is Gymnasium's default."""
    train_size: Annotated[int, Field(ge=1, le=100_000)] = 4000
    """Training maps."""

    def rows(self, split: Split) -> list[Row]:
        return distinct_maps(self._draw, split, self.train_size if split == "train" else HELD_OUT)

    def convert(self, row: Row) -> Row:
        lake = Lake.read(cell(row, "map"))
        if (distance := lake.shortest_path()) is None:
            raise InputError("the map has no path from S to G")
        if distance > self.max_actions:
            raise InputError(f"the goal is {distance} moves away, and task.max_actions is {self.max_actions}")
        rules = "You are P on a frozen lake. Reach G and avoid the holes H."
        rules += " A move may slip sideways." if self.slip else ""
        return {"prompt": self.grid_opening(rules, lake.picture(lake.start)), "map": str(lake)}

    def environment(self, problem: Problem, seed: int) -> "FrozenLakeEnv":
        return FrozenLakeEnv(self, problem, seed)

    def _draw(self, rng: random.Random, split: Split) -> str | None:
        cells = ["F" if rng.random() < self.ice else "H" for _ in range(self.size**2)]
        start, goal = int(rng.random() * len(cells)), int(rng.random() * len(cells))
        cells[start], cells[goal] = "S", "G"
        lake = Lake("".join(cells), self.size)
        if start == goal or split_for(lake.cells) != split:
            return None
        distance = lake.shortest_path()
        return str(lake) if distance is not None and distance <= self.max_actions else None


class FrozenLakeEnv(GridEnvironment):
    def __init__(self, task: FrozenLake, problem: Problem, seed: int) -> None:
        super().__init__(task, problem, seed)
        self.lake = Lake.read(problem.columns["map"])
        self.position = self.lake.start
        self._slip = task.slip

    def move(self, move: int) -> float:
        ways, weights = zip(*slips(move, self._slip), strict=True)
        self.position = self.lake.landing(self.position, self.random.choices(ways, weights)[0])
        return float(self.lake.cells[self.position] == "G")

    def outcome(self) -> bool | None:
        return {"G": True, "H": False}.get(self.lake.cells[self.position])

    def picture(self) -> str:
        if (won := self.outcome()) is None:
            return self.lake.picture(self.position)
        return "You reached the goal." if won else "You fell into a hole."

    def expert(self) -> str:
        budget = max(self.max_turns - self.turns_taken, 1), max(self.actions_left, 1)
        if not self._planner.chances(*budget)[self.position]:
            budget = self.game.turns, self.game.max_actions  # out of reach, but still worth heading for
        moves = self._planner.best(self.position, *budget)
        places = [divmod(at, self.lake.width) for at in (self.position, self.lake.cells.index("G"))]
        me, goal = (f"row {row + 1}, column {column + 1}" for row, column in places)
        return self.game.reply([MOVES[move] for move in moves], f"I am at {me}. G is at {goal}.")

    @functools.cached_property
    def _planner(self) -> Planner:
        return Planner(self.lake, self._slip, self.game.actions_per_turn)
