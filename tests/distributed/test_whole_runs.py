"""Runs of two processes: their folders, their checkpoints, and the death of a rank."""

import shutil

import pytest
import replay
import runs
import tiny
from distributed import whole_runs
from distributed.launch import torchrun
from runs import assert_same_figures, command, same_weights, untimed

import covey

FATAL = """
import os, signal, zlib

def coin(completions, trainer_state, **_):
    first_attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT") == "0"
    if first_attempt and os.environ["RANK"] == "1" and trainer_state.global_step == 3:
        os.kill(os.getpid(), signal.SIGKILL)
    return [zlib.crc32(text.encode()) % 2 for text in completions]
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    tiny.save(folder / "start")
    tiny.save(folder / "teacher", "qwen3", seed=1)
    whole_runs.distilled(folder, "taught-alone")
    whole_runs.train(folder, "one-then-two", 2)
    status, _, said = torchrun(2, whole_runs.__file__, folder)
    assert status == 0, said
    whole_runs.train(folder, "two-then-one", 4)
    whole_runs.train(folder, "one", 4)
    return folder


def assert_close(actual, expected, start):
    actual, expected = runs.weights(actual), runs.weights(expected)
    moved = sum((expected[name] - start.get(name, 0)).square().sum() for name in expected)
    assert moved > 1e-5
    assert sum((actual[name] - expected[name]).square().sum() for name in expected) < 1e-6 * moved


@pytest.mark.parametrize("name", ["two", "two-then-one", "one-then-two"])
def test_any_number_of_processes_gives_one_processs_run(folder, name):
    actual, expected = covey.load_run(folder / name), covey.load_run(folder / "one")
    assert [line["turns"] for line in actual.episodes] == [line["turns"] for line in expected.episodes]
    assert [line["scores"] for line in actual.evals] == [line["scores"] for line in expected.evals]
    assert_same_figures(untimed(actual.metrics), untimed(expected.metrics))
    assert_close(actual.model_path, expected.model_path, runs.weights(folder / "start"))


@pytest.mark.parametrize("preset", ["slate", "thinking-seeds"])
def test_two_processes_branch_as_one_does_and_resume_exactly(folder, preset):
    whole, resumed = (covey.load_run(folder / f"{preset}-{name}") for name in ("whole", "resumed"))
    runs.assert_same_run(resumed, whole)
    alone = whole_runs.branched(folder, "alone", 4, preset)
    assert [line["turns"] for line in whole.episodes] == [line["turns"] for line in alone.episodes]
    assert_same_figures(untimed(whole.metrics), untimed(alone.metrics))


@pytest.mark.parametrize("preset", ["dart", "r2po"])
def test_two_processes_train_named_sets_as_one_does_and_resume_exactly(folder, preset):
    whole, resumed = (covey.load_run(folder / f"{preset}-{name}") for name in ("whole", "resumed"))
    runs.assert_same_run(resumed, whole)
    assert all(line["grad_norm"] > 0 for line in whole.metrics)
    assert_same_figures(untimed(whole.metrics), untimed(whole_runs.with_sets(folder, "alone", 4, preset).metrics))


def test_two_processes_train_a_scorer_as_one_does_and_resume_exactly(folder):
    whole, resumed = (covey.load_run(folder / f"repirl-{name}") for name in ("whole", "resumed"))
    runs.assert_same_run(resumed, whole)
    assert all(line["scorer/grad_norm"] > 0 for line in whole.metrics)
    assert_same_figures(untimed(whole.metrics), untimed(whole_runs.with_scorer(folder, "alone", 3).metrics))


@pytest.mark.parametrize("name", ["taught", "served"])
def test_two_processes_distil_as_one_does(folder, name):
    actual, expected = covey.load_run(folder / name), covey.load_run(folder / "taught-alone")
    assert_same_figures(untimed(actual.metrics), untimed(expected.metrics))
    assert actual.evals[-1]["scores"] == pytest.approx(expected.evals[-1]["scores"], abs=1e-4)
    assert_close(actual.model_path, expected.model_path, runs.weights(folder / "start"))


def test_two_processes_train_an_agent_as_a_replay_does(folder):
    replay.assert_update_matches(covey.load_run(folder / "agent"), folder / "start")


def test_resuming_with_as_many_processes_is_exact(folder):
    assert same_weights(folder / "two-then-two/model", folder / "two/model")


def test_a_sharded_checkpoint_exports_as_one_model(folder, tmp_path):
    run = shutil.copytree(folder / "two", tmp_path / "run")
    shutil.rmtree(run / "model")
    checkpoint = covey.load_run(run).checkpoints[4]
    assert len(list(checkpoint.glob("weights.*-of-00002.safetensors"))) == 2
    assert command("export", run, tmp_path / "whole").exit_code == 0
    assert same_weights(tmp_path / "whole", folder / "two/model")
    (checkpoint / "weights.00001-of-00002.safetensors").unlink()
    result = command("export", run, tmp_path / "torn")
    assert result.exit_code == 2 and "weights.00001-of-00002.safetensors is missing" in result.stderr


def test_one_ranks_damaged_file_sends_all_back_a_checkpoint(folder):
    assert (folder / "damaged/checkpoints/damaged-step-000004").is_dir()
    assert same_weights(folder / "damaged/model", folder / "two/model")


def test_lora(folder):
    alone = whole_runs.train(folder, "lora-alone", 4, lora_rank=2, preset="grpo")
    start = {name: weight for name, weight in runs.weights(alone.model_path).items() if "lora_A" in name}
    assert_close(folder / "lora/model", alone.model_path, start)


def test_a_curriculum_and_an_edit_with_a_resume(folder):
    actual, expected = covey.load_run(folder / "edited"), whole_runs.edited(folder, "edited-alone")
    assert expected.metrics[-1]["reordered"] > 0 and expected.metrics[-1]["edited"] > 0
    assert actual.episodes == expected.episodes
    assert [line["grad_norm"] for line in actual.metrics] == pytest.approx(
        [line["grad_norm"] for line in expected.metrics], rel=1e-3
    )


def test_asynchronous_ranks_pass_a_slow_group_and_train_on_each_problem_once(folder):
    run = covey.load_run(folder / "asynchronous")
    steps = {line["problem_id"]: line["step"] for line in run.episodes}
    assert steps.keys() == {f"data:{row}" for row in range(1, 16)} and len(run.episodes) == 30
    assert steps["data:1"] == 3 and max(line["staleness/max"] for line in run.metrics) == 2


def test_bfloat16_checkpointing_and_overlap_together(folder):
    alone = whole_runs.train(folder, "as-on-a-gpu", 1, changes=whole_runs.AS_ON_GPUS)
    two = covey.load_run(folder / "as-on-gpus")
    for name in ("grad_norm", "critic/grad_norm"):
        assert two.metrics[0][name] == pytest.approx(alone.metrics[0][name], rel=0.05)
    overlapping = covey.load_run(folder / "overlapping")
    assert max(line["staleness/max"] or 0 for line in overlapping.metrics) == 1
    assert {weight.dtype for weight in runs.weights(overlapping.model_path).values()} == {tiny.model().dtype}


def test_ranks_with_different_data_all_refuse(folder):
    assert ["different data" in (folder / f"other-data.{rank}.txt").read_text() for rank in (0, 1)] == [True, True]


def test_a_killed_rank_ends_the_job_and_a_restart_resumes_it(tiny_model, tmp_path):
    train = {"steps": 5, "save_every": 2, "optimizer": "sgd"}
    file = runs.write_project(tmp_path, tiny_model, train=train, rewards=[{"name": "mine.py:coin", "in_process": True}])
    (tmp_path / "mine.py").write_text(FATAL)
    status, out, said = torchrun(2, "-m", "covey", "train", file, "--out", tmp_path / "run", restarts=1)
    assert status == 0, said
    assert "resuming after step 2" in said  # torchrun may kill the survivor before its error; see test_failing_alone.py
    assert out.count("The model is in") == 1
    assert [line["step"] for line in covey.load_run(tmp_path / "run").metrics] == [1, 2, 3, 4, 5]
    assert_close(tmp_path / "run/model", covey.train(file, out=tmp_path / "one").model_path, tiny.model().state_dict())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("eval", "runs in one process"),
        ("train --dry-run", "runs in one process"),
        ("train model.device=cuda:1", "auto"),
    ],
)
def test_what_several_processes_cannot_do_is_refused(arguments, message, monkeypatch):
    for name, value in {"RANK": "0", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1"}.items():
        monkeypatch.setenv(name, value)
    result = command(*arguments.split())
    assert result.exit_code == 2 and message in result.stderr
