"""Tuning on the validation split of steps-to-one, for the studies' scripts.

tuning.py rows SPARE_STEPS    prints the validation puzzles as JSON lines
tuning.py best KEY RUN...     prints KEY=VALUE for the run with the best score
"""

import json
import sys
from pathlib import Path
from typing import Any

import covey
from covey.config.comparing import flatten
from covey.tasks.builtin.steps_to_one import StepsToOne

SIDE_WEIGHT = 0.25


def score(line: dict[str, Any]) -> float:
    """Return an evaluation's accuracy, plus a fixed share of its length and format rewards if it has them."""
    return line["avg"] + SIDE_WEIGHT * sum(line["rewards"].get(name, 0) for name in ("length", "format"))


def main(command: str, argument: str, *folders: str) -> None:
    if command == "rows":
        print(*map(json.dumps, StepsToOne(spare_steps=int(argument)).rows("validation")), sep="\n")
    else:
        best = max((covey.load_run(Path(folder)) for folder in folders), key=lambda run: score(run.evals[-1]))
        print(f"{argument}={flatten(best.config)[argument]}")


if __name__ == "__main__":
    main(*sys.argv[1:])
