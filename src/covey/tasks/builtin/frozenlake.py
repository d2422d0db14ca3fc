"""FrozenLake: cross slippery ice to a goal without falling into a hole. The expert uses value iteration."""

import functools
import itertools
import random
from dataclasses import dataclass
from typing import Annotated, Any, Self

import numpy as np
from pydantic import Field

from covey.errors import InputError
from covey.tasks.base import Split
from covey.tasks.builtin.games import (
    MOVES,
    GridEnvironment,
    GridGame,
    column_value,
    distinct_maps,
    map_lines,
    render_grid,
    split_for,
)
from covey.types import Problem, Row

LARGEST = 16
_SHOWN = str.maketrans("SF", "__")

_HASTE = 1 - 1e-9
"""A discount on each move and turn, only large enough to prefer the quicker of two equally safe ways."""
_ROUNDING = 1e-13
HELD_OUT = 500


@dataclass(frozen=True)
class Lake:
    """A FrozenLake map."""

    cells: str
    """Row after row, in Gymnasium's letters: start, frozen, hole and goal. A position is an index into it."""
    width: int

    @classmethod
    def read(cls, given: Any) -> Self:
        lines = [line.upper() for line in map_lines(_unspaced(given), LARGEST)]
        cells = "".join(lines)
        if strange := set(cells) - set("SFHG"):
            raise InputError(f"the map contains {min(strange)!r}; use S (start), F (frozen), H (hole) and G (goal)")
        if any(len(line) != len(lines[0]) for line in lines):
            raise InputError(f"the map's rows differ in length: {[len(line) for line in lines]}")
        if cells.count("S") != 1 or "G" not in cells:
            raise InputError(f"the map needs one S and at least one G, not {cells.count('S')} and {cells.count('G')}")
        return cls(cells, len(lines[0]))

    def __str__(self) -> str:
        return "/".join([self.cells[start : start + self.width] for start in range(0, len(self.cells), self.width)])

    @property
    def start(self) -> int:
        return self.cells.index("S")

    def landing(self, position: int, move: int) -> int:
        """Return the position after a move that does not slip. Holes and the goal are absorbing."""
        if self.cells[position] in "HG":
            return position
        if move % 2:
            moved = position + (self.width if move == 1 else -self.width)
            return moved if 0 <= moved < len(self.cells) else position
        moved = position + move - 1
        return moved if moved // self.width == position // self.width else position

    def shortest_path(self) -> int | None:
        """Return the fewest moves from the start to a goal, or None if there is no path."""
        distances = {self.start: 0}
        queue = [self.start]
        for position in queue:
            for move in range(4):
                if (moved := self.landing(position, move)) not in distances:
                    distances[moved] = distances[position] + 1
                    if self.cells[moved] == "G":
                        return distances[moved]
                    queue.append(moved)
        return None

    def render(self, position: int) -> str:
        cells = list(self.cells.translate(_SHOWN))
        cells[position] = "P"
        return render_grid(cells, self.width)


def slips(move: int, slip: float) -> list[tuple[int, float]]:
    """Return the directions that a move can take, each with its probability."""
    return [(move, 1 - slip), ((move - 1) % 4, slip / 2), ((move + 1) % 4, slip / 2)]


def _unspaced(given: Any) -> Any:
    if isinstance(given, list | tuple):
        return [line.replace(" ", "") if isinstance(line, str) else line for line in given]
    return given.replace(" ", "") if isinstance(given, str) else given


class Planner:
    """Plans by value iteration. A turn's moves are chosen together, without seeing where the earlier ones end."""

    def __init__(self, lake: Lake, slip: float, actions_per_turn: int) -> None:
        self._per_turn = actions_per_turn
        self._goal = np.array([cell == "G" for cell in lake.cells])
        self._landings = np.array([[lake.landing(at, move) for at in range(len(lake.cells))] for move in range(4)])
        self._ways = np.array([[dict(slips(move, slip)).get(way, 0.0) for way in range(4)] for move in range(4)])
        self._plans = [plan for n in range(actions_per_turn) for plan in itertools.product(range(4), repeat=n + 1)]
        self._known: dict[tuple[int, int], np.ndarray] = {}

    def chances(self, turns: int, actions: int) -> np.ndarray:
        """Return, for each position, the probability of reaching the goal with optimal play."""
        turns, actions = min(turns, actions), min(actions, turns * self._per_turn)
        if not turns:
            return self._goal.astype(float)
        if (turns, actions) not in self._known:
            self._known[turns, actions] = self._chances_by_plan(turns, actions).max(axis=0)
        return self._known[turns, actions]

    def best(self, position: int, turns: int, actions: int) -> tuple[int, ...]:
        chances = self._chances_by_plan(turns, actions)[:, position]
        return self._plans[int(np.argmax(chances >= chances.max() - _ROUNDING))]

    def chance_after(self, plan: tuple[int, ...], position: int, turns: int, actions: int) -> float:
        """Return the probability of reaching the goal with these moves, and optimal play after them."""
        return float(self._chances_by_plan(turns, actions)[self._plans.index(plan), position])

    def _chances_by_plan(self, turns: int, actions: int) -> np.ndarray:
        """Return the probabilities of reaching the goal, with shape (plans, positions)."""
        tables = []
        for length in range(1, min(self._per_turn, actions) + 1):
            table = np.where(self._goal, 1.0, _HASTE * self.chances(turns - 1, actions - length))[None]
            for _ in range(length):
                earlier = np.einsum("mw,pwc->mpc", self._ways, table[:, self._landings])
                table = np.where(self._goal, 1.0, _HASTE * earlier.reshape(-1, len(self._goal)))
            tables.append(table)
        return np.concatenate(tables)


class FrozenLake(GridGame):
    """Generated frozen lakes: reach the goal over several turns, and avoid the holes."""

    # Tighter than for other grids, since the expert weighs every sequence of a turn's moves.
    actions_per_turn: Annotated[int, Field(ge=1, le=5)] = 2
    max_actions: Annotated[int, Field(ge=1, le=100)] = 10
    size: Annotated[int, Field(ge=3, le=LARGEST)] = 4
    """The number of cells per side."""
    ice: Annotated[float, Field(ge=0.3, le=1)] = 0.9
    """The probability that a cell is ice and not a hole."""
    slip: Annotated[float, Field(ge=0, lt=1)] = 0.2
    """The probability that a move goes sideways, half to each side. 0.6667 is Gymnasium's default."""
    train_size: Annotated[int, Field(ge=1, le=100_000)] = 4000
    """The number of training maps."""

    def rows(self, split: Split) -> list[Row]:
        return distinct_maps(self._draw, split, self.train_size if split == "train" else HELD_OUT)

    def convert(self, row: Row) -> Row:
        lake = Lake.read(column_value(row, "map"))
        if (distance := lake.shortest_path()) is None:
            raise InputError("the map has no path from S to G")
        if distance > self.max_actions:
            raise InputError(f"the goal is {distance} moves away, but task.max_actions is {self.max_actions}; raise it")
        rules = "You are P on a frozen lake. Reach G and avoid the holes H."
        rules += " A move may slip sideways." if self.slip else ""
        return {"prompt": self.grid_opening(rules, lake.render(lake.start)), "map": str(lake)}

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

    def render(self) -> str:
        if (won := self.outcome()) is None:
            return self.lake.render(self.position)
        return "You reached the goal." if won else "You fell into a hole."

    def score(self, reply: str) -> float:
        """Return the chance of reaching the goal after a reply, to two decimals, or -0.1 if the reply is invalid."""
        moves, invalid = self.moves_in(reply)
        plan, turns = tuple(moves[: self.actions_left]), self.max_turns - self.turns_taken
        return -0.1 if invalid else round(self._planner.chance_after(plan, self.position, turns, self.actions_left), 2)

    def expert(self) -> str:
        budget = max(self.max_turns - self.turns_taken, 1), max(self.actions_left, 1)
        if not self._planner.chances(*budget)[self.position]:
            budget = self.game.turns, self.game.max_actions  # out of reach, but still worth heading for
        moves = self._planner.best(self.position, *budget)
        cells = [divmod(at, self.lake.width) for at in (self.position, self.lake.cells.index("G"))]
        me, goal = (f"row {row + 1}, column {column + 1}" for row, column in cells)
        return self.game.reply([MOVES[move] for move in moves], f"I am at {me}. G is at {goal}.")

    @functools.cached_property
    def _planner(self) -> Planner:
        return Planner(self.lake, self._slip, self.game.actions_per_turn)
