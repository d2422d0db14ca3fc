"""Compare the `bfcl` reward with the leaderboard's own checker, on accepted answers and on mutations of them.

Usage, after `pip install --no-deps bfcl-eval`: python scripts/check_bfcl.py FOLDER, where FOLDER holds the four sets.
"""

import random
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest.mock import MagicMock

from covey.chat_format.tool_calls import ToolCall, read_calls, write_calls
from covey.rewards.bfcl import BfclReward as Reward
from covey.tasks.builtin.tool_calls import Bfcl as Task
from covey.types import Problem, Response, Row

SETS = ("simple_python", "multiple", "parallel", "parallel_multiple")
DRAWS = 20


def official_verdict(row: Row, calls: list[ToolCall], category: str) -> bool:
    # Its table of models would import every vendor's client, and is asked only whether to rename dotted functions.
    if "bfcl_eval.constants.model_config" not in sys.modules:
        models = sys.modules["bfcl_eval.constants.model_config"] = MagicMock()
        models.MODEL_CONFIG_MAPPING["any"].underscore_to_dot = False
    from bfcl_eval.constants.enums import Language
    from bfcl_eval.eval_checker.ast_eval.ast_checker import ast_checker

    output = [{call.name: call.parameters} for call in calls]
    try:
        return ast_checker(row["function"], output, row["ground_truth"], Language.PYTHON, category, "any")["valid"]
    except (AttributeError, TypeError):
        return False


def drawn(option: Any, rng: random.Random) -> Any:
    if isinstance(option, dict):
        chosen = {key: rng.choice(options) for key, options in option.items()}
        return {key: drawn(value, rng) for key, value in chosen.items() if value != ""}
    return [drawn(item, rng) for item in option] if isinstance(option, list) else option


def mutated(value: Any, rng: random.Random) -> Any:
    if isinstance(value, dict | list) and value and rng.random() < 0.8:
        key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
        changed = value.copy()
        changed[key] = mutated(value[key], rng)
        if rng.random() < 0.15:
            del changed[key]
        return changed
    if isinstance(value, str):
        return rng.choice([value.upper(), value.replace(" ", "_"), value + "x", "", [value]])
    if isinstance(value, int | float):
        return rng.choice([int(value), float(value), bool(value), str(value), value + 1, None])
    return {**value, "extra": 1} if isinstance(value, dict) else []


def candidates(row: Row, rng: random.Random) -> Iterator[list[ToolCall]]:
    for _ in range(DRAWS):
        calls = [
            ToolCall(name, drawn(options, rng)) for answer in row["ground_truth"] for name, options in answer.items()
        ]
        rng.shuffle(calls)
        yield calls
        yield [ToolCall(calls[0].name, mutated(calls[0].parameters, rng)), *calls[1:]]


def main() -> None:
    rng = random.Random(0)
    references: Counter[tuple[bool, bool]] = Counter()
    verdicts: Counter[tuple[bool, bool]] = Counter()
    for category in SETS:
        for row in Task().read(str(Path(sys.argv[1]) / f"BFCL_v4_{category}.json")) or ():
            problem = Problem(id=row["id"], prompt="", answer=Task().convert(row)["answer"], columns=row)
            distinct = {write_calls("", calls): calls for calls in candidates(row, rng)}
            trials = [(references, problem.answer, read_calls(problem.answer))]
            for tally, text, calls in trials + [(verdicts, text, calls) for text, calls in distinct.items()]:
                ours = Reward().score(Response(problem=problem, text=text)) == 1
                theirs = official_verdict(row, calls, category)
                tally[ours, theirs] += 1
                if ours != theirs:
                    print(f"{row['id']}: ours {ours}, theirs {theirs}: {calls}", file=sys.stderr)
    for name, tally in (("references", references), ("variants", verdicts)):
        print(
            f"{name}: {tally.total()}; both accept {tally[True, True]}, both reject {tally[False, False]}, "
            f"only Covey accepts {tally[True, False]}, only BFCL accepts {tally[False, True]}"
        )


if __name__ == "__main__":
    main()
