"""A failed response never beats a wrong one, and a huge reward keeps its rank."""

import random
import sys
from dataclasses import replace

import pytest
import torch
from episodes import batch, group, of_lengths

import covey
from covey.algorithm.filters import Dynamic
from covey.algorithm.loss import estimate_advantages, with_shaping
from covey.algorithm.registry import PARTS
from covey.rollout.metrics import reward_variety
from covey.types import with_worst_rewards

ESTIMATORS = [name for name in PARTS["advantage"] if name != "zero"]  # it reads no reward


def advantages(estimator, *groups, **parts):
    """[G, K], at each response's first token. The critic's values are constant."""
    algorithm, given = covey.preset("grpo", advantage=estimator, **parts), batch(*groups)
    halves = torch.full_like(given.old_logprobs, 0.5)
    found = estimate_advantages(
        algorithm, with_shaping(algorithm, replace(given, old_square_sums=halves, values=halves))
    )
    return found if found.dim() == 2 else found[..., 0]


@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_raising_on_a_wrong_answer_is_penalised_as_returning_0_is(estimator):
    raised = replace(group([1, None, None, 1], failed=[(1, "r"), (2, "r")]), outcomes=(1, 0, 0, 1))
    torch.testing.assert_close(advantages(estimator, raised), advantages(estimator, group([1, 0, 0, 1])))


@pytest.mark.parametrize("estimator", sorted(set(ESTIMATORS) - {"maxrl"}))
def test_a_failed_response_is_last_whatever_the_signs_and_whichever_rewards_apply(estimator):
    rng = random.Random(0)
    for _ in range(50):
        rewards = {name: [rng.choice([None, -3, -1, 0, 2]) for _ in range(5)] for name in "abc"}
        rewards["a"] = [None, *(rng.choice([-2, -1, 1]) for _ in range(4))]
        weights = [rng.choice([-2, 0.5, 1]) for _ in range(3)]
        [found] = advantages(estimator, group(rewards, weights=weights, failed=[(0, "a")]))
        assert found[0] <= found[1:].min() + 1e-9


def test_a_group_that_failed_whole_is_no_better_than_a_wrong_response_of_another():
    failed = group([None, None], failed=[(0, "r"), (1, "r")])
    assert advantages("reinforce", group([1, -1]), failed).tolist() == [[1, -1], [-1, -1]]
    assert not batch(failed).graded.any()  # a batch without one grade teaches nothing


def test_a_short_failed_response_does_not_beat_an_overlong_wrong_one():
    given = group([1, None, 0], of_lengths(1, 1, 20), failed=[(1, "r")])
    assert advantages("reinforce", given, shaping="overlong").tolist() == [[1, -1, -1]]


def test_gigpo_does_not_favour_a_failure_that_comes_many_turns_later_than_a_wrong_answer():
    turns = [tuple(of_lengths(*lengths)) for lengths in [(1,), (1,), (1, 1, 1, 1)]]
    [[right, wrong, failed]] = advantages("gigpo", group([1, -1, None], turns, failed=[(2, "r")]))
    assert failed <= wrong < right


def test_maxrl_takes_a_failure_whose_worst_values_sum_below_0():
    given = group({"a": [2, None], "b": [1, 1]}, weights=[1, -1], failed=[(1, "a")])
    assert advantages("maxrl", given)[0].tolist() == pytest.approx([1, -1], abs=1e-5)


def test_a_filter_keeps_a_group_of_right_and_failed_responses():
    [given] = with_worst_rewards([group([1, None], failed=[(1, "r")])])
    assert Dynamic(by="rewards")(given)


@pytest.mark.parametrize("estimator", sorted(set(ESTIMATORS) - {"maxrl"}))
def test_huge_rewards_keep_their_order_and_fit_in_float32(estimator):
    [found] = advantages(estimator, group([-1e308, -1e160, 1, 1e160, 1e308]))
    assert found.float().square().isfinite().all()
    assert (found.diff() > 0).all()


def test_figures_of_huge_rewards_are_finite():
    given = group({"a": [1e308, -1e308], "b": [1e308, -1e308]}, weights=[10, 1])
    assert [given.total(episode) for episode in given.episodes] == [sys.float_info.max, -sys.float_info.max]
    figures = reward_variety([given, given])
    assert figures["reward_spread/a"] == pytest.approx(2**0.5 * 1e308)
    assert figures["advantages/summed"] == 2


def test_the_overlong_penalty_is_that_of_the_longest_turn():
    turns = [tuple(of_lengths(*lengths)) for lengths in [(15, 15, 15), (2, 20), (18, 3)]]
    found = advantages("reinforce", group([0, 0, 0], turns), shaping="overlong")
    assert found[0].tolist() == pytest.approx([0, -1, -0.5])
