"""Generate every reasoning-gym task, and grade its references, wrong answers and answers that hold code.

Usage: python scripts/check_reasoning_gym.py [TASK ...]. Prints a line for each task with something to report.
"""

import sys
import tempfile
from pathlib import Path

from reasoning_gym.factory import DATASETS

from covey.errors import InputError
from covey.rewards.reasoning_gym import ReasoningGymReward as Reward
from covey.rewards.reasoning_gym import open_dataset
from covey.types import Problem, Response

PROBLEMS = 20
JUNK = ("no idea", "nan", "[]", "{}", "[[]]", '{"a": 1}', "[1]", "-987654321", "9**9**9**9")


def score(row: dict, answer: str) -> float:
    problem = Problem(id="", prompt="", answer=row["answer"], columns=row)
    return Reward().score(Response(problem=problem, text=f"<answer>{answer}</answer>"))


def findings(name: str, canary: Path) -> list[str]:
    dataset = open_dataset(name, {})
    rows, scorer = [dataset[index] for index in range(PROBLEMS)], dataset.score_answer
    known = [row for row in rows if row["answer"] is not None]
    counts = {
        "have no reference": len(rows) - len(known),
        "references fail here": sum(score(row, row["answer"]) != 1 for row in known),
        "references fail the library's scorer": sum(scorer(row["answer"], row) != 1 for row in known),
        "pay for the question": sum(score(row, row["question"]) for row in rows),
    }
    for row in rows:
        score(row, f"open({str(canary)!r}, 'w')")
    for junk in JUNK:
        counts[f"pay for {junk}"] = sum(score(row, junk) for row in rows if row["answer"] != junk)
    found = [f"{count:.0f} of {len(rows)} {what}" for what, count in counts.items() if count]
    return [*found, "RAN THE ANSWER"] if canary.exists() else found


def main() -> None:
    names = sys.argv[1:] or sorted(DATASETS)
    clean = 0
    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            try:
                found = findings(name, Path(folder) / "canary")
            except InputError as error:
                found = [str(error)]
        if found:
            print(f"{name}: {'; '.join(found)}", flush=True)
        clean += not found
    print(f"{clean} of {len(names)} tasks have nothing to report")


if __name__ == "__main__":
    main()
