"""Print the table of asynchronous against synchronous training."""

import sys
from pathlib import Path

import showing
from showing import Arm

import covey

HEADINGS = ["arm", "accuracy", "Pass@8", "mean staleness", "oldest token", "`sampler_gap`", "capped weights"]


def row(arm: Arm) -> list[str]:
    limit = covey.load_run(arm["runs"][0]).config["rollout"]["max_staleness"]
    cells = [f"`{arm['name']}`", showing.against_baseline(arm, "accuracy"), showing.against_baseline(arm, "pass@8")]
    if not limit:
        return [*cells, "0", "0", "", ""]
    keys = ("staleness", "staleness/max", "sampler_gap", "sampler_capped")
    mean, oldest, gap, capped = (showing.in_training(arm, key)[1] for key in keys)
    return [*cells, f"{mean.mean():.1f}", f"{oldest.max():.0f}", f"{gap.mean():.3f}", f"{capped.mean():.2%}"]


def main(out: Path) -> None:
    arms = showing.arms_of(out / "countdown")
    before = [showing.level(arms[0], measure, "before") for measure in ("accuracy", "pass@8")]
    showing.print_table(HEADINGS, [["before training", *before, "", "", "", ""], *map(row, arms)])


if __name__ == "__main__":
    main(Path(sys.argv[1]))
