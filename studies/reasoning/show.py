"""Print what GRPO changed: accuracy by level, the kinds of error, and the moves that the model chooses."""

import re
import sys
from collections import Counter
from pathlib import Path
from typing import Any, get_args

import numpy as np
import showing

import covey
from covey.comparison.statistics import held_out
from covey.rewards.steps_to_one import Verdict, check_steps
from covey.run.statistics import UNIT_RANGE, pass_at
from covey.tasks.builtin.steps_to_one import BARE_PROMPT, StepsToOne

ROWS = StepsToOne().rows("test")
WELL_FORMED = re.compile(r"(\d\d [-+/]\d=\d{5}\n)*(<answer>(solved|stuck)</answer>|solved|stuck)")
HALVING = {"2 or 8": "28", "4 or 6": "46"}

Responses = list[tuple[dict[str, Any], str]]


def pass_rate(lines: list[dict[str, Any]], level: int | None, k: int) -> str:
    """Return Pass@k on one level or on all, with its 95% interval over seeds and problems."""
    outcomes = [
        [each for each, own in zip(by["outcomes"], by["difficulty"], strict=True) if level in (own, None)]
        for by in (line["by_problem"] for line in lines)
    ]
    scores = np.array([[pass_at(k, len(each), round(sum(each))) for each in seed] for seed in outcomes])
    found = held_out(scores, trained=lines[0]["step"] > 0, bounds=UNIT_RANGE, samples=lines[0]["samples"] // k)
    return "{:.1f} ({:.1f} to {:.1f})".format(*(100 * value for value in (found.mean, *found.interval)))


def respond(model: Any, **sampling: Any) -> Responses:
    groups = covey.generate(model, [BARE_PROMPT.format(**row) for row in ROWS], **sampling)
    return [(row, turn.text) for row, turns in zip(ROWS, groups, strict=True) for turn in turns]


def describe(responses: Responses) -> dict[str, float]:
    """Return the fraction of responses with each verdict and each form, and how often even numbers are halved."""
    verdicts = [check_steps(text, row["number"], row["limit"]) for row, text in responses]
    formed = np.array([WELL_FORMED.fullmatch(text) is not None for _, text in responses])
    solved, hard = np.array(verdicts) == "solved", np.array([row["level"] >= 11 for row, _ in responses])
    moves = Counter(
        pair for row, text in responses for pair in re.findall(r"(\d)\n\d\d (..)", f"{row['number']}\n{text}")
    )
    return {
        **{verdict: verdicts.count(verdict) / len(verdicts) for verdict in get_args(Verdict)},
        "well formed": formed.mean(),
        "solved, of the well formed": solved[formed].mean(),
        "solved, at levels 11 and 13": solved[hard].mean(),
        **{
            f"halves a number that ends in {name}": sum(moves[digit, "/2"] for digit in digits)
            / sum(count for (digit, _), count in moves.items() if digit in digits)
            for name, digits in HALVING.items()
        },
    }


def main(out: Path) -> None:
    arms = showing.arms_of(out / "grpo")
    showing.print_table(
        ["learning rate", "Pass@1 by seed", "Pass@1", "Pass@8"],
        [
            [
                showing.rate(arm),
                ", ".join(f"{100 * covey.load_run(run).evals[-1]['avg']:.1f}" for run in arm["runs"]),
                *(showing.against_baseline(arm, measure) for measure in ("accuracy", "pass@8")),
            ]
            for arm in arms
        ],
    )

    runs = [covey.load_run(run) for run in arms[0]["runs"]]
    before, after = [run.evals[0] for run in runs], [run.evals[-1] for run in runs]
    showing.print_table(
        ["level", "Pass@1 before", "Pass@1 after", "Pass@8 before", "Pass@8 after"],
        [
            [str(level or "all"), *(pass_rate(lines, level, k) for k in (1, 8) for lines in (before, after))]
            for level in (*StepsToOne().levels, None)
        ],
    )

    base = {key: runs[0].config[key] for key in ("model", "rollout", "engine")}
    columns = {
        "before": describe(respond(base, samples=3)),
        "before, greedy": describe(respond(base, temperature=0)),
        "after": describe([response for run in runs for response in respond(run)]),
    }
    showing.print_table(
        ["%", *columns],
        [[name, *(f"{100 * each[name]:.1f}" for each in columns.values())] for name in columns["after"]],
    )


if __name__ == "__main__":
    main(Path(sys.argv[1]))
