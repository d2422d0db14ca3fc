"""Print the recall study's tables."""

import json
import sys
from pathlib import Path
from typing import Any

import numpy as np
import showing

import covey
from covey.compare.statistics import paired_difference
from covey.recall.figures import Figures, accuracy_change

ARMS = {"all": "all five", "no-recall": "without `policy-recall`", "no-penalty": "without `hallucination`"}


def share(estimate: Figures | None) -> str:
    if estimate is None:
        return "none cited"
    low, high = estimate["interval"]
    return f"{100 * estimate['avg']:.1f} ({100 * low:.0f} to {100 * high:.0f})"


def change(mean: float, interval: Any) -> str:
    return f"{100 * mean:+.1f} ({100 * interval[0]:+.1f} to {100 * interval[1]:+.1f})".replace("-", "−")


def words(model: Figures) -> float:
    return model["input_words"] + model["output_words"]


def print_models(recall: Figures, in_prompt: Figures) -> None:
    ours, theirs = recall["models"], in_prompt["models"]
    models = [("base", ours["base"]), ("base", ours["base-with-policy"])]
    models += [
        (label, arm[name]) for name, label in (("warm-start",) * 2, ("rl", "after RL")) for arm in (ours, theirs)
    ]
    shares = ["accuracy", "precision", "recall", "invented"]
    showing.print_table(
        ["model", "policy in the prompt", *shares, "words in + out", "tokens in + out", "latency"],
        (
            [
                label,
                "yes" if model["policy_in_prompt"] else "no",
                *(share(model[name]) for name in shares),
                *(f"{model[f'input_{unit}']:.0f} + {model[f'output_{unit}']:.0f}" for unit in ("words", "tokens")),
                f"{model['latency']:.1f} s",
            ]
            for label, model in models
        ),
    )
    differences = {f"recall less in-prompt, {name}": (theirs[name], ours[name]) for name in ("warm-start", "rl")}
    differences["RL less warm start, recall"] = (ours["warm-start"], ours["rl"])
    differences["RL less warm start, in-prompt"] = (theirs["warm-start"], theirs["rl"])
    for label, pair in differences.items():
        if found := accuracy_change(*pair):
            print(f"{label}: {change(found['avg'], found['interval'])}")
    common = recall["most_common_action"]
    print(f"fewer words: {1 - words(ours['rl']) / words(theirs['rl']):.1%}")
    print(f"always {common['action']}: {share(common['accuracy'])}\n")


def print_ablations(folder: Path, warm_start: Figures) -> None:
    """An arm's differences are from the arm with all the rewards, and that one's accuracy from the warm start."""
    runs = {arm: [file.parent for file in sorted(folder.glob(f"{arm}/seed-*/test.json"))] for arm in ARMS}
    tests = {arm: [json.loads((run / "test.json").read_text()) for run in own] for arm, own in runs.items() if own}
    names = ["action", "policy-recall", "hallucination"]
    scores = {
        arm: {name: np.array([test["by_problem"]["rewards"][name] for test in own]) for name in names}
        for arm, own in tests.items()
    }
    rows = []
    for arm, own in scores.items():
        cells = [f"{100 * own[name].mean():.1f}".replace("-", "−") for name in names]
        for place, name in enumerate(names if arm != "all" else ()):
            found = paired_difference(own[name], scores["all"][name], comparisons=len(scores) - 1)
            cells[place] += f", {change(found.mean, found.interval)}"
        by_seed = ", ".join(f"{100 * accuracy:.1f}" for accuracy in own["action"].mean(1))
        sampled = [line["reward/hallucination"] for run in runs[arm] for line in covey.load_run(run).metrics]
        rows.append([ARMS[arm], by_seed, *cells, f"{100 * np.mean(sampled):.1f}".replace("-", "−")])
    showing.print_table(["rewards", "accuracy by seed", "accuracy", *names[1:], "hallucination in training"], rows)
    gain = paired_difference(scores["all"]["action"], np.array([list(warm_start["scores"].values())]))
    print(f"all five less the warm start: {change(gain.mean, gain.interval)}")


if __name__ == "__main__":
    out = Path(sys.argv[1])
    arms = [json.loads((out / name / "evaluation.json").read_text()) for name in ("recall", "in-prompt")]
    print_models(*arms)
    if (out / "ablations").is_dir():
        print_ablations(out / "ablations", arms[0]["models"]["warm-start"])
