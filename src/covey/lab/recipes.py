"""For each lab task: the model's size, its warm start, and the config that trains it on."""

import random
import tomllib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from importlib import resources
from typing import Any

from covey.lab import writers
from covey.types import Row


@dataclass(frozen=True, kw_only=True)
class LabSpec:
    task: str
    write: Callable[[Row, random.Random], Iterable[Row]]
    width: int
    layers: int
    steps: int
    """Of the warm start: few enough that the model is often wrong."""
    examples: int
    """A step."""

    @property
    def run_toml(self) -> str:
        return (resources.files("covey.lab") / f"{self.task}.toml").read_text(encoding="utf-8")

    def warm_start(self) -> dict[str, Any]:
        table = tomllib.loads(self.run_toml)
        return table | {
            "rollout": table["rollout"] | {"prompts": self.examples},
            "train": {
                "steps": self.steps,
                "learning_rate": 4e-3,
                "schedule": "linear",
                "warmup_steps": 30,
                "adam_betas": [0.9, 0.98],
                "weight_decay": 0.1,
                "save_every": 250,
                "keep_checkpoints": 1,
            },
            "eval": table["eval"] | {"every": 250, "samples": 4},
        }


RECIPES = {
    recipe.task: recipe
    for recipe in (
        LabSpec(task="countdown", write=writers.countdown, width=64, layers=3, steps=1000, examples=64),
        LabSpec(task="arithmetic", write=writers.arithmetic, width=64, layers=3, steps=500, examples=32),
        LabSpec(task="tool-calls", write=writers.tool_calls, width=64, layers=3, steps=380, examples=16),
        LabSpec(task="frozenlake", write=writers.frozenlake, width=64, layers=3, steps=500, examples=32),
        LabSpec(task="sokoban", write=writers.sokoban, width=64, layers=3, steps=500, examples=32),
        LabSpec(task="webshop", write=writers.webshop, width=64, layers=3, steps=500, examples=16),
    )
}
