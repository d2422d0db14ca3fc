"""Print the Δlog p study's tables, and draw its figure."""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt
import showing

from covey.token_diff import analysis as points
from covey.token_diff.analysis import EXTRAPOLATED, Extrapolation, Replacement, pick

GATES = {"delta": "Δlog p", "entropy": "entropy", "kl": "KL", "random": "random"}
COLOURS = dict(zip(("random", "delta", "entropy", "kl"), showing.COLOURS, strict=True))
PAIRS = {"lab-0": "lab, seed 0", "lab-1": "lab, seed 1", "lab-2": "lab, seed 2", "quickstart": "quickstart"}
ARMS = {"weights=none": "**DAPO**", "low-probability": "reweighted", "ppl": "PPL", "dominate": "Dominate"}


def lines_of(path: Path) -> list[dict]:
    return [json.loads(line) for line in path.read_text().splitlines()]


def replacement(folder: Path) -> Replacement:
    order = {"base": 0, "tuned": 1}
    return Replacement.of(sorted(lines_of(folder / "replace.jsonl"), key=lambda line: order.get(line["arm"], 2)))


def extrapolation(folder: Path) -> Extrapolation:
    lines = lines_of(folder / "extrapolate.jsonl")
    grid, arms = ([line for line in lines if line["set"] == name] for name in ("validation", "test"))
    return Extrapolation(grid=grid, arms=arms)


def replacement_rows(name: str, sweep: Replacement) -> list[list[str]]:
    ends = f"{name}: {sweep.base['avg']:.1%} → {sweep.tuned['avg']:.1%}"
    return [[ends * (gate == "delta"), GATES[gate], *cells] for gate, *cells in sweep.needs_table()[1:]]


def extrapolation_rows(name: str, sweep: Extrapolation) -> list[list[str]]:
    guide, tuned = pick(sweep.grid)["guide"], sweep.arms[0]

    def cell(line: dict, k: int | None) -> str:
        level = 100 * (line["pass_at"][str(k)] if k else line["avg"])
        found = points.gap(tuned, line, k)
        gap = f"{100 * found.mean:+.1f} ± {100 * (found.interval[1] - found.mean):.1f}".replace("-", "−")
        return f"{level:.1f}" + ("" if line is tuned else f" (**{gap}**)" if found.sign else f" ({gap})")

    picked = f"γ = {guide['gamma']:g}, τ = {guide['tau']:g}".replace("-", "−")
    return [
        [
            name * (line is tuned),
            f"extrapolation, {picked}" if line["arm"] == EXTRAPOLATED else line["arm"],
            cell(line, None),
            cell(line, points.pass_k(tuned)),
            " / ".join(points.fractions(line)) if "fired" in line else "",
        ]
        for line in sweep.arms
    ]


def training_rows(arms: list[showing.Arm]) -> list[list[str]]:
    return [
        [
            ARMS.get(arm["name"], arm["name"].replace("top_p=", "top-p ")),
            *(showing.against_baseline(arm, measure) for measure in ("accuracy", "pass@8", "length")),
            f"{arm['training']['entropy']['mean']:.3f}",
        ]
        for arm in arms
    ]


def draw(axes: plt.Axes, sweep: Replacement, share: str) -> None:
    axes.axhline(100 * sweep.tuned["avg"], color="black", linewidth=0.8, linestyle=":", label="tuned")
    for gate, label in GATES.items():
        curve = sorted(sweep.curve(gate)[:-1], key=lambda line: line[share])
        x = [100 * line[share] for line in curve]
        axes.plot(x, [100 * line["avg"] for line in curve], "o-", color=COLOURS[gate], markersize=3, label=label)
        low, high = ([100 * line["interval"][end] for line in curve] for end in (0, 1))
        axes.fill_between(x, low, high, color=COLOURS[gate], alpha=0.1, linewidth=0)
    axes.set_xlabel({"fired": "positions fired, %", "changed": "tokens changed, %"}[share])


def main(out: Path) -> None:
    sweeps = {name: replacement(out / folder) for folder, name in PAIRS.items()}
    showing.print_table(
        ["pair: base → tuned", "gate", "positions fired", "tokens changed", "length"],
        [row for name, sweep in sweeps.items() for row in replacement_rows(name, sweep)],
    )
    showing.print_table(
        ["pair", "decoding", "Avg", "Pass", "fired / changed"],
        [row for folder, name in PAIRS.items() for row in extrapolation_rows(name, extrapolation(out / folder))],
    )
    weights, top_p = (training_rows(showing.arms_of(out / name)) for name in ("weights", "top-p"))
    showing.print_table(["training", "Avg@16", "Pass@8", "length", "entropy"], weights + top_p[1:])

    figure, panels = plt.subplots(1, 4, figsize=(13, 3.3), layout="constrained")
    shown = [(name, share) for name in (PAIRS["lab-0"], PAIRS["quickstart"]) for share in ("fired", "changed")]
    for axes, (name, share) in zip(panels, shown, strict=True):
        draw(axes, sweeps[name], share)
        axes.set_title(name)
    panels[0].set_ylabel("accuracy, %")
    panels[0].legend(frameon=False, fontsize=8)
    showing.save(figure, "directions")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
