"""A few steps of SmolLM2-135M-Instruct."""

from pathlib import Path

import pytest
import tiny
import torch
from runs import command
from transformers import AutoModelForCausalLM, AutoTokenizer

import covey
from covey.model.config import DEFAULT_MODEL

pytestmark = pytest.mark.real_model


def test_a_step_on_gsm8k_has_plain_transformers_gradient_and_exports(shared_data, tmp_path):
    settings = [
        f"task.train={shared_data}/gsm8k/train.jsonl",
        f"task.test={shared_data}/gsm8k/test.jsonl",
        "rewards=['math', {name = 'vowels.py:vowels'}]".replace("vowels.py", str(tmp_path / "vowels.py")),
        *"rollout.prompts=1 rollout.group_size=4 rollout.max_new_tokens=8 rollout.temperature=1.2".split(),
        *"train.steps=1 train.optimizer=sgd train.learning_rate=1 train.max_grad_norm=0 eval.every=0".split(),
    ]
    (tmp_path / "vowels.py").write_text("def vowels(completions):\n    return [c.count('e') for c in completions]\n")
    example = Path(__file__).parents[2] / "examples/gsm8k.toml"
    assert command("train", example, *settings, "--out", tmp_path / "run").exit_code == 0
    assert command("export", tmp_path / "run", tmp_path / "plain").exit_code == 0
    run = covey.load_run(tmp_path / "run")
    assert run.metrics[0]["sampler_gap"] < 1e-4

    base = AutoModelForCausalLM.from_pretrained(DEFAULT_MODEL, dtype=torch.float32)
    for episode in run.episodes:
        [turn] = episode["turns"]
        logprobs, _ = tiny.logprobs(base, turn["prompt_ids"], turn["response_ids"], 1.2)
        (-episode["advantage"] * logprobs.mean() / 4).backward()
    trained = AutoModelForCausalLM.from_pretrained(tmp_path / "plain")
    pairs = list(zip(base.parameters(), trained.parameters(), strict=True))
    error = torch.stack([(old - old.grad - new).norm() for old, new in pairs]).norm()
    assert error < 1e-3 * run.metrics[0]["grad_norm"]
    assert AutoTokenizer.from_pretrained(tmp_path / "plain").chat_template


def test_the_quickstart_runs_and_sums_up(tmp_path):
    smaller = "train.steps=1 task.test_size=4 rollout.prompts=1 model.lora_rank=4".split()
    result = command("train", *smaller, "--out", tmp_path / "run")
    assert result.exit_code == 0
    for text in ("before", "after", "accuracy", "truncated", "What is", "Next:"):
        assert text in result.stdout


def test_a_model_that_is_not_on_the_hub(tmp_path):
    result = command("train", "model.name=HuggingFaceTB/no-such-model", "--out", tmp_path / "run")
    assert result.exit_code == 2
    assert "model.name: HuggingFaceTB/no-such-model" in result.stderr
