"""Print the table of the two SmolLM2 runs."""

import json
import sys
from pathlib import Path
from typing import Any

import showing

from covey.recall.evaluation import RecallMetrics, accuracy_change


def share(estimate: RecallMetrics | None) -> str:
    if estimate is None:
        return "none cited"
    low, high = estimate["interval"]
    return f"{100 * estimate['avg']:.1f} ({100 * low:.0f} to {100 * high:.0f})"


def change(mean: float, interval: Any) -> str:
    return f"{100 * mean:+.1f} ({100 * interval[0]:+.1f} to {100 * interval[1]:+.1f})".replace("-", "−")


def words(model: RecallMetrics) -> float:
    return model["input_words"] + model["output_words"]


def print_models(recall: RecallMetrics, in_prompt: RecallMetrics) -> None:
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
        if found := accuracy_change(*pair, {}):
            print(f"{label}: {change(found['avg'], found['interval'])}")
    common = recall["most_common_action"]
    print(f"fewer words: {1 - words(ours['rl']) / words(theirs['rl']):.1%}")
    print(f"always {common['action']}: {share(common['accuracy'])}\n")


if __name__ == "__main__":
    out = Path(sys.argv[1])
    arms = [json.loads((out / name / "evaluation.json").read_text()) for name in ("recall", "in-prompt")]
    print_models(*arms)
