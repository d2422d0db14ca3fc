from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

from covey.comparison import tuning
from covey.comparison.analysis import difference_from_baseline
from covey.comparison.arms import ArmRuns
from covey.comparison.results import Tuning

SEEDS, PROBLEMS, REPEATS = 5, 50, 400
between = partial(difference_from_baseline, "accuracy", comparisons=1, bounds=(0, 1))


def tuned_arm(name, accuracies, rng):
    """An arm whose true accuracy at each value is given. Runs vary by 2 points, and validation has 50 problems."""

    def run(accuracy, samples):
        return rng.binomial(samples, accuracy + rng.normal(0, 0.02), PROBLEMS) / samples

    def trials(accuracy):
        return [
            SimpleNamespace(seed=seed, after={"accuracy": run(accuracy, 16)}, omits_failures=False, info={})
            for seed in range(SEEDS)
        ]

    scores = {f"rate={place}": run(accuracy, 1).mean() for place, accuracy in enumerate(accuracies)}
    runs = dict(zip(scores, map(trials, accuracies), strict=True))
    picked = tuning.pick(scores, [scores], "accuracy")
    found = Tuning(scores=scores, picked=picked, at_edge=False)
    return ArmRuns(name=name, trials=runs.pop(picked), tuning=found, rechecks=runs)


def rates_of_winners(baseline, arm):
    """The share of comparisons with a winner: from the picks alone, and once the call is confirmed."""
    rng, calls = np.random.default_rng(0), []
    for _ in range(REPEATS):
        pair = tuned_arm("arm", arm, rng), tuned_arm("baseline", baseline, rng)
        calls.append(
            [between(*pair).call, tuning.confirm_difference(*pair, between, measure="accuracy", deciding=True).call]
        )
    return np.isin(calls, ["higher", "lower"]).mean(0)


@pytest.mark.parametrize("arm", [(0.6, 0.67, 0.6), (0.53, 0.6, 0.67)], ids=["identical", "best at another rate"])
def test_arms_that_are_equal_at_their_best_get_a_winner_at_most_5_percent_of_the_time(arm):
    from_picks, confirmed = rates_of_winners((0.6, 0.67, 0.6), arm)
    assert confirmed <= 0.05 < 0.25 < from_picks


def test_a_better_arm_still_wins():
    assert rates_of_winners((0.6, 0.67, 0.6), (0.75, 0.82, 0.75))[1] > 0.8


def test_a_tie_goes_to_the_value_already_trained_and_then_to_the_best_over_all_arms():
    tied, other = {"low": 0.1 + 0.2, "middle": 0.3, "high": None}, {"low": 0.2, "middle": 0.4, "high": 0.9}
    assert tuning.pick(tied, [tied, other], "accuracy") == "middle"
    assert tuning.pick(tied, [tied, other], "accuracy", trained="low") == "low"
    assert tuning.pick(other, [tied, other], "accuracy", trained="low") == "high"
    assert tuning.pick(other, [tied, other], "length") == "low"
    assert tuning.pick({"low": None}, [{"low": None}], "accuracy") is None
