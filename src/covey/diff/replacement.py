"""Selective replacement: how few tokens the tuned model has to take over for its gain to come back."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from covey.diff import points
from covey.diff.points import Line
from covey.diff.records import ScoredText
from covey.display.results import estimate
from covey.display.text import with_interval
from covey.engine.config import Gate
from covey.run.estimates import Interval, scores_with_failures_at, worst_score

RECOVERED = 0.9
"""Of the gain. A curve only nears the whole of it, so where it got there would be mostly noise."""
_RESAMPLES = 2000


def threshold(gate: Gate, rate: float, base_samples: Sequence[ScoredText]) -> float:
    """The τ at which the gate fires at this share of the base model's own tokens."""
    if gate == "random":
        return rate

    def values(measure: str) -> np.ndarray:
        return np.array([value for response in base_samples for value in getattr(response, measure)])

    if gate == "delta":
        return float(np.quantile(values("delta_logp"), rate))
    measures = {
        "entropy": ["base_entropy"],
        "entropy-tuned": ["tuned_entropy"],
        "kl": ["kl_tuned_base"],
        "kl-base": ["kl_base_tuned"],
        "kl-mean": ["kl_tuned_base", "kl_base_tuned"],
    }[gate]
    return max(0.0, float(np.quantile(np.mean([values(measure) for measure in measures], 0), 1 - rate)))


@dataclass(frozen=True, kw_only=True)
class ReplacementNeed:
    """What a gate takes to recover the gain, by straight lines between the measured points."""

    fired: float
    fired_interval: Interval
    changed: float
    changed_interval: Interval
    length: float
    below: bool
    """Whether the gate's first point already recovers it, so that only that bound is known."""
    beyond: bool
    """Whether its last point still does not."""


@dataclass(frozen=True, kw_only=True)
class Replacement:
    """A sweep on one test set. `tuned` is a gate that always fires, so it too has a share of tokens changed."""

    base: Line
    tuned: Line
    gates: Mapping[str, Sequence[Line]]

    @classmethod
    def of(cls, lines: Sequence[Line]) -> "Replacement":
        base, tuned, *rest = lines
        gates = {line["arm"]: [other for other in rest if other["arm"] == line["arm"]] for line in rest}
        return cls(base=base, tuned=tuned, gates=gates)

    @property
    def has_gain(self) -> bool:
        found = points.gap(self.base, self.tuned)
        return found is not None and found.sign > 0

    def curve(self, gate: str) -> list[Line]:
        own = sorted(self.gates[gate], key=lambda line: line["fired"])
        return [{**self.base, "fired": 0.0, "changed": 0.0}, *own, self.tuned]

    def need(self, gate: str) -> ReplacementNeed:
        """Its intervals are from resampling the problems' scores. They leave out the error of the straight lines."""
        curve = self.curve(gate)
        worst = worst_score(curve)
        scores = np.array([scores_with_failures_at(worst, line) for line in curve], dtype=float)
        scores = scores[:, ~np.isnan(scores).any(0)]
        problems = scores.shape[1]
        counts = np.random.default_rng(0).multinomial(problems, [1 / problems] * problems, _RESAMPLES)
        place, resampled = _crossing(scores.sum(1)), [_crossing(sums) for sums in counts @ scores.T]

        def at(key: str, where: float | list[float]) -> np.ndarray:
            return np.asarray(np.interp(where, range(len(curve)), [line[key] for line in curve]))

        def interval(key: str) -> Interval:
            low, high = np.quantile(at(key, resampled), (0.025, 0.975))
            return float(low), float(high)

        return ReplacementNeed(
            fired=float(at("fired", place)),
            fired_interval=interval("fired"),
            changed=float(at("changed", place)),
            changed_interval=interval("changed"),
            length=float(at("length", place)),
            below=place <= 1,
            beyond=math.ceil(place) == len(curve) - 1,
        )

    @property
    def lines(self) -> list[Line]:
        return [self.base, *(line for own in self.gates.values() for line in own), self.tuned]

    def verdict(self) -> str:
        return self._conclusion() + points.failures(self.lines)

    def _conclusion(self) -> str:
        gain = points.signed(points.gap(self.base, self.tuned), self.base)
        if not self.has_gain:
            return f"The tuned model is not detectably better than the base, {gain}, so there is no gain to recover."
        needs = {gate: self.need(gate) for gate in self.gates}
        best = min(needs, key=lambda gate: needs[gate].fired)
        if needs[best].beyond:
            return f"No gate recovers {RECOVERED:.0%} of the gain at these rates; try higher --rates."
        if early := [gate for gate, need in needs.items() if need.below]:
            firsts = ", ".join(f"{gate} ({self.curve(gate)[1]['fired']:.1%})" for gate in early)
            return f"The lowest rate already recovers {RECOVERED:.0%} of the gain for {firsts}; try lower --rates."
        level = [
            g for g, need in needs.items() if g != best and need.fired_interval[0] <= needs[best].fired_interval[1]
        ]
        rivals = f" Its interval overlaps that of {', '.join(level)}." if level else ""
        return (
            f"The {best} gate recovers {RECOVERED:.0%} of the gain by firing at {needs[best].fired:.1%} of positions "
            f"and changing {needs[best].changed:.1%} of tokens.{rivals}"
        )

    def points_table(self) -> list[list[str]]:
        return [["gate", "τ", "fired", "changed", points.measure_name(self.base), "length"]] + [
            [
                line["arm"],
                f"{line['guide']['tau']:.3g}" if line["arm"] in self.gates else "-",
                *points.fractions(line),
                estimate(line),
                f"{line['length']:.1f}",
            ]
            for line in self.lines
        ]

    def needs_table(self) -> list[list[str]]:
        """Empty if there is no gain."""
        if not self.has_gain:
            return []
        rows = [[f"for {RECOVERED:.0%} of the gain", "fired", "changed", "length"]]
        for gate in self.gates:
            need, first, last = self.need(gate), self.curve(gate)[1], self.curve(gate)[-2]
            if need.below:
                rows.append(
                    [gate, *(f"{share} or less" for share in points.fractions(first)), f"{first['length']:.1f}"]
                )
            elif need.beyond:
                rows.append([gate, f"over {last['fired']:.1%}", "-", "-"])
            else:
                fired, changed = _span(need.fired, need.fired_interval), _span(need.changed, need.changed_interval)
                rows.append([gate, fired, changed, f"{need.length:.1f}"])
        return rows


def _crossing(levels: np.ndarray) -> float:
    """The first place, counted in points, at which a curve from the base to the tuned model recovers the gain."""
    goal = levels[0] + RECOVERED * (levels[-1] - levels[0])
    for place, (before, after) in enumerate(pairwise(levels)):
        if before < goal <= after:
            return float(place + (goal - before) / (after - before))
    return 0.0  # a resample with no gain


def _span(share: float, interval: Interval) -> str:
    return with_interval(share, interval, ".1%")
