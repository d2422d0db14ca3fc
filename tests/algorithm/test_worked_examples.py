"""The figures are worked examples, computed apart from this code in float64."""

import itertools
import math
from dataclasses import replace

import pytest
import torch
from episodes import batch, group, of_lengths, turn

import covey
from covey.algorithm.loss import estimate_advantages, token_advantages, token_loss_weights, with_shaping

ONE_RIGHT = [1, 0, 0, 0]
MOVED = [0.1, -0.05, 0, 0.02]
ESTIMATORS = "grpo dr-grpo rloo maxrl gdpo fixed-temperature f-grpo a-grae rvpo otb gigpo".split()


def close(values):
    return pytest.approx(values, abs=2e-6)


def advantages(estimator, *groups, preset="grpo", **options):
    algorithm = covey.preset(preset, advantage=estimator)
    given = batch(*groups, **options)
    given = replace(given, old_square_sums=torch.full_like(given.old_logprobs, 0.5))
    return estimate_advantages(algorithm, with_shaping(algorithm, given)).flatten().tolist()


def tokens(log_ratios, advantage=1.0, **more):
    old = torch.full((1, len(log_ratios)), -2.0, dtype=torch.float64)
    logprobs = (old + torch.tensor([log_ratios], dtype=torch.float64)).requires_grad_()
    advantage = torch.full_like(old, advantage)
    return covey.Tokens(logprobs=logprobs, old_logprobs=old, advantages=advantage, mask=old < 0, **more)


def slopes(objective, log_ratios, advantage):
    given = tokens(log_ratios, advantage)
    covey.preset("grpo", objective=objective).objective(given).sum().backward()
    return given.logprobs.grad[0].tolist()


@pytest.mark.parametrize(
    ("estimator", "first", "others"),
    [("grpo", 1.499997, -0.499999), ("dr-grpo", 0.75, -0.25), ("rloo", 1, -0.333333), ("maxrl", 2.999988, -0.999996)],
)
def test_group_advantages(estimator, first, others):
    assert advantages(estimator, group(ONE_RIGHT)) == close([first, others, others, others])


@pytest.mark.parametrize("estimator", ESTIMATORS)
@pytest.mark.parametrize("rewards", [[0.35] * 8, [0] * 4, [0.1 + 0.2, 0.3, 0.3], [1], [None, 0.7], [None, None]])
def test_a_group_with_nothing_to_compare_gets_exactly_0(estimator, rewards):
    assert advantages(estimator, group(rewards)) == [0] * len(rewards)


@pytest.mark.parametrize("estimator", ESTIMATORS)
@pytest.mark.parametrize("odd", [0.35 + 1e-9, 1])
def test_seven_against_one_stays_bounded(estimator, odd):
    """No z-score among eight is above 7/√8, and gigpo adds two."""
    assert max(map(abs, advantages(estimator, group([0.35] * 7 + [odd])))) <= 2 * 7 / math.sqrt(8)


@pytest.mark.parametrize("estimator", ["gdpo", "rvpo"])
def test_a_reward_with_one_score_or_none_spreads_no_nan_to_the_others(estimator):
    first, middle, last = advantages(estimator, group({"a": [1, 0.5, 0], "b": [None, 3, None], "c": [None] * 3}))
    assert first > 0 and middle == 0 and last < 0 and math.isfinite(first + last)


@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_a_missing_reward_is_left_out(estimator):
    first, second = advantages(estimator, group([1, 0]))
    assert first > 0
    assert advantages(estimator, group([1, None, 0])) == close([first, 0, second])


def test_a_failed_response_gets_the_worst_rewards_but_a_reward_that_does_not_apply_leaves_the_sum():
    rewards = {"correct": [1, None, 0], "format": [1, 1, 1]}
    assert advantages("dr-grpo", group(rewards, failed=[(1, "correct")])) == close([1, -1, 0])
    assert advantages("dr-grpo", group(rewards)) == close([2 / 3, -1 / 3, -1 / 3])


def test_maxrl_refuses_negative_rewards():
    with pytest.raises(covey.InputError, match="negative"):
        advantages("maxrl", group([1, -1]))


def test_reinforce_plus_plus_whitens_over_tokens():
    # The tokens' returns are 1, 0, 0, 0: mean 1/4, std 1/2.
    assert advantages("reinforce++", group([1, 0], of_lengths(1, 3))) == close([1.5, 0, 0, -0.5, -0.5, -0.5])


def test_reinforce_plus_plus_charges_the_kl_still_to_come():
    given = batch(group([1], of_lengths(3)))
    given = covey.Batch(**vars(given) | {"ref_logprobs": given.old_logprobs - torch.tensor([1.0, 2.0, 4.0])})
    returns = torch.tensor([1 - 0.7, 1 - 0.6, 1 - 0.4], dtype=torch.float64)
    estimator = covey.preset("reinforce++", advantage={"beta": 0.1}).advantage
    assert estimator(given).flatten().tolist() == close(((returns - returns.mean()) / returns.std()).tolist())


def test_overlong_shaping():
    given = batch(group([0] * 5, of_lengths(1, 16, 17, 19, 20)), max_length=20)
    assert covey.preset("dapo").shaping(given)[0].tolist() == close([0, 0, -0.25, -0.75, -1])
    assert advantages("dr-grpo", group([1, 1], of_lengths(3, 18)), preset="dapo") == close([0.25, -0.25])


def test_dynamic_sampling_judges_by_accuracy_and_beside_gdpo_by_every_reward():
    all_wrong = group({"correct": [0, 0], "length": [0, 1]})
    assert covey.preset("dapo").filter(group([1, 0]))
    assert not covey.preset("dapo").filter(group([1, 1, None]))
    assert not covey.preset("dapo").filter(all_wrong)
    assert covey.preset("dapo", advantage="gdpo").filter(all_wrong)


@pytest.mark.parametrize(
    ("aggregation", "expected"),
    [
        ("token-mean", 11 / 4),
        ("sequence-mean", (2 + 9 / 3) / 2),
        ("sequence-sum", 11 / 2),
        ("constant-length", 11 / 20),
    ],
)
def test_aggregation_leaves_masked_responses_out_of_both_sides(aggregation, expected):
    losses = torch.tensor([[2.0, 50, 50], [1, 3, 5], [50, 50, 50]])
    mask = losses < 50
    assert (losses * token_loss_weights(mask, aggregation, 10)).sum().item() == close(expected)
    assert token_loss_weights(mask & False, aggregation, 10).sum() == 0


def test_kl_estimates():
    given = tokens([0.5], ref_logprobs=torch.tensor([[-2.0]]))
    estimates = [covey.preset("grpo", kl=name).kl(given).item() for name in ("k1", "k2", "k3")]
    assert estimates == close([0.5, 0.125, 0.106531])
    assert covey.preset("grpo", kl=0.1).kl(tokens([-90], ref_logprobs=torch.tensor([[-2.0]]))).item() == 10


def test_gspo_has_one_ratio_a_response():
    assert covey.preset("gspo").objective.ratio(tokens([0.1, -0.2, 0.4]))[0].tolist() == close([1.105171] * 3)


def test_where_each_objective_stops_the_gradient():
    moved = [math.log(ratio) for ratio in (0.7, 1.1, 1.25, 4)]
    assert slopes("clipped", moved, 1) == close([-0.7, -1.1, 0, 0])
    assert slopes({"clip_high": 0.28}, moved, 1) == close([-0.7, -1.1, -1.25, 0])
    assert slopes("clipped", moved, -1) == close([0, 1.1, 1.25, 4])
    assert slopes({"dual_clip": 3}, moved, -1) == close([0, 1.1, 1.25, 0])
    assert slopes("cispo", moved, 1) == close([-0.7, -1.1, -1.2, -1.2])
    assert slopes("lpo-forward", moved, 2) == close([-2, -2, 0, 0])
    assert slopes("lpo-reverse", moved, -2) == close([0, 2, 2, 2])


@pytest.mark.parametrize(
    ("algorithm", "expected"),
    [
        (covey.preset("dapo-reweighted"), [1.53, 1.65, 1.77]),
        (covey.preset("dapo", weights="dominate"), [1.485, 1.425, 1.365]),
    ],
)
@pytest.mark.parametrize("sign", [1, -1])
def test_weights_by_probability(algorithm, expected, sign):
    given = batch(group([0], [turn(response_ids=(5, 5, 5), logprobs=[math.log(p) for p in (0.9, 0.5, 0.1)])]))
    weighted = token_advantages(algorithm, given, torch.tensor([[sign * 1.5]]))
    assert (sign * weighted).flatten().tolist() == close(expected)


def test_ppl_weights_leave_out_a_response_with_no_tokens():
    logprobs = [[-0.1, -0.3], [-0.5], [], [-1.0, -2.0, -0.3]]
    given = batch(group([0] * 4, [turn(response_ids=(5,) * len(own), logprobs=own) for own in logprobs]))
    weighted = token_advantages(covey.preset("dapo", weights="ppl"), given, torch.ones(1, 4))
    assert weighted[given.mask].tolist() == close([1.010690] * 2 + [1.002673] + [0.986637] * 3)


def lpo(objective, scores=None, rewards=ONE_RIGHT, advantage="grpo"):
    algorithm, given, logged = covey.preset("grpo", objective=objective, advantage=advantage), batch(group(rewards)), {}
    lists = covey.Lists(
        log_ratio=torch.tensor(scores or [0] * len(rewards), dtype=torch.float64)[None, :, None],
        mask=given.mask,
        advantages=estimate_advantages(algorithm, given),
        graded=given.graded,
        log=logged.__setitem__,
    )
    return algorithm.objective.response_weights(lists)[0].tolist(), logged["listwise_kl"].item()


@pytest.mark.parametrize(
    ("objective", "scores", "weights", "kl"),
    [
        ("lpo-forward", None, [1.844935, -0.614978, -0.614978, -0.614978], 0.468009),
        ("lpo-reverse", None, [1.499997, -0.499999, -0.499999, -0.499999], 0.454457),
        ("lpo-forward", MOVED, [1.760531, -0.548334, -0.596188, -0.616010], 0.418743),
        ("lpo-reverse", MOVED, [1.494573, -0.440313, -0.511949, -0.542311], 0.413734),
        ("lpo-pointwise", None, [2.844935, 0.385022, 0.385022, 0.385022], 0.468009),
    ],
)
def test_lpo(objective, scores, weights, kl):
    assert lpo(objective, scores) == (close(weights), close(kl))


@pytest.mark.parametrize(
    ("advantage", "first"),
    [
        ("grpo", 0.711234),
        ("dr-grpo", 0.475367),
        ("maxrl", 0.947914),
        ({"name": "fixed-temperature", "temperature": 0.5}, math.e**2 / (math.e**2 + 3)),
    ],
)
def test_lpo_targets(advantage, first):
    assert lpo("lpo-pointwise", advantage=advantage)[0][0] / 4 == close(first)


def test_lpo_pulls_equal_rewards_back_once_the_policy_has_moved():
    assert lpo("lpo-forward", rewards=[1] * 4)[0] == lpo("lpo-reverse", rewards=[1] * 4)[0] == [0] * 4
    assert lpo("lpo-forward", MOVED, [1] * 4)[0] == close([-0.084404, 0.066645, 0.018791, -0.001031])


@pytest.mark.parametrize("objective", ["lpo-forward", "lpo-reverse"])
def test_lpo_leaves_an_ungraded_response_out_of_its_list(objective):
    first, second = lpo(objective, [0.1, 0.3], [1, 0])[0]
    assert lpo(objective, [0.1, 2, 0.3], [1, None, 0])[0] == close([first, 0, second])
    assert lpo(objective, [0.1, 0.3], [None, None])[0] == [0, 0]


@pytest.mark.parametrize(
    ("weights", "batch_norm", "first", "second"),
    [
        ((1, 1), False, [1.999996, 0, -1.999996, 0], [0.866024, -0.866024]),
        ((1, 1), True, [1.595447, 0, -1.595447, 0], [0.690849, -0.690849]),
        ((1, 0.5), True, [1.663167, -0.237595, -1.187976, -0.237595], [0.823054, -0.823054]),
        ((1, 1), "token", [1.950238, 0.243780, -1.462678, 0.243780], [0.982698, -0.495139]),
    ],
)
def test_gdpo(weights, batch_norm, first, second):
    groups = [
        group({"correct": [1, 0, 0, 0], "length": [1, 1, 0, 1]}, of_lengths(1, 2, 3, 4), weights),
        group({"correct": [1, 1, 0, 0], "length": [1, 1, 1, 1]}, of_lengths(1, 1, 1, 1), weights),
    ]
    expected = [*first, second[0], second[0], second[1], second[1]]
    assert advantages({"name": "gdpo", "batch_norm": batch_norm}, *groups) == close(expected)


@pytest.mark.parametrize(
    ("size", "rewards", "counts"), [(2, 2, [2, 3, 3]), (4, 2, [7, 10, 14]), (8, 2, [29, 36, 81]), (4, 3, [14, 20, 45])]
)
def test_distinct_advantage_patterns(size, rewards, counts):
    outcomes = itertools.combinations_with_replacement(itertools.product([0, 1], repeat=rewards), size)
    given = batch(*(group(dict(enumerate(zip(*responses, strict=True)))) for responses in outcomes))
    estimators = [{"name": "grpo", "eps": 0}, "dr-grpo", {"name": "gdpo", "eps": 0, "batch_norm": False}]
    patterns = [covey.preset("grpo", advantage=e).advantage(given).sort().values.round(decimals=6) for e in estimators]
    assert [len(set(map(tuple, found.tolist()))) for found in patterns] == counts
