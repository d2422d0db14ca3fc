import numpy as np
import pytest
from scipy import stats

from covey.run import statistics as estimates


def test_pass_at_k():
    assert [estimates.pass_at(k, 8, 3) for k in (1, 2, 4, 6)] == pytest.approx([0.375, 0.642857, 0.928571, 1], abs=2e-6)


@pytest.mark.parametrize("correct", [0, 7, 30])
def test_with_one_sample_a_problem_the_interval_is_wilsons(correct):
    expected = stats.binomtest(correct, 30).proportion_ci(method="wilson")
    assert estimates.proportion_interval([1] * correct + [0] * (30 - correct), 1) == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize(("a", "b"), [(0.2, 0.2), (0.3, 3), (20, 20)])
@pytest.mark.parametrize("problems", [16, 100])
def test_the_interval_covers_the_true_accuracy(a, b, problems):
    """Problems differ in difficulty, so an interval over samples would be far too narrow."""
    rng = np.random.default_rng(0)
    shares = rng.binomial(8, rng.beta(a, b, (600, problems))) / 8
    intervals = np.array([estimates.proportion_interval(row, 8) for row in shares.tolist()])
    assert 0.91 <= ((intervals[:, 0] <= a / (a + b)) & (a / (a + b) <= intervals[:, 1])).mean() <= 0.995


def test_a_difference_has_the_paired_t_interval():
    before, after = [0, 0.25, 1, 0.5, 0], [0.5, 0.25, 1, 1, 0.25]
    differences = [new - old for old, new in zip(before, after, strict=True)]
    expected = stats.ttest_rel(after, before).confidence_interval()
    assert estimates.proportion_difference_interval(differences) == pytest.approx(expected)


def test_a_few_problems_that_change_alike_prove_nothing():
    low, high = estimates.proportion_difference_interval([1, 1])
    assert low < 0 < high == 1
    assert estimates.proportion_difference_interval([1] * 20)[0] > 0
    assert estimates.mean_interval([0.3]) is None


@pytest.mark.parametrize(
    ("values", "lowest", "highest"),
    [([0, 1, 1], 0, 1), ([0, -1, 0], -1, 0), ([-1, 1, 0.5], -1, 1), ([1, 90], 0, np.inf), ([-3, 9], -np.inf, np.inf)],
)
def test_the_interval_of_a_mean_is_students_within_the_range_of_the_reward(values, lowest, highest):
    expected = np.clip(stats.ttest_1samp(values, 0).confidence_interval(), lowest, highest)
    assert estimates.mean_interval(values) == pytest.approx(expected)


def test_a_change_in_a_reward_from_0_to_1_stays_within_1_and_may_cross_0():
    assert estimates.paired_change([(0, 1), (0, 0)], shares=False) == {"avg": 0.5, "interval": (-1, 1)}


@pytest.mark.parametrize("scale", [1e-200, 1e160, 1e307])
def test_estimates_hold_at_any_scale(scale):
    values = [5, 6, 7, 9] * 10
    scaled = [scale * value for value in values]
    expected = stats.ttest_1samp(values, 0).confidence_interval()
    assert estimates.mean(scaled) / scale == pytest.approx(6.75)
    assert np.divide(estimates.mean_interval(scaled), scale) == pytest.approx(expected)
    change = estimates.paired_change([(0, value) for value in scaled], shares=False)
    assert np.divide(change["interval"], scale) == pytest.approx(expected)
