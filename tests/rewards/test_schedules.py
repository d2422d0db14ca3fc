"""Reward weights that follow a schedule."""

import pytest
import replay
import runs

import covey
from covey.comparison.plan import _with_random_reward
from covey.reporting.groups import _weights
from covey.reporting.logs import RunLog
from covey.rewards.config import RewardConfig, RewardPlan
from covey.tasks.loading import load_data

REWARDS = [
    {"name": f"{runs.__file__}:digits", "in_process": True, "weight": 2.0, "schedule": {"start": 0.5}},
    {"name": f"{runs.__file__}:coin", "in_process": True, "weight": 0.0, "schedule": {"start": -1.0, "steps": 3}},
]


def train(model, out, steps=4, **sections):
    own = {"algorithm": {"preset": "dr-grpo"}, "train": {"steps": steps, "save_every": 2}, "rewards": REWARDS}
    return covey.train(runs.config(model, **own | sections), data=runs.ROWS, test=runs.TEST_ROWS, out=out, resume=True)


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        ({"shape": "sigmoid"}, [0.1507, 0.1642, 0.3, 0.4358, 0.4493]),
        ({"shape": "cosine"}, [0.15, 0.1939, 0.3, 0.4061, 0.45]),
        ({"steps": 3}, [0.15, 0.3, 0.45, 0.45, 0.45]),
    ],
)
def test_the_shapes(schedule, expected):
    plan = RewardPlan([RewardConfig.read({"name": "math", "weight": 0.45, "schedule": {"start": 0.15, **schedule}})])
    assert [plan.scheduled_weights(step, 5)["math"] for step in range(1, 6)] == pytest.approx(expected, abs=1e-4)


def test_a_change_of_sign_is_refused():
    with pytest.raises(covey.InputError, match=r"schedule\.start: has the opposite sign"):
        RewardConfig.read({"name": "math", "schedule": {"start": -1}})


@pytest.mark.parametrize("staleness", [0, 1])
def test_each_step_trains_with_its_own_weights_and_is_measured_with_the_final_ones(tiny_model, tmp_path, staleness):
    run = train(tiny_model, tmp_path, rollout={"max_staleness": staleness}, eval={"every": 4, "samples": 1})
    log = RunLog(run=run, name="", owner=None, info=run.info, config={}, metrics=run.metrics, evals={}, best_step=None)
    for line, digits, coin in zip(run.metrics, [0.5, 1, 1.5, 2], [-1, -0.5, 0, 0], strict=True):
        assert (line["reward_weight/digits"], line["reward_weight/coin"]) == pytest.approx((digits, coin))
        assert line["reward/mean"] == pytest.approx(2 * line["reward/digits"])
        group = [e for e in run.episodes if (e["step"], e["group"]) == (line["step"], 0)]
        totals = [digits * e["rewards"]["digits"] + coin * e["rewards"]["coin"] for e in group]
        assert [e["advantage"] for e in group] == pytest.approx([total - sum(totals) / 4 for total in totals])
        assert _weights(group[0], log) == pytest.approx({"digits": digits, "coin": coin})
    first, last = run.evals
    assert first["rule"] == last["rule"] and first["avg"] == pytest.approx(first["rewards"]["digits"])
    assert last["change"] is not None
    assert "Scheduled reward weights" in covey.report(run).read_text()


def test_a_resumed_run_goes_on_with_the_schedule(tiny_model, tmp_path):
    with runs.killed_after(3):
        train(tiny_model, tmp_path / "resumed")
    runs.assert_same_run(train(tiny_model, tmp_path / "resumed"), train(tiny_model, tmp_path / "whole"))


def test_the_update_equals_a_replay(tiny_model, tmp_path):
    run = train(tiny_model, tmp_path, train=replay.ONE_STEP, algorithm={"preset": "quatro"})
    replay.assert_update_matches(run, tiny_model)


def test_a_rollout_part_grades_with_the_step_s_weights(tiny_model, tmp_path):
    line = train(tiny_model, tmp_path, steps=2, algorithm={"preset": "slate"}).metrics[0]
    scores = [e["rewards"]["step"] for e in covey.load_run(tmp_path).episodes if e["step"] == 1]
    assert line["reward_weight/coin"] == -1 and min(scores) < 0


def test_a_control_mutes_a_schedule_and_a_scorer_too():
    rewards = [{"name": "math", "schedule": {"start": 0.5}}]
    config = covey.Config(task={"name": "arithmetic"}, rewards=rewards, algorithm=covey.preset("repirl"))
    control = _with_random_reward(config, load_data(config.task, seed=0, rewards=config.rewards))
    assert [reward.usual_weight for reward in control.rewards] == [0, 1] and control.algorithm.scorer is None
