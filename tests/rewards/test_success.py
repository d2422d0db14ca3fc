import itertools

import pytest
from episodes import group

from covey.rewards.config import RewardConfig
from covey.rewards.grader import Grader
from covey.rewards.success import SuccessCriterion
from covey.rollout.metrics import reward_means


def own(label, weight=1.0):
    return {"name": lambda completions: [], "label": label, "weight": weight, "in_process": True}


def judge(*rewards):
    return SuccessCriterion({"": None}, Grader({"": [RewardConfig.read(reward, "rewards") for reward in rewards]}))


@pytest.mark.parametrize(
    ("rewards", "name", "mean"),
    [
        (["length", "format", {"name": "math", "weight": 0.1}, own("style")], "math", False),
        (["countdown", {"name": "math", "weight": 2}], "math", False),
        (["countdown", "math"], "countdown", False),
        (["length", own("right"), own("watched", 0)], "right", True),
        ([own("right"), own("wordy", -0.1), "format"], "(right - 0.1 × wordy)", True),
        ([own("error", -1)], "(-1 × error)", True),
        (["length", "format"], "(format + length)", True),
        (["length"], "length", False),
    ],
)
def test_the_rule_does_not_depend_on_the_order_of_the_rewards(rewards, name, mean):
    for order in itertools.permutations(rewards):
        rule = judge(*order).rule("")
        assert (rule.reward, rule.mean) == (name, mean)


@pytest.mark.parametrize(
    ("values", "outcomes", "accuracy"),
    [([1, None, None], (1, 0, None), True), ([-5, None, None], (-5, -5, None), False)],
)
def test_a_failure_has_the_worst_outcome_and_none_has_no_outcome(values, outcomes, accuracy):
    by_function = judge(own("r"))
    groups = by_function.judged([group(values, failed=[(1, "r")])])
    assert groups[0].outcomes == outcomes
    assert by_function.has_accuracy(groups) == accuracy
    assert reward_means(groups) == {"r": (outcomes[0] + outcomes[1]) / 2}


def test_a_failure_is_wrong_under_a_threshold():
    [judged] = judge("math").judged([group({"math": [None, None]}, failed=[(0, "math")])])
    assert judged.outcomes == (0, None)
