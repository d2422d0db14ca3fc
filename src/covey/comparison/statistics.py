"""Means and paired differences of [seeds, problems] arrays, with uncertainty from both.

A score is mean + seed effect + problem effect + residual, all random. By two-way analysis of variance, the variance
of the grand mean is MS(seeds)/n + (MS(problems) − MS(residual))/n, for n scores. Each of the two parts gets Student's
quantile for its own degrees of freedom, and they add in quadrature (Banerjee's interval). One pooled Satterthwaite
quantile is too small when two or three seeds agree by luck: in simulation it called up to 10% false winners.
"""

import math
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from typing import Self

import numpy as np

from covey.comparison.results import MAX_SEEDS, Decision, Difference, Estimate
from covey.run import statistics as estimates
from covey.run.statistics import UNIT_RANGE, Interval

ALPHA = 0.05
POWER = 0.8
_SMALLEST_P = 1e-12
_UNBOUNDED = (-math.inf, math.inf)


@dataclass(frozen=True, kw_only=True)
class Spread:
    """The mean and the mean squares of at least two seeds and two problems."""

    mean: float
    seeds: int
    problems: int
    between_seeds: float
    between_problems: float
    residual: float
    unit: float = 1.0
    """The mean squares are of scores in this unit, so that huge rewards do not overflow them."""

    @classmethod
    def of(cls, scores: np.ndarray) -> Self:
        seeds, problems = scores.shape
        unit = estimates.scale_of((scores.min(), scores.max()))
        scores = scores / unit
        mean, by_seed, by_problem = scores.mean(), scores.mean(1), scores.mean(0)
        residuals = scores - by_seed[:, None] - by_problem + mean
        return cls(
            mean=unit * float(mean),
            unit=unit,
            seeds=seeds,
            problems=problems,
            between_seeds=float(problems * by_seed.var(ddof=1)),
            between_problems=float(seeds * by_problem.var(ddof=1)),
            residual=float((residuals**2).sum() / ((seeds - 1) * (problems - 1))),
        )

    @property
    def seed_error(self) -> float:
        """The standard error of a t-test over seeds."""
        return self._error(self.between_seeds)

    @property
    def problem_error(self) -> float:
        return self._error(max(self.between_problems - self.residual, 0.0))

    def margin(self, alpha: float) -> float:
        """Half the width of the interval that misses the true mean with chance `alpha`."""
        return self._scaled(lambda freedom: _quantile(freedom, alpha))

    def detectable(self, alpha: float) -> float:
        return self._scaled(lambda freedom: _shift_for_power(freedom, alpha))

    def with_seeds(self, seeds: int) -> Self:
        """Predict the mean squares for another number of seeds. Only the problems' own effect grows with it."""
        effect = max(self.between_problems - self.residual, 0.0)
        return replace(self, seeds=seeds, between_problems=self.between_problems + effect * (seeds / self.seeds - 1))

    def seeds_needed(self, alpha: float) -> int | None:
        """Find the fewest seeds whose minimum detectable effect is within the observed mean, up to `MAX_SEEDS`."""
        counts = range(self.seeds + 1, MAX_SEEDS + 1)
        index = bisect_left(counts, True, key=lambda seeds: self.with_seeds(seeds).detectable(alpha) < abs(self.mean))
        return counts[index] if index < len(counts) else None

    def needs_problems(self, alpha: float) -> bool:
        """Whether the error from problems would hide the observed mean, however many seeds there were."""
        return _shift_for_power(self.problems - 1, alpha) * self.problem_error > abs(self.mean)

    def call(self, alpha: float) -> Decision:
        if abs(self.mean) <= self.margin(alpha):
            return "undetected"
        return "higher" if self.mean > 0 else "lower"

    def p_value(self) -> float:
        """The `alpha` at which the interval just reaches 0."""
        if self.call(1.0) == "undetected":
            return 1.0
        if self.call(_SMALLEST_P) != "undetected":
            return _SMALLEST_P
        from scipy.optimize import brentq  # slow to import, as elsewhere in this file

        return math.exp(brentq(lambda log: self.margin(math.exp(log)) - abs(self.mean), math.log(_SMALLEST_P), 0.0))

    def _error(self, mean_square: float) -> float:
        return self.unit * math.sqrt(mean_square / (self.seeds * self.problems))

    def _scaled(self, factor: Callable[[int], float]) -> float:
        """Never less than the problems alone give: scores are discrete, so a few seeds can tie exactly."""
        for_seeds, for_problems = factor(self.seeds - 1), factor(self.problems - 1)
        both = math.hypot(for_seeds * self.seed_error, for_problems * self.problem_error)
        return max(both, for_problems * self._error(self.between_problems))


def estimate(scores: np.ndarray, bounds: Interval = _UNBOUNDED) -> Estimate:
    """The mean of [seeds, problems] scores, with its 95% interval kept within `bounds`."""
    if min(scores.shape) < 2:
        return Estimate(mean=float(scores.mean()), interval=None)
    spread = Spread.of(scores)
    return Estimate(mean=spread.mean, interval=_around(spread.mean, spread.margin(ALPHA), bounds))


def held_out(scores: np.ndarray, *, trained: bool, bounds: Interval, samples: int | None) -> Estimate:
    """Estimate an arm's mean at one step from its [seeds, problems] scores.

    If the scores are fractions of correct responses, `samples` is their number per problem in one run. The interval
    then covers Wilson's, which does not shrink to a point near 0 or 1.
    """
    means = scores.mean(0).tolist()
    wilson = estimates.proportion_interval(means, len(scores) * samples) if samples else None
    if not trained:  # every seed has the same model, so more seeds are only more samples
        return Estimate(mean=float(scores.mean()), interval=wilson or estimates.mean_interval(means, bounds))
    crossed = estimate(scores, UNIT_RANGE if samples else bounds)
    if crossed.interval is None or wilson is None:
        return crossed
    ends = (*crossed.interval, *wilson)
    return Estimate(mean=crossed.mean, interval=(min(ends), max(ends)))


def paired_difference(
    arm: np.ndarray, baseline: np.ndarray, comparisons: int = 1, bounds: Interval = _UNBOUNDED
) -> Difference:
    """`arm` minus `baseline`, as one of `comparisons` that share a 5% chance of any false call (Bonferroni).

    `bounds` is the range of the scores themselves.
    """
    differences = arm - baseline
    if min(differences.shape) < 2:
        return Difference(mean=float(differences.mean()), call="untested")
    spread, alpha = Spread.of(differences), ALPHA / comparisons
    undetected = spread.call(alpha) == "undetected"
    return Difference(
        mean=spread.mean,
        call=spread.call(alpha),
        interval=_around(spread.mean, spread.margin(alpha), estimates.range_of_differences(bounds)),
        p=min(1.0, comparisons * spread.p_value()),
        detectable=spread.detectable(alpha) or None,  # scores that never vary say nothing of the noise
        seed_error=spread.seed_error,
        problem_error=spread.problem_error,
        seeds_needed=spread.seeds_needed(alpha) if undetected else None,
        needs_problems=undetected and spread.needs_problems(alpha),
    )


def over_seeds(values: np.ndarray, bounds: Interval = _UNBOUNDED) -> Estimate:
    """The mean of one value per seed, with Student's interval kept within `bounds`."""
    return Estimate(mean=float(values.mean()), interval=estimates.mean_interval(values.tolist(), bounds))


def _around(mean: float, margin: float, bounds: Interval) -> Interval:
    return estimates.clipped((mean - margin, mean + margin), bounds)


def _quantile(freedom: int, alpha: float) -> float:
    from scipy.special import stdtrit

    return abs(float(stdtrit(freedom, alpha / 2)))


@cache
def _shift_for_power(freedom: int, alpha: float) -> float:
    """The true mean, in standard errors, that a two-sided t-test finds with chance `POWER`."""
    from scipy.optimize import brentq
    from scipy.special import nctdtr

    critical = _quantile(freedom, alpha)
    return float(brentq(lambda shift: 1 - nctdtr(freedom, shift, critical) - POWER, critical, 1.5 * critical + 2))
