"""Whole jobs on a GPU, as users run them. Every one that takes the fast path has also passed the self-check there."""

import math
import warnings

import card
import pytest
import real_sizes
import runs
import tiny
import tiny_vision
import torch
import transformers
from card import DEVICE, ON_GPU
from distributed.launch import torchrun
from transformers import AutoModelForCausalLM

import covey
from covey.model.families import family_of

pytestmark = card.MARKS
# A GPU needs neither setting.
DEFAULTS = {} if ON_GPU else {"device": "cpu", "precision": "bfloat16"}
COIN = {"name": "mine.py:coin", "in_process": True}


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    return real_sizes.save("small" if ON_GPU else "tiny", DEVICE, tmp_path_factory.mktemp("start"))


def ids_hash(completion_ids, **_):
    return [hash(tuple(ids)) % 100 / 100 for ids in completion_ids]


def train(start, out, *, model=None, data=runs.ROWS, environment=None, **sections):
    """Train for three steps. A warning is noted and not raised, which the self-check would catch."""
    settings = {"rollout": {"max_new_tokens": 24}, "train": {"learning_rate": 1e-5}}
    settings |= {name: settings.get(name, {}) | section for name, section in sections.items()}
    config = runs.config(start, **settings) | {"model": {"name": start} | DEFAULTS | (model or {})}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        run = covey.train(config, data=data, rewards=[ids_hash], environment=environment, out=out)
    assert not [str(each.message) for each in caught if "which is slower" in str(each.message)]
    return run


def assert_trained(run, steps=3, precision="bfloat16", path="fast", gap=0.02):
    assert (len(run.metrics), run.info["precision"], run.info["path"]) == (steps, precision, path)
    if ON_GPU and path == "fast":
        assert run.info["kernels"].endswith("-triton")
    assert all(line["sampler_gap"] < gap and 0 < line["grad_norm"] < math.inf for line in run.metrics)


def skip_if_transformers_is_too_old(folder):
    needed = family_of(transformers.AutoConfig.from_pretrained(folder)).since_transformers
    if tuple(map(int, transformers.__version__.split(".")[:2])) < needed:
        pytest.skip("its fast path needs transformers {}.{}".format(*needed))


def succeeding(*arguments):
    result = runs.command(*arguments)
    assert result.exit_code == 0 and "which is slower" not in result.stderr, result.stderr
    return result


@pytest.mark.parametrize(
    "sections",
    [
        pytest.param({}, id="defaults"),
        pytest.param({"model": {"lora_rank": 8}}, id="lora"),
        pytest.param({"model": {"precision": "float32"}}, id="float32"),
        pytest.param({"model": {"precision": "float16"}}, id="float16"),
        pytest.param({"model": {"fast_path": False}}, id="plain"),
        pytest.param({"model": {"quantize": "nf4", "lora_rank": 8}}, id="qlora"),
        pytest.param({"model": {"quantize": "nf4", "lora_rank": 8, "precision": "float16"}}, id="qlora-float16"),
        pytest.param({"train": {"optimizer": "adamw-8bit"}}, id="8-bit"),
        pytest.param({"train": {"activation_checkpointing": True, "micro_batch_tokens": 64}}, id="checkpointing"),
        pytest.param({"rollout": {"top_k": 20, "top_p": 0.9, "temperature": 0.7}}, id="top-k"),
        pytest.param(
            {"algorithm": {"preset": "lpo-forward", "entropy_bonus": 0.01}, "train": {"updates": 2}}, id="lpo"
        ),
    ],
)
def test_a_setting_trains(start, sections, tmp_path):
    model = sections.get("model", {})
    if "quantize" in model or "optimizer" in sections.get("train", {}):
        pytest.importorskip("bitsandbytes")
    path = "fast" if model.get("fast_path", True) else "plain"
    assert_trained(train(start, tmp_path, **sections), precision=model.get("precision", "bfloat16"), path=path)


def test_a_quantised_model_too_large_to_copy_is_decoded_as_it_is(start, tmp_path, monkeypatch):
    pytest.importorskip("bitsandbytes")
    monkeypatch.setattr("covey.model.inference.is_packed", lambda _: False)
    assert_trained(train(start, tmp_path, model={"quantize": "nf4", "lora_rank": 8}))


class Talk(covey.Environment):
    instant, max_turns = True, 4

    def step(self, reply):
        return covey.Step(f"you said {len(reply)} characters, and there is more to say")


def test_episodes_of_several_turns_train(start, tmp_path):
    run = train(start, tmp_path, environment=Talk)
    assert_trained(run)
    assert all(len(episode["turns"]) == 4 for episode in run.episodes)


@pytest.mark.parametrize("architecture", [*tiny.FAST, *tiny.OTHER_FAST])
def test_a_family_trains_on_the_fast_path(architecture, tmp_path):
    # With heads of 16, the soft cap and the windows of these two take FlexAttention.
    wider = {"head_dim": 16} if architecture in ("gemma2", "gpt_oss") else {}
    skip_if_transformers_is_too_old(start := tiny.save(tmp_path / "start", architecture, **wider))
    assert_trained(train(start, tmp_path / "run"), gap=0.1)


@pytest.mark.parametrize("family", ["idefics3", "qwen2_5_vl", "qwen3_vl", "qwen3_5", "gemma4"])
def test_a_model_trains_on_images(family, seeing_model, tmp_path):
    skip_if_transformers_is_too_old(seeing_model(family))
    rows = [{"prompt": "what", "image": tiny_vision.random_image(seed).open()} for seed in range(3)]
    assert_trained(train(seeing_model(family), tmp_path, data=rows, model={"train_vision": True}), gap=0.1)


@pytest.fixture
def project(start, tmp_path):
    sections = {"rollout": {"max_new_tokens": 40}, "train": {"steps": 2, "learning_rate": 1e-4}, "rewards": [COIN]}
    file = runs.write_project(tmp_path, start, eval={"every": 2, "samples": 2}, **sections)
    given = [f"model.{name}={value}" for name, value in DEFAULTS.items()]
    return [file, *given, "algorithm.preset=evpo", "algorithm.kl=0.01"]


@pytest.mark.parametrize("setting", ["train.optimizer=adamw-8bit", "model.lora_rank=8", "rollout.max_staleness=1"])
def test_a_run_with_a_critic_and_a_reference_resumes(project, setting, tmp_path):
    if "8bit" in setting:
        pytest.importorskip("bitsandbytes")
    for steps in (2, 4):
        succeeding("train", *project, setting, f"train.steps={steps}", "--out", tmp_path / "run", "--resume")
    assert_trained(covey.load_run(tmp_path / "run"), 4, gap=0.1)


@pytest.mark.parametrize("rank", [0, 8])
def test_a_trained_model_is_evaluated_and_exported(project, start, rank, tmp_path):
    run, exported = tmp_path / "run", tmp_path / "exported"
    settings = [*project, f"model.lora_rank={rank}", "algorithm.preset=grpo"]
    assert "It fits." in succeeding("train", *settings, "--dry-run").stdout
    succeeding("train", *settings, "--out", run)
    succeeding("eval", run, "eval.temperature=0", "eval.samples=1")
    succeeding("eval", run, "eval.guide.gamma=0.2", "eval.guide.tau=0", "eval.top_p=0.9")  # two models in step
    succeeding("export", run, exported)
    before, after = (AutoModelForCausalLM.from_pretrained(each, dtype=torch.float32) for each in (start, exported))
    change = after.model.layers[0].mlp.up_proj.weight - before.model.layers[0].mlp.up_proj.weight
    assert 0 < change.abs().max() < 1e-3


def test_a_lab_model_is_built_and_learns(tmp_path):
    given = [f"model.device={DEVICE.type}", "log.report=false"]
    config = covey.lab("tool-calls", overrides=given, out=tmp_path / "lab")
    succeeding("train", config, *given, "--out", tmp_path / "run")
    run = covey.load_run(tmp_path / "run")
    first, *_, last = (line for line in run.evals if line["set"] == run.evals[-1]["set"])
    print(f"Accuracy went from {first['avg']:.1%} {first['interval']} to {last['avg']:.1%} {last['interval']}.")
    assert run.info["path"] == "fast" and last["interval"][0] > first["interval"][1]


@pytest.mark.skipif(ON_GPU and torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_two_devices(project, tmp_path):
    status, _, said = torchrun(2, "-m", "covey", "train", *project, "--out", tmp_path / "run")
    assert status == 0 and "which is slower" not in said, said
    assert_trained(covey.load_run(tmp_path / "run"), 2, gap=0.1)
