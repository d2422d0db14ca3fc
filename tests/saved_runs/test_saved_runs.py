"""Runs of every format. If one of these tests fails, users' runs would too: mend the code, not them."""

import json
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from runs import command, weights
from safetensors.torch import load_file
from saved_runs.make import ROOT, rebased
from transformers import AutoModelForCausalLM

import covey
from covey.run.reader import FORMAT


@pytest.fixture(params=range(1, FORMAT + 1), ids="format-{}".format)
def version(request):
    return request.param


@pytest.fixture(params=["full", "lora"])
def run(request, version, tmp_path):
    project = tmp_path / "project"
    return covey.load_run(rebased(Path(__file__).parent / f"format-{version}", project, ROOT, project) / request.param)


def test_it_opens_reports_and_exports(run, tmp_path):
    assert [[line["step"] for line in log] for log in (run.metrics, run.evals)] == [[1, 2], [0, 2]]
    assert len(run.episodes) == 8 and list(run.checkpoints) == [2] and run.findings == []
    assert covey.Run(str(run.path)).metrics == run.metrics
    assert command("report", run.path).exit_code == 0
    assert run.episodes[0]["prompt"] in (run.path / "report.html").read_text()

    start = AutoModelForCausalLM.from_pretrained(run.path.parent / "start")
    if run.path.name == "lora":
        expected = PeftModel.from_pretrained(start, run.model_path).merge_and_unload()
    else:
        expected = AutoModelForCausalLM.from_pretrained(run.model_path)
    result = command("export", run.path, tmp_path / "plain", "--step", 2)
    assert result.exit_code == 0, result.stderr
    exported = AutoModelForCausalLM.from_pretrained(tmp_path / "plain")
    torch.testing.assert_close(exported.state_dict(), expected.state_dict())


def test_it_resumes(run, version):
    """Samples may differ between versions, so step 3 is checked by its problems and by AdamW's formulas."""
    logged, result = run.metrics, weights(run.model_path)
    resumed = command("train", "--out", run.path, "--resume", "train.steps=3")
    assert resumed.exit_code == 0 and "resuming after step 2" in resumed.stderr, resumed.stderr
    assert run.metrics[:2] == logged and [line["step"] for line in run.evals] == [0, 2, 3]
    assert (run.evals[-1]["change"] is None) == (version == 1)  # format 1 guessed another rule for this reward
    assert run.info["format"] == FORMAT and run.info["inputs"]["edits"] == []
    problems = json.loads((run.path.parent / "problems-of-step-3.json").read_text())[run.path.name]
    assert [line["problem_id"] for line in run.episodes if line["step"] == 3] == problems
    assert not any(weight.equal(result[name]) for name, weight in weights(run.model_path).items())

    critic = [("critic", "critic_optimizer")] * (run.path.name == "full")
    for stems in [("weights", "optimizer"), *critic]:
        (old, old_moments), (new, new_moments) = (
            [load_file(run.checkpoints[step] / f"{stem}.safetensors") for stem in stems] for step in (2, 3)
        )
        for name in old:
            mean, square = (new_moments[f"{name}.{key}"] for key in ("exp_avg", "exp_avg_sq"))
            gradient = (mean - 0.9 * old_moments[f"{name}.exp_avg"]) / 0.1
            expected = 0.999 * old_moments[f"{name}.exp_avg_sq"] + 0.001 * gradient**2
            torch.testing.assert_close(square, expected, rtol=1e-3, atol=1e-12)
            update = 1e-2 * mean / (1 - 0.9**3) / ((square / (1 - 0.999**3)).sqrt() + 1e-8)
            torch.testing.assert_close(new[name], old[name] - update)


@pytest.mark.parametrize(("version", "run"), [(1, "lora")], indirect=True)
def test_it_may_be_given_a_decimal_mark_once(run):
    resumed = command("train", "--out", run.path, "--resume", "train.steps=3", "task.decimal_mark=.")
    assert resumed.exit_code == 0, resumed.stderr
    refused = command("train", "--out", run.path, "--resume", "train.steps=4", "task.decimal_mark=,")
    assert refused.exit_code == 2 and "task.decimal_mark: is ," in refused.stderr


@pytest.mark.parametrize(("version", "run"), [(1, "lora")], indirect=True)
def test_it_keeps_its_task_defaults(run):
    for steps in (3, 4):
        resumed = command("train", "--out", run.path, "--resume", f"train.steps={steps}")
        assert resumed.exit_code == 0, resumed.stderr
        assert covey.load_run(run.path).config["task"]["defaults_version"] == 1


@pytest.mark.parametrize(("version", "run"), [(1, "full")], indirect=True)
def test_it_keeps_its_critics_head_and_so_does_a_branch(run, tmp_path):
    branched = command("train", "--from", run.path, "--out", tmp_path / "branch", "train.steps=3")
    assert branched.exit_code == 0, branched.stderr
    refused = command("train", "--out", run.path, "--resume", "train.steps=3", "critic.head=least-squares")
    assert refused.exit_code == 2 and "critic.head: is least-squares" in refused.stderr
    without_head = tmp_path / "run.toml"
    without_head.write_text((run.path / "config.toml").read_text())
    for steps in (3, 4):
        resumed = command("train", without_head, "--out", run.path, "--resume", f"train.steps={steps}")
        assert resumed.exit_code == 0, resumed.stderr
    assert {covey.load_run(path).config["critic"]["head"] for path in (run.path, tmp_path / "branch")} == {"gradient"}


@pytest.mark.parametrize(("version", "run"), [(1, "lora")], indirect=True)
def test_a_branch_that_adds_a_critic_gets_todays_head(run, tmp_path):
    result = command("train", "--from", run.path, "--out", tmp_path / "new", "train.steps=3", "algorithm.preset=ppo")
    assert result.exit_code == 0, result.stderr
    assert covey.load_run(tmp_path / "new").config["critic"]["head"] == "least-squares"
