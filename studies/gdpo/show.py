"""Print the GDPO study's tables, and draw its figure."""

import sys
from dataclasses import asdict
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import showing
import tuning
from showing import Arm

import covey
from covey.comparison.statistics import paired_difference

METHODS = {"grpo": "GRPO", "gdpo": "GDPO", "dr-grpo": "GRPO, no std"}
MEASURES = ("accuracy", "short enough", "format kept", "score")
SETTINGS = ("advantage", "weights", "learning rate")
CURVES = {"accuracy": "accuracy in training", "reward/length": "short enough in training"}


def settings(arm: Arm) -> list[str]:
    config = covey.load_run(arm["runs"][0]).config
    weights = ", ".join(f"{reward['weight']:g}" for reward in config["rewards"][1:])
    return [METHODS[config["algorithm"]["advantage"]["name"]], weights, showing.rate(arm)]


def scores(arm: Arm, evaluation: int = -1) -> dict[str, np.ndarray]:
    """Return each measure in one evaluation, as [seeds, problems]."""
    rewards = [covey.load_run(run).evals[evaluation]["by_problem"]["rewards"] for run in arm["runs"]]
    right, short, tagged = (np.array([each[name] for each in rewards]) for name in ("steps-to-one", "length", "format"))
    return dict(zip(MEASURES, (right, short, tagged, right + tuning.SIDE_WEIGHT * (short + tagged)), strict=True))


def means(arm: Arm, evaluation: int = -1) -> list[str]:
    return [f"{100 * values.mean():.1f}" for values in scores(arm, evaluation).values()]


def by_seed(arm: Arm) -> str:
    return ", ".join(f"{100 * accuracy:.0f}" for accuracy in scores(arm)["accuracy"].mean(1))


def lead_row(gdpo: Arm, rival: Arm, rivals: int) -> list[str]:
    ours, theirs, seeds = scores(gdpo), scores(rival), len(rival["seeds"])
    gaps = [paired_difference(ours[measure][:seeds], theirs[measure], rivals) for measure in MEASURES]
    return [*settings(rival), *(showing.written(asdict(gap)) for gap in gaps), f"{100 * gaps[0].detectable:.1f}"]


def draw(arms: list[Arm]) -> None:
    figure, (*panels, trade_off) = plt.subplots(1, 3, figsize=(11, 3.6), layout="constrained")
    for arm, colour in zip(arms, showing.COLOURS, strict=True):
        for panel, (key, title) in zip(panels, CURVES.items(), strict=True):
            steps, values = showing.in_training(arm, key)
            panel.plot(steps, 100 * values.T, color=colour, linewidth=0.9, alpha=0.7)
            panel.set(title=f"{title}, %", xlabel="step", xticks=steps[4::5])
        accuracy, short, *_ = (100 * values.mean(1) for values in scores(arm).values())
        trade_off.plot(short, accuracy, "o", color=colour, markersize=4, label="{} ({})".format(*settings(arm)))
    trade_off.set(title="on the test", xlabel="short enough, %", ylabel="accuracy, %")
    figure.legend(loc="outside lower center", ncols=len(arms), frameon=False)
    showing.save(figure, "gdpo")


def main(out: Path) -> None:
    trials = [arm for folder in sorted(out.glob("tuning/*")) for arm in showing.arms_of(folder)]
    showing.print_table([*SETTINGS, *MEASURES], [[*settings(arm), *means(arm)] for arm in trials])

    grpo, gdpo, retuned_grpo, retuned_gdpo = showing.arms_of(out / "lab")
    lower_rate, [alone], [no_std] = (
        showing.arms_of(out / name) for name in ("lower-rate", "correctness-only", "no-std")
    )
    rivals = [grpo, retuned_grpo, *lower_rate, alone, no_std]
    rows = [[*settings(arm), *means(arm), by_seed(arm)] for arm in (gdpo, retuned_gdpo, *rivals)]
    before = ["before training", "", "", *means(gdpo, 0), ""]
    showing.print_table([*SETTINGS, *MEASURES, "accuracy by seed"], [before, *rows])
    rows = [lead_row(gdpo, rival, len(rivals)) for rival in rivals]
    showing.print_table([*SETTINGS, *MEASURES, "detectable gap"], rows)
    draw([grpo, gdpo, retuned_grpo, no_std])


if __name__ == "__main__":
    main(Path(sys.argv[1]))
