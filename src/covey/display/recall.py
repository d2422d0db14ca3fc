"""The table that ends `covey recall train`."""

import shlex
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from covey.display.text import aligned, one_line, printable

Figures = Mapping[str, Any]

_HEADINGS = {"base-with-policy": "base", "base": "base", "warm-start": "warm start", "rl": "after RL"}
_MOSTLY = 0.5


def _share(estimate: Figures | None) -> str:
    if estimate is None:
        return "-"
    low, high = estimate["interval"]
    return f"{estimate['avg']:.1%} ({100 * low:.0f}-{100 * high:.0f})"


def _score(model: Figures, measure: str) -> str:
    """Mark a score that includes truncated responses, and leave it out if they are half or more."""
    if model["truncated"] >= _MOSTLY:
        return "truncated"
    return _share(model[measure]) + ("*" if model["truncated"] and model[measure] else "")


_LINES: Mapping[str, Callable[[Figures], str]] = {
    "policy in the prompt": lambda model: "yes" if model["policy_in_prompt"] else "no",
    "action accuracy": lambda model: _score(model, "accuracy"),
    "rule precision": lambda model: _score(model, "precision"),
    "rule recall": lambda model: _score(model, "recall"),
    "invents a rule": lambda model: _score(model, "invented"),
    "words in + out": lambda model: f"{model['input_words']:.0f} + {model['output_words']:.0f}",
    "tokens in + out": lambda model: f"{model['input_tokens']:.0f} + {model['output_tokens']:.0f}",
    "cut off": lambda model: f"{model['truncated']:.1%}",
    "latency": lambda model: f"{model['latency']:.2f} s",
}


def describe_recall(table: Figures, out: Path) -> str:
    models, common, last = table["models"], table["most_common_action"], table["models"]["rl"]
    rows = [["", *(_HEADINGS[name] for name in models)]]
    rows += [[label, *map(cell, models.values())] for label, cell in _LINES.items()]
    if len({model["requests"] for model in models.values()}) > 1:  # some were dropped as too long
        rows.append(["requests", *(str(model["requests"]) for model in models.values())])
    text = [
        f"test: {last['requests']} requests, {last['samples']} sample{'s' * (last['samples'] > 1)} each; 95% intervals",
        *(f"  {line}" for line in aligned(rows)),
        f"The most common action, {one_line(common['action'])}, scores at most {_share(common['accuracy'])}.",
    ]
    if any(model["truncated"] for model in models.values()):
        text.append(
            "* Truncated responses count as wrong, and no score is shown where half or more were truncated. "
            "To allow longer ones, raise eval.max_new_tokens."
        )
    if gain := table["gain_from_rl"]:
        truncated = max(models["warm-start"]["truncated"], last["truncated"])
        low, high = (100 * end for end in gain["interval"])
        text.append(
            f"RL changed accuracy by {100 * gain['avg']:+.1f} points ({low:+.1f} to {high:+.1f}), paired by request."
            + "*" * bool(truncated)
        )
    folder = printable(shlex.quote(str(out / "rl")))
    return "\n".join([*text, f"The model is in {folder}/model; `covey export {folder} my-model` makes a plain copy."])
