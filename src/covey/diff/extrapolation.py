"""Extrapolation: γ and τ picked on a validation split, and what they give on a test set."""

from collections.abc import Sequence
from dataclasses import dataclass

from covey.diff import points
from covey.diff.points import Line
from covey.display.results import estimate
from covey.run.evaluations import is_rate

TUNED, REPLACED, COOLED, EXTRAPOLATED = "tuned", "replacement only (γ = 0)", "tuned, cooled", "extrapolation"


def pick(grid: Sequence[Line]) -> Line:
    """The best by the mean. A tie goes to the lesser γ, and then to the gate that fires less."""
    return max(grid, key=lambda line: (line["avg"], -line["guide"]["gamma"], -line["guide"]["tau"]))


@dataclass(frozen=True, kw_only=True)
class Extrapolation:
    grid: Sequence[Line]
    """On the validation split."""
    arms: Sequence[Line]
    """On one test set."""

    def arm(self, name: str) -> Line | None:
        return next((line for line in self.arms if line["arm"] == name), None)

    def against(self, name: str, k: int | None = None) -> points.Gap | None:
        """Extrapolation less another arm."""
        other, own = self.arm(name), self.arm(EXTRAPOLATED)
        return points.gap(other, own, k) if other and own else None

    @property
    def sign(self) -> int:
        found = self.against(TUNED)
        return found.sign if found else 0

    def verdict(self) -> str:
        first = self.arms[0]
        call = ["not detectably different from", "better than", "worse than"][self.sign]
        unit = ", in points" if is_rate(first) else ""
        gap = points.signed(self.against(TUNED), first)
        text = f"Extrapolation is {call} the tuned model: {gap} on {points.measure_name(first)}{unit}."
        if (k := points.pass_k(first)) and (passing := self.against(TUNED, k)) and passing.sign < 0:
            text += f" Pass@{k} falls: {points.signed(passing, first)}."
        return text + points.failures(self.arms)

    def notes(self) -> list[str]:
        guide = pick(self.grid)["guide"]
        notes = [f"Picked on the validation split: eval.guide.gamma={guide['gamma']:g} eval.guide.tau={guide['tau']:g}"]
        for key, letter in (("gamma", "γ"), ("tau", "τ")):
            tried = {line["guide"][key] for line in self.grid}
            if len(tried) > 2 and guide[key] in (min(tried), max(tried)):
                notes.append(f"That {letter} is at the edge of those tried; --{key} sets them.")
        if found := self.against(REPLACED):
            notes.append(f"What γ adds to the gate alone: {points.signed(found, self.arms[0])}.")
        if found := self.against(COOLED):
            notes.append(
                f"Extrapolating also sharpens, so the cooled arm is the tuned model alone at its temperature over "
                f"1 + γ. Extrapolation against that: {points.signed(found, self.arms[0])}."
            )
        return notes

    def grid_table(self) -> list[list[str]]:
        picked = pick(self.grid)
        return [["γ on validation", "τ", "fired", "changed", points.measure_name(picked), ""]] + [
            [
                *(f"{line['guide'][key]:g}" for key in ("gamma", "tau")),
                *points.fractions(line),
                estimate(line),
                "picked" * (line is picked),
            ]
            for line in self.grid
        ]

    def arms_table(self) -> list[list[str]]:
        tuned = self.arms[0]
        measures: dict[int | None, str] = {None: points.measure_name(tuned)}
        measures |= {k: f"Pass@{k}"} if (k := points.pass_k(tuned)) else {}
        headings = [text for name in measures.values() for text in (name, "against tuned")]
        rows = [[tuned["set"], *headings, "fired", "changed", "length"]]
        for line in self.arms:
            gaps = {k: None if line is tuned else points.gap(tuned, line, k) for k in measures}
            cells = [text for k in measures for text in (estimate(line, k), points.signed(gaps[k], line))]
            rows.append([line["arm"], *cells, *points.fractions(line), f"{line['length']:.1f}"])
        return rows
