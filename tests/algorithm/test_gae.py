"""GAE and EVPO's gate, against worked examples and plain arithmetic on lists."""

import tomllib
from dataclasses import replace
from statistics import fmean, pvariance

import pytest
import torch
from episodes import batch, group, of_lengths, turn
from hypothesis import given
from hypothesis import strategies as st

import covey
from covey.algorithm.critic_metrics import critic_metrics
from covey.algorithm.loss import estimate_advantages, returns_and_targets, with_shaping
from covey.config.loading import configure
from covey.config.schema import as_toml

GOOD, BAD, FLAT = [0.6, 0.8, 0.5, 0.3, 0.1], [0.2, 0.3, 0.6, 0.7, 0.5], [0.7] * 5
PAIR = group([1, 0], of_lengths(2, 3))
FROM_MEAN = [0.5, 0.5, -0.5, -0.5, -0.5]


def close(values):
    return pytest.approx(values, abs=2e-6)


def valued(values, *groups, **options):
    """`values` are of the scored tokens. The others get one that would show if it were read."""
    made = batch(*groups, **options)
    table = torch.full(made.mask.shape, 99.0, dtype=torch.float64)
    table[made.scored] = torch.tensor(values, dtype=torch.float64)
    return replace(made, values=table)


def advantages(preset, made, **settings):
    result = estimate_advantages(covey.preset(preset, advantage={"whiten": False} | settings), made)
    assert not result[~made.scored].any()
    return result[made.scored].tolist()


def figures(made, preset="evpo", **settings):
    part = covey.preset(preset, advantage=settings).advantage
    return critic_metrics(part, made, part.returns(made))


@pytest.mark.parametrize("lengths", [(4,), (1, 3), (2, 0, 1, 1), (4, 0)])
@pytest.mark.parametrize(
    ("settings", "expected"),
    [({}, [0.5, 0.4, 0.6, 0.2]), ({"gamma": 0.9, "lam": 0.8}, [0.107738, 0.09408, 0.464, 0.2])],
)
def test_gae_does_not_see_where_turns_end(lengths, settings, expected):
    values = [0.5, 0.6, 0.4, 0.8]
    made = valued([*values, *[0.0] * 9], group([1, 0], [tuple(of_lengths(*lengths)), *of_lengths(9)]))
    assert advantages("ppo", made, **settings)[:4] == close(expected)
    _, targets = returns_and_targets(covey.preset("ppo", advantage=settings), made)
    assert targets[0, 0, :4].tolist() == close([a + v for a, v in zip(expected, values, strict=True)])


@given(st.lists(st.floats(-1, 1), min_size=1, max_size=40), st.floats(0, 1), st.floats(0, 1))
def test_gae_is_the_textbook_recursion(values, gamma, lam):
    expected, following = [0.0], 0.0
    for value, reward in zip(reversed(values), [2.0] + [0.0] * len(values), strict=False):
        expected.insert(0, reward + gamma * following - value + gamma * lam * expected[0])
        following = value
    made = valued(values, group([2.0], of_lengths(len(values))))
    assert advantages("ppo", made, gamma=gamma, lam=lam) == close(expected[:-1])


def test_ppo_whitens_over_the_batchs_tokens():
    made, raw = valued(GOOD, PAIR), torch.tensor([0.4, 0.2, -0.5, -0.3, -0.1])
    whitened = estimate_advantages(covey.preset("ppo"), made)[made.mask]
    assert whitened.tolist() == close(((raw - raw.mean()) / raw.std()).tolist())


@pytest.mark.parametrize(
    ("values", "variance", "explained", "gate", "expected"),
    [
        (GOOD, 0.1064, 0.556667, 1, [0.4, 0.2, -0.5, -0.3, -0.1]),
        (BAD, 0.4424, -0.843333, 0, FROM_MEAN),
        (FLAT, 0.24, 0, 0, FROM_MEAN),
    ],
)
def test_the_gate(values, variance, explained, gate, expected):
    made = valued(values, PAIR)
    assert estimate_advantages(covey.preset("evpo"), made)[made.mask].tolist() == close(expected)
    logged = figures(made)
    names = ("variance", "variance_mean_baseline", "variance_chosen", "explained_variance", "gate", "residual")
    assert [logged[name] for name in names] == close(
        [variance, 0.24, min(variance, 0.24), explained, gate, 0.4 - fmean(values)]
    )
    assert returns_and_targets(covey.preset("evpo"), made)[1][made.mask].tolist() == close([1, 1, 0, 0, 0])


def test_the_threshold():
    assert [figures(valued(GOOD, PAIR), threshold=t)["gate"] for t in (0.55, 0.56)] == [1, 0]
    assert [figures(valued(BAD, PAIR), threshold=t)["gate"] for t in (-0.85, -0.84)] == [1, 0]


def test_equal_rewards_shut_the_gate_at_any_threshold():
    made = valued(FLAT, group([0.1 + 0.2, 0.3], of_lengths(2, 3)))
    assert advantages("evpo", made, threshold=-1e30) == [0] * 5
    assert figures(made)["explained_variance"] is None


def test_one_token_responses_open_only_the_batchs_gate():
    made = valued([0.75] * 4 + [0.25] * 4, group([1, 1, 1, 0]), group([1, 0, 0, 0]))
    assert (figures(made)["gate"], figures(made, scope="batch")["gate"]) == (0, 1)


def test_each_group_has_its_own_gate_and_mean_unless_the_scope_is_the_batch():
    made = valued(GOOD + BAD, PAIR, group([3, 2], of_lengths(2, 3)))
    assert advantages("evpo", made) == close([0.4, 0.2, -0.5, -0.3, -0.1, *FROM_MEAN])
    assert figures(made)["gate"] == 0.5
    returns = [1, 1, 0, 0, 0, 3, 3, 2, 2, 2]
    assert advantages("evpo", made, scope="batch") == close([r - 1.5 for r in returns])
    pooled = 1 - pvariance([r - v for r, v in zip(returns, GOOD + BAD, strict=True)]) / pvariance(returns)
    assert figures(made)["batch_explained_variance"] == close(pooled)
    assert figures(made, scope="batch")["explained_variance"] == close(pooled)
    assert figures(made, "ppo")["explained_variance"] == close(pooled)


def test_a_low_lambda_does_not_flatter_the_critic():
    assert figures(valued(BAD, PAIR), lam=0.0)["explained_variance"] == close(-0.843333)
    assert advantages("evpo", valued(BAD, PAIR), lam=0.0) == close(FROM_MEAN)


@st.composite
def episodes(draw):
    """For each group, each episode's reward and values. The critic is often nearly right."""
    size, skill = draw(st.integers(2, 4)), draw(st.sampled_from([0, 0.5, 1]))
    episode = st.tuples(st.sampled_from([0, 1, -0.3, 10]), st.lists(st.floats(-1, 1), min_size=1, max_size=4))
    groups = draw(st.lists(st.lists(episode, min_size=size, max_size=size), min_size=1, max_size=3))
    return [[(reward, [skill * reward + v for v in values]) for reward, values in each] for each in groups]


def as_valued(groups):
    made = [group([r for r, _ in each], of_lengths(*(len(v) for _, v in each))) for each in groups]
    return valued([v for each in groups for _, values in each for v in values], *made)


@given(episodes(), st.sampled_from(["group", "batch"]))
def test_the_chosen_baseline_has_no_more_variance_than_the_better_one(groups, scope):
    chosen = iter(advantages("evpo", as_valued(groups), scope=scope))
    for unit in groups if scope == "group" else [[episode for each in groups for episode in each]]:
        tokens = [(reward, v) for reward, values in unit for v in values]
        better = min(pvariance([r - v for r, v in tokens]), pvariance([r for r, _ in tokens]))
        assert pvariance([next(chosen) for _ in tokens]) <= better * (1 + 2e-6) + 1e-12


@given(episodes(), st.booleans())
def test_forced_open_is_ppo_and_forced_shut_is_the_mean_baseline(groups, whiten):
    made, settings = as_valued(groups), {"gamma": 0.9, "lam": 0.8, "whiten": whiten}
    assert advantages("evpo", made, gate="open", **settings) == advantages("ppo", made, **settings)
    mean_baseline = estimate_advantages(covey.preset("dr-grpo"), made)[..., None].expand_as(made.mask)
    assert advantages("evpo", made, gate="shut") == mean_baseline[made.mask].tolist()


@pytest.mark.parametrize("values", [GOOD, BAD])
@pytest.mark.parametrize(
    ("preset", "settings"), [("ppo", {"whiten": True}), ("evpo", {}), ("evpo", {"scope": "batch"})]
)
def test_ungraded_empty_and_masked_episodes_change_nothing(values, preset, settings):
    others = [*of_lengths(4, 0), turn(response_ids=(5, 5), truncated=True), (), *of_lengths(0)]
    crowded = group([1, 0, None, 7, 7, 7, None], [*of_lengths(2, 3), *others])
    made = valued(values, crowded, group([None] * 7), mask_truncated=True)
    assert advantages(preset, made, **settings) == close(advantages(preset, valued(values, PAIR), **settings))
    assert figures(made, preset, **settings) == close(figures(valued(values, PAIR), preset, **settings))


def test_a_turns_rewards_stay_at_that_turn_and_the_rest_goes_last():
    terms = [{"step": -1.0, "bad": 1.0, "off": 5.0}, {"step": 2.0}, {"step": 3.0}]
    turns = tuple(replace(each, rewards=own) for each, own in zip(of_lengths(2, 0, 3), terms, strict=True))
    rewards = {"step": [4.0, 0.0], "bad": [1.0, 0.0], "won": [1.0, 0.0], "off": [None, None]}
    made = valued([0.0] * 11, group(rewards, [turns, *of_lengths(6)], weights=[0.5, -0.1, 10, 1]), max_length=3)
    assert made.turn_index[0].tolist() == [[0, 0, 2, 2, 2, -1], [0] * 6]
    made = with_shaping(covey.preset("ppo", shaping="overlong"), made)  # which adds −1
    assert made.token_rewards()[0, 0].tolist() == close([0, 0, 0, 0, 10.9, 0])
    assert made.token_rewards(by_turn=True)[0, 0].tolist() == close([0, -0.6, 0, 0, 11.5, 0])
    assert advantages("ppo", made)[:5] == close([10.9] * 5)
    assert advantages("ppo", made, turn_rewards=True)[:5] == close([10.9, 10.9, 11.5, 11.5, 11.5])


@pytest.mark.parametrize(
    ("rewards", "values", "expected"),
    [
        ([1, 1, 0, 0], [0.9, 0.9, 0.1, 0.1], [1, 1, 2]),
        ([1, 1, 0, 0], [0.1, 0.1, 0.9, 0.9], [1, 0, 2]),
        ([1, 1, 0, 0], [0.9, 0.1, 0.1, 0.9], [0, 0.5, 2]),
        ([1, 1, 0, 0], [0.9, 0.5, 0.1, 0.5], [0, 1, 1]),  # the odd half is a tie, and shuts the gate on the even one
        ([1, 1, 0], [0.9, 0.9, 0.1], [None, None, 0]),
    ],
)
def test_a_gate_set_on_half_a_group_is_judged_on_the_other_half(rewards, values, expected):
    logged = figures(valued(values, group(rewards)))
    assert [logged[f"held_out_{name}"] for name in ("right", "critic_better", "cases")] == expected


class PerReward(covey.Advantage):
    per_reward, needs = True, ("values",)


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({"algorithm": {"preset": "ppo", "objective": "lpo-forward"}}, "algorithm.advantage: gae gives.*per token"),
        ({"algorithm": {"preset": "lpo-reverse", "advantage": "evpo"}}, "algorithm.advantage: evpo gives.*per token"),
        ({"algorithm": "evpo", "rollout": {"group_size": 1}}, 'rollout.group_size: evpo.*scope = "batch"'),
        ({"algorithm": {"advantage": PerReward}}, "algorithm.advantage: .*a critic predicts only the total reward"),
        ({"algorithm": {"preset": "ppo", "advantage": {"lam": 1.5}}}, "algorithm.advantage.lam"),
        ({"critic": {"noise": -1}}, "critic.noise"),
    ],
)
def test_mismatches_are_refused(table, message):
    with pytest.raises(covey.InputError, match=message):
        configure(table)


@pytest.mark.parametrize(
    "overrides",
    [
        ["algorithm=ppo", "critic.lora_rank=0"],
        ["algorithm=evpo", "algorithm.advantage.scope=batch", "algorithm.advantage.gate=shut"],
    ],
)
def test_groups_of_one_are_allowed_and_settings_survive_saving(overrides):
    config = configure({}, [*overrides, "rollout.group_size=1"])
    assert configure(tomllib.loads(as_toml(config))) == config
