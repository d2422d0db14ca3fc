"""Print each run's success before and after training, and how much variance its critic explained."""

import sys
from pathlib import Path

import showing

import covey

RUNS = ("sokoban", "webshop", "smollm")


def row(folder: Path) -> list[str]:
    """The variances are summed over the second half of the steps, since a mean of ratios is ruled by its outliers."""
    run, success = covey.load_run(folder), ["", "", ""]
    late = run.metrics[len(run.metrics) // 2 :]
    left, total = (sum(line[f"critic/{key}"] for line in late) for key in ("variance", "variance_mean_baseline"))
    if run.evals:
        before, after = run.evals[0], run.evals[-1]
        gain, low, high = (100 * x for x in (after["change"]["avg"], *after["change"]["interval"]))
        success = [f"{100 * before['avg']:.1f}", f"{100 * after['avg']:.1f}", f"{gain:+.1f} ({low:.1f} to {high:.1f})"]
    return [folder.name, *success, f"{100 * (1 - left / total):.0f}"]


if __name__ == "__main__":
    folders = [folder for name in RUNS if (folder := Path(sys.argv[1]) / name).is_dir()]
    showing.print_table(["run", "before", "after", "gain", "explained variance"], map(row, folders))
