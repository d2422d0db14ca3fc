"""Each finding, brought about in a real run of the tiny model."""

import pytest
from runs import ROWS, TEST_ROWS, coin, config, digits, killed_after

import covey
from covey.learner.learner import Learner

ROOMY = {"max_new_tokens": 60}  # the tiny model stops by chance, about once in twenty tokens


def brief(completions, **_):
    return [len(text) < 10 for text in completions]


def letters(completions, **_):
    return [sum(map(str.isalpha, text)) / max(len(text), 1) for text in completions]


def constant(completions, **_):
    return [0.35] * len(completions)


def never(completions, **_):
    return [0] * len(completions)


def weighted(function, weight=1.0):
    return {"name": function, "weight": weight, "in_process": True}


@pytest.fixture
def train(tiny_model, tmp_path):
    def run(*rewards, test=None, resume=False, on_step=None, **sections):
        listed = [weighted(reward) if callable(reward) else reward for reward in rewards]
        settings = config(tiny_model, log={"report": False}, **sections)
        out = tmp_path / "run"
        return covey.train(settings, data=ROWS, test=test, rewards=listed, out=out, resume=resume, on_step=on_step)

    return run


def found(run):
    return {finding.kind: finding for finding in run.findings}


def test_a_healthy_run_has_no_findings_and_no_warnings(train, capsys):
    run = train(
        brief,
        weighted(coin, 0.5),
        test=TEST_ROWS,
        rollout=ROOMY,
        train={"steps": 12, "learning_rate": 3e-3},
        eval={"every": 6, "samples": 2},
    )
    assert run.evals[-1]["avg"] > run.evals[0]["avg"]
    assert run.findings == []
    assert "warning" not in capsys.readouterr().err


@pytest.mark.parametrize("algorithm", [{}, {"entropy_bonus": 0.01}])
def test_a_reward_that_never_varies_is_said_once_whether_or_not_there_is_a_gradient(train, capsys, algorithm):
    run = train(constant, algorithm=algorithm, train={"steps": 7})
    assert bool(run.metrics[-1]["grad_norm"]) == bool(algorithm)
    assert found(run)["no-signal"].step == 5
    assert capsys.readouterr().err.count("all got the same reward") == 1


def test_groups_of_one_are_no_fault_where_the_estimator_needs_no_group(train):
    run = train(digits, algorithm={"advantage": "reinforce"}, rollout={"group_size": 1, "prompts": 8})
    assert all(line["groups/constant"] == 1 for line in run.metrics)
    assert "no-signal" not in found(run)


def test_cut_off_responses_are_found_in_a_short_run(train, capsys):
    run = train(coin, rollout={"max_new_tokens": 3})
    assert list(found(run)) == ["cut-off"]
    assert "Raise rollout.max_new_tokens from 3." in capsys.readouterr().err


def test_entropy_collapses_at_a_high_learning_rate(train, capsys):
    def starts_with_a_digit(completions, **_):
        return [text[:1].isdigit() for text in completions]

    run = train(
        weighted(never, 0),
        starts_with_a_digit,
        task={"success": {"reward": "never"}},
        rollout={"max_new_tokens": 1, "group_size": 8},
        train={"steps": 20, "learning_rate": 0.1},
    )
    assert run.metrics[0]["entropy"] > 2
    assert "train.learning_rate" in found(run)["entropy-collapse"].advice
    assert capsys.readouterr().err.count("Entropy has collapsed") == 1


def test_a_learner_at_another_temperature_than_the_sampler_is_found_at_once(train, monkeypatch, capsys):
    made = Learner.__init__
    monkeypatch.setattr(
        Learner, "__init__", lambda own, *given, **named: made(own, *given[:3], 1.5, *given[4:], **named)
    )
    assert found(train(digits))["sampler-gap"].step == 1
    assert capsys.readouterr().err.count("The sampler and the learner disagree") == 1


@pytest.mark.parametrize(("preset", "drowned"), [("grpo", True), ("gdpo", False)])
def test_a_reward_on_a_larger_scale_drowns_another_unless_each_is_normalised(train, preset, drowned):
    def points(completions, **_):
        return [100 * value for value in coin(completions)]

    finding = found(train(points, digits, algorithm={"preset": preset})).get("drowned-reward")
    assert (finding is not None and "'points' drowns out 'digits'" in finding.text) == drowned


def test_a_reward_that_pulls_against_the_held_out_score_is_found(train, capsys):
    run = train(
        digits,
        weighted(letters, 0),
        test=TEST_ROWS,
        task={"success": {"reward": "letters", "mean": True}},
        rollout={"group_size": 8},
        train={"steps": 8},
        eval={"every": 8},
    )
    before, after = (f"{line['avg']:.3g}" for line in run.evals)
    assert f"fell from {before} to {after}" in found(run)["held-out-worsens"].text
    assert "the training reward rose" in capsys.readouterr().err


@pytest.mark.parametrize(("key", "value", "off"), [("top_p", 0.8, 1), ("top_k", 5, 0)])
def test_top_p_or_top_k_in_training_is_found_at_the_first_step(train, key, value, off):
    finding = found(train(digits, rollout={key: value}))["narrowed-sampling"]
    assert finding.step == 1
    assert f"rollout.{key} = {off}" in finding.advice


def test_a_resumed_run_counts_the_steps_before_it_and_not_those_that_were_dropped(train, capsys):
    settings = {"train": {"steps": 6, "save_every": 3}}
    with killed_after(4):
        train(constant, **settings)
    assert "no learning signal" not in capsys.readouterr().err
    train(constant, resume=True, **settings)
    assert "no learning signal in steps 1 to 5" in capsys.readouterr().err
