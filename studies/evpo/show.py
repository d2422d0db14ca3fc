"""Print the EVPO study's tables, and draw its figure."""

import sys
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import showing
from showing import Arm

import covey

NAMES = {"grpo": "GRPO", "gae+whiten=false": "PPO", "evpo": "EVPO, by group", "evpo+batch": "EVPO, by batch"}
TASKS = {"frozenlake": "FrozenLake", "arithmetic": "arithmetic"}
SWEEPS = ("noise-ppo", "noise-evpo", "threshold")
SMOOTHING = 5


def is_gated(arm: Arm) -> bool:
    return "critic/gate" in covey.load_run(arm["runs"][0]).metrics[0]


def gate_share(arm: Arm, steps: slice) -> str:
    return f"{100 * showing.in_training(arm, 'critic/gate')[1][:, steps].mean():.0f}" if is_gated(arm) else ""


def result_rows(out: Path, task: str) -> list[list[str]]:
    arms = showing.arms_of(out / task)
    against_ppo = {arm["name"]: arm for arm in showing.arms_of(out / f"{task}-against-ppo")[1:]}
    before = [f"**{TASKS[task]}**", "before training", "", showing.level(arms[0], "accuracy", "before"), "", "", ""]
    return [before] + [
        [
            "",
            NAMES[arm["name"]],
            showing.rate(arm),
            showing.against_baseline(arm, "accuracy"),
            showing.difference(against_ppo[arm["name"]], "accuracy") if is_gated(arm) else "",
            gate_share(arm, slice(10)),
            gate_share(arm, slice(-10, None)),
        ]
        for arm in arms
    ]


def held_out_row(task: str, arm: Arm) -> list[str]:
    """Each seed's share of cases, then the mean and interval over seeds."""
    cases = np.nan_to_num(showing.in_training(arm, "critic/held_out_cases")[1])
    right, critic_better = (
        np.nansum(showing.in_training(arm, f"critic/held_out_{key}")[1] * cases, axis=1) / cases.sum(1)
        for key in ("right", "critic_better")
    )
    shares = [showing.mean_of_seeds(100 * share) for share in (right, critic_better, 1 - critic_better)]
    return [TASKS[task], NAMES[arm["name"]], f"{cases.sum():,.0f}", *shares]


def sweep_row(arm: Arm, quiet_steps: int) -> list[str]:
    config = covey.load_run(arm["runs"][0]).config
    threshold = f"{config['algorithm']['advantage']['threshold']:g}".replace("-", "−") if is_gated(arm) else ""
    return [
        "EVPO" if is_gated(arm) else "PPO",
        f"{config['critic']['noise']:g}",
        threshold,
        showing.against_baseline(arm, "accuracy"),
        gate_share(arm, slice(quiet_steps, None)),
    ]


def smoothed(arm: Arm, key: str) -> tuple[range, np.ndarray]:
    steps, values = showing.in_training(arm, key)
    return steps[SMOOTHING - 1 :: SMOOTHING], np.nanmean(values.reshape(len(values), -1, SMOOTHING), axis=2)


def draw(out: Path) -> None:
    figure, grid = plt.subplots(len(TASKS), 3, figsize=(11, 5.5), layout="constrained")
    for (accuracy, explained, gate), (task, title) in zip(grid, TASKS.items(), strict=True):
        for arm, colour in zip(showing.arms_of(out / task), showing.COLOURS, strict=True):
            label = NAMES[arm["name"]]
            showing.draw(accuracy, *smoothed(arm, "accuracy"), label, colour)
            if is_gated(arm):
                showing.draw(explained, *smoothed(arm, "critic/explained_variance"), label, colour)
                showing.draw(gate, *smoothed(arm, "critic/gate"), label, colour)
        explained.axhline(0, color="black", linewidth=0.6)
        accuracy.set(title=f"{title}: accuracy in training", xlabel="step")
        explained.set(title="explained variance, as the gate sees it", xlabel="step")
        gate.set(title="share of groups that use the critic", xlabel="step", ylim=(0, 1.02))
    grid[1, 0].legend(frameon=False, fontsize=8, loc="lower right")
    showing.save(figure, "evpo")


def main(out: Path) -> None:
    headings = ["task", "advantage", "rate", "accuracy", "against PPO", "gate, first 10 steps", "gate, last 10"]
    showing.print_table(headings, [row for task in TASKS for row in result_rows(out, task)])
    showing.print_table(
        ["task", "gate", "cases", "the gate is right", "always the critic", "always the mean"],
        [held_out_row(task, arm) for task in TASKS for arm in showing.arms_of(out / task) if is_gated(arm)],
    )
    noisy = covey.load_run(showing.arms_of(out / "noise-ppo")[-1]["runs"][0])
    quiet_steps = noisy.config["critic"]["noise_from_step"] - 1
    showing.print_table(
        ["method", "noise", "threshold", "accuracy", f"gate after step {quiet_steps}"],
        [sweep_row(arm, quiet_steps) for sweep in SWEEPS for arm in showing.arms_of(out / sweep)],
    )
    _, gated = showing.arms_of(out / "noise-against-ppo")
    print(f"At a noise of 1, EVPO against PPO: {showing.difference(gated, 'accuracy')}\n")
    draw(out)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
