"""Sampling the next batch while this one is learnt."""

import threading

import pytest
import runs
import tiny
from transformers import AutoModelForCausalLM

import covey
from covey.learner.learner import Learner


def train(model, out, staleness, steps=6, reward=runs.coin, **options):
    settings = runs.config(
        model,
        rollout={"max_staleness": staleness},
        train={"steps": steps, "save_every": 1, "keep_checkpoints": 6},
        eval={"every": 3, "samples": 1},
    )
    rewards = [{"name": reward, "in_process": True}]
    return covey.train(settings, data=runs.ROWS, test=runs.TEST_ROWS[:2], rewards=rewards, out=out, **options)


@pytest.mark.parametrize(
    ("bound", "expected"), [(1, [0, 1, 1, 1, 1, 1]), (2, [0, 1, 2, 1, 2, 1]), (4, [0, 1, 2, 3, 4, 1])]
)
def test_each_batch_comes_from_the_weights_that_its_staleness_names(tiny_model, tmp_path, bound, expected, monkeypatch):
    """The evaluation after step 3 uses the latest weights, and leaves the schedule as it would be without it."""
    batches, weights, learn = [], [], Learner.start_step

    def recorded(self, groups, step):
        batches.append([episode.turns[0] for group in groups for episode in group.episodes])
        weights.append({name: weight.clone() for name, weight in self.policy.model.state_dict().items()})
        return learn(self, groups, step)

    monkeypatch.setattr(Learner, "start_step", recorded)
    run, oracle = train(tiny_model, tmp_path / "run", bound), AutoModelForCausalLM.from_pretrained(tiny_model)
    assert [line["staleness"] for line in run.metrics] == expected
    for done, (turns, line) in enumerate(zip(batches, run.metrics, strict=True)):
        oracle.load_state_dict(weights[done - line["staleness"]])
        for turn in turns:
            logprobs, _ = tiny.logprobs(oracle, turn.prompt_ids, turn.response_ids)
            assert turn.logprobs == pytest.approx(logprobs.tolist(), abs=1e-4)
        assert (line["sampler_gap"] > 0.01) == bool(line["staleness"])


def test_the_next_batch_is_graded_before_this_one_is_learnt_and_a_resume_skips_no_problem(
    tiny_model, tmp_path, monkeypatch
):
    graded, learn = threading.Semaphore(0), Learner.start_step

    def coin(completions, **_):
        if len(completions) == 8:  # not an evaluation
            graded.release()
        return runs.coin(completions)

    def only_after_the_next_batch(self, groups, step):
        for _ in range({1: 2, 2: 1}.get(step, 0)):
            assert graded.acquire(timeout=60)
        return learn(self, groups, step)

    def crash(line):
        if line["step"] == 2:
            raise KeyError

    with monkeypatch.context() as patched, pytest.raises(KeyError):
        patched.setattr(Learner, "start_step", only_after_the_next_batch)
        train(tiny_model, tmp_path / "run", 1, 4, coin, on_step=crash)
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("covey-sampling")]
    resumed, plain = (
        train(tiny_model, tmp_path / "run", 1, 4, coin, resume=True),
        train(tiny_model, tmp_path / "plain", 0, 4),
    )
    assert [line["problem_id"] for line in resumed.episodes] == [line["problem_id"] for line in plain.episodes]
    assert "staleness" not in plain.metrics[0]
