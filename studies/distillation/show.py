"""Prints the study's tables, from the results that study.py saved."""

import json
import sys
from pathlib import Path

import numpy as np
from showing import print_table

from covey.run.statistics import mean_interval, proportion_interval

NAMES = {"grpo": "GRPO", "distill": "distillation"}
MEASURES = {"sampled": (100, ".1f"), "greedy": (100, ".1f"), "kl": (1, ".3f")}
UNBOUNDED = (-np.inf, np.inf)


def cell(measure: str, mean: float, interval: tuple[float, float], sign: str = "") -> str:
    scale, spec = MEASURES[measure]
    mean, low, high = (f"{scale * value:{sign}{spec}}".replace("-", "−") for value in (mean, *interval))
    return f"{mean} ({low} to {high})"


def level(measure: str, scores: list[float] | None) -> str:
    if scores is None:
        return ""
    interval = mean_interval(scores, UNBOUNDED) if measure == "kl" else proportion_interval(scores, 1)
    return cell(measure, np.mean(scores), interval)


def difference(measure: str, runs: list[dict], baselines: list[dict]) -> str:
    """The mean over seeds, with an interval over problems alone."""
    ours, theirs = (np.mean([run[measure] for run in side], 0) for side in (runs, baselines))
    return cell(measure, np.mean(ours - theirs), mean_interval((ours - theirs).tolist(), UNBOUNDED), "+")


def main(out: Path) -> None:
    def read(pattern: str) -> list[dict]:
        return [json.loads(file.read_text()) for file in sorted(out.glob(f"{pattern}.json"))]

    [student], [teacher] = read("student"), read("teacher")
    runs = {arm: read(f"{arm}-*") for arm in NAMES}
    rows = [
        [name, "", "", *(level(m, r[m]) for m in MEASURES)] for name, r in (("teacher", teacher), ("student", student))
    ]
    for arm, own in runs.items():
        for seed, run in enumerate(own):
            steps = str(len(run["training"]["seconds"]))
            rows.append([f"{NAMES[arm]}, seed {seed}", run["rate"], steps, *(level(m, run[m]) for m in MEASURES)])
    for name, ours, theirs in (
        ("distillation − student", runs["distill"], [student]),
        ("GRPO − student", runs["grpo"], [student]),
        ("distillation − GRPO", runs["distill"], runs["grpo"]),
    ):
        rows.append([name, "", "", *(difference(m, ours, theirs) for m in MEASURES)])
    print_table(["", "learning rate", "steps", "sampled accuracy", "greedy accuracy", "KL to the teacher"], rows)

    tuning = {arm: sorted(read(f"tune-{arm}-*"), key=lambda run: float(run["rate"])) for arm in NAMES}
    rows = [[NAMES[arm], *(f"{100 * run['validation']:.1f}" for run in own)] for arm, own in tuning.items()]
    print_table(["validation accuracy", *(run["rate"] for run in tuning["grpo"])], rows)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
