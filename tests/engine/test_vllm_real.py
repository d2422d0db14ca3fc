"""Runs on a real vLLM, against plain transformers. They take minutes:

COVEY_TEST_VLLM=1 python -m pytest tests/engine/test_vllm_real.py
"""

import json
import os
import subprocess
import sys
from collections import Counter
from contextlib import closing
from importlib.util import find_spec

import httpx
import pytest
import runs
import tiny
import torch
import vllm_real
from distributed.launch import torchrun
from peft import LoraConfig, get_peft_model
from scipy.stats import chisquare
from transformers import AutoModelForCausalLM
from vllm_real import SMALL, RealServer, recorded_run

import covey
from covey.config.loading import configure
from covey.engine.protocol import Request, Sampling
from covey.engine.vllm import api
from covey.engine.vllm.opening import prepare_vllm
from covey.errors import EngineError
from covey.model.info import read_model_info
from covey.model.support import open_policy
from covey.utils.distributed import SINGLE_PROCESS

pytestmark = [
    pytest.mark.skipif(not os.environ.get("COVEY_TEST_VLLM"), reason="set COVEY_TEST_VLLM=1 to start real vLLMs"),
    pytest.mark.skipif(find_spec("vllm") is None, reason="vLLM is not installed"),
]

TEMPERATURE = 0.8
ROUNDING = 0.02 if torch.cuda.is_available() else 1e-4  # a GPU's attention kernel multiplies in TF32
STALE = 0.2
EMBEDDED = {"name": "vllm", "memory_share": 0.1, "options": SMALL}


def saved(folder, tied):
    """With the smallest heads that vLLM's kernels take."""
    shape = {"hidden_size": 128, "head_dim": 32, "intermediate_size": 128, "initializer_range": 0.1}
    return tiny.save(folder, max_position_embeddings=512, tie_word_embeddings=tied, **shape)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return saved(tmp_path_factory.mktemp("model"), tied=torch.cuda.is_available())  # a CPU server refuses a tied one


@pytest.fixture(scope="module")
def server(model, tmp_path_factory):
    server = RealServer(model, tmp_path_factory.mktemp("server") / "log")
    try:
        yield server.wait()
    finally:
        server.kill()


def served(server, **more):
    return {"name": "vllm", "servers": [server.url], **more}


def settings(model, engine, lora_rank=0, max_staleness=0, **sections):
    if lora_rank and engine and torch.cuda.is_available():
        pytest.skip("these tests compare in float32, and vLLM's adapter kernels on a GPU take only 16 bits")
    rollout = {"temperature": TEMPERATURE, "max_staleness": max_staleness}
    config = runs.config(model, engine=engine, rollout=rollout, **{"train": {"steps": 4}} | sections)
    config["model"] |= {"lora_rank": lora_rank, "precision": "float32"}
    return config


def gaps(model, run, version=None):
    """By step, how far a sampled log-prob is at most from transformers' under its own weights, or a version's."""
    record, plain = torch.load(run / "record.pt"), AutoModelForCausalLM.from_pretrained(model)
    if rank := covey.load_run(run).config["model"]["lora_rank"]:
        plain = get_peft_model(plain, LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear"))
    worst = {}
    for step, own, prompt, response, logprobs in record["turns"]:
        for each in set(own):
            weights = record["weights"][each if version is None else version]
            assert not plain.load_state_dict(weights, strict=False).unexpected_keys
            with torch.no_grad():
                expected, _ = tiny.logprobs(plain.eval(), prompt, response, TEMPERATURE)
            gap = (expected - torch.tensor(logprobs))[torch.tensor(own) == each].abs().max().item()
            worst[step] = max(worst.get(step, 0), gap)
    return worst


def assert_follows_the_weights(model, run):
    assert max(gaps(model, run).values()) < ROUNDING
    assert gaps(model, run, version=0)[4] > STALE


@pytest.mark.parametrize("lora_rank", [0, 4])
def test_a_servers_logprobs_follow_the_weights(model, server, tmp_path, lora_rank):
    recorded_run(settings(model, served(server), lora_rank, eval={"every": 2}), tmp_path)
    assert_follows_the_weights(model, tmp_path)
    run = covey.load_run(tmp_path)
    assert [line["step"] for line in run.evals] == [0, 2, 4]
    # Later steps have learnt the reward, and so have no gradient and no gap.
    assert all(line["sampler_gap"] < ROUNDING and line["sampler_capped"] == 0 for line in run.metrics[:2])


@pytest.mark.parametrize(
    ("lora_rank", "left_out"), [(0, "load_weights"), (0, "RESET_CACHE"), (4, "load_adapter")], ids=str
)
def test_they_would_not_without_each_part_of_the_push(model, server, tmp_path, monkeypatch, lora_rank, left_out):
    def leave_out(_):
        harmless = api.VERSION
        if left_out == "RESET_CACHE":
            monkeypatch.setattr(api, "read_success", lambda _: True)
        monkeypatch.setattr(api, left_out, harmless if left_out.isupper() else lambda *_: harmless)

    recorded_run(settings(model, served(server), lora_rank), tmp_path, on_step=leave_out)
    by_step = gaps(model, tmp_path)
    assert by_step[1] < ROUNDING and by_step[2] > STALE
    assert covey.load_run(tmp_path).metrics[1]["sampler_gap"] > ROUNDING


def test_later_turns_are_sampled_in_their_whole_context(model, server, tmp_path):
    recorded_run(settings(model, served(server)), tmp_path, chatty=True)
    assert len(torch.load(tmp_path / "record.pt")["turns"]) == 4 * 8 * 3
    assert_follows_the_weights(model, tmp_path)


def test_with_staleness_each_token_is_of_the_weights_that_it_records(model, server, tmp_path):
    recorded_run(settings(model, served(server), max_staleness=1), tmp_path)
    assert max(step - 1 - own[0] for step, own, *_ in torch.load(tmp_path / "record.pt")["turns"]) == 1
    assert_follows_the_weights(model, tmp_path)


@pytest.mark.parametrize(("top_k", "temperature"), [(0, 1.5), (5, TEMPERATURE)])
def test_tokens_are_drawn_from_the_distribution_whose_logprobs_are_given(model, server, top_k, temperature):
    config, prompt = configure(settings(model, served(server))), (0, 5, 6, 7)
    source = read_model_info(config.model)
    sampling = Sampling(max_new_tokens=1, stop_ids=source.stop_ids, temperature=temperature, top_k=top_k)
    with closing(prepare_vllm(config.engine, config.model, source, SINGLE_PROCESS, print)()) as engine:
        engine.update_weights(0, open_policy(config.model, source, 0)[0])
        [drawn, again] = engine.generate(
            [Request(prompt_ids=prompt, seeds=tuple(range(n))) for n in (600, 9)], sampling
        )
    with torch.no_grad():
        logits = AutoModelForCausalLM.from_pretrained(model)(torch.tensor([prompt])).logits[0, -1] / temperature
    kept = logits.topk(top_k or len(logits))
    expected = dict(zip(kept.indices.tolist(), kept.values.double().log_softmax(0).tolist(), strict=True))
    tokens = [completion.token_ids[0] for completion in drawn]
    assert [each.logprobs[0] for each in drawn] == pytest.approx([expected[token] for token in tokens], abs=ROUNDING)
    counts, shares = Counter(tokens), kept.values.double().softmax(0).numpy()
    assert chisquare([counts[token] for token in expected], len(tokens) * shares).pvalue > 1e-3
    assert [completion.token_ids[0] for completion in again] == tokens[:9]
    assert [not each.truncated for each in drawn] == [token in source.stop_ids for token in tokens]


def test_greedy_evaluation_of_an_adapter_is_the_local_engines(model, server, tmp_path):
    recorded_run(settings(model, {}, lora_rank=4), tmp_path)
    prompts, trained = [row["prompt"] for row in runs.ROWS], str(tmp_path / "model")
    local, theirs, untrained = (
        [turn.text for [turn] in covey.generate(settings(name, engine), prompts, temperature=0)]
        for name, engine in ((trained, {}), (trained, served(server)), (model, served(server)))
    )
    assert theirs == local != untrained


def test_eval_sft_and_compare_sample_from_the_server(model, server, tmp_path):
    project = runs.write_project(tmp_path, model, engine=served(server), eval={"every": 2, "temperature": 0.0})
    rows = "".join(json.dumps(row | {"completion": row["answer"]}) + "\n" for row in runs.ROWS)
    (tmp_path / "train.jsonl").write_text(rows)

    def label():
        return httpx.get(server.url + api.LABEL.route, trust_env=False).json()["weight_version"]

    figures = {}
    for name in ("vllm", "local"):
        figures[name] = json.loads(runs.command("eval", project, f"engine.name={name}", "--json").stdout)
        assert runs.command("sft", project, f"engine.name={name}", "--out", tmp_path / name).exit_code == 0
    assert label().endswith("-3")  # before the first step, and after the second and the third
    assert figures["vllm"]["scores"] == figures["local"]["scores"]
    theirs, local = (covey.load_run(tmp_path / name).evals for name in ("vllm", "local"))
    assert [line["example"] for line in theirs] == [line["example"] for line in local]

    arms = ("--vary", "algorithm.preset=grpo,rloo", "--seeds", 2)
    assert runs.command("compare", project, *arms, "--out", tmp_path / "compared").exit_code == 0
    assert label().endswith("-4")
    assert not json.loads((tmp_path / "compared/comparison.json").read_text())["failures"]


def test_a_server_killed_in_a_run_is_waited_for_and_given_the_weights(model, server, tmp_path):
    def kill(line):
        if line["step"] == 2:
            server.kill()
            server.start()

    recorded_run(settings(model, served(server), lora_rank=4), tmp_path, on_step=kill)
    assert_follows_the_weights(model, tmp_path)


def test_a_server_that_stays_down_stops_the_run_which_resumes(model, server, tmp_path):
    with pytest.raises(EngineError, match=r"(?s)was not back within 20 s.*Step 2 is saved"):
        config = settings(model, served(server, timeout=20))
        recorded_run(config, tmp_path, on_step=lambda line: line["step"] == 2 and server.kill())
    server.start()
    server.wait()
    recorded_run(settings(model, served(server)), tmp_path, resume=True)
    by_step = gaps(model, tmp_path)
    assert list(by_step) == [3, 4] and max(by_step.values()) < ROUNDING


def jobs(folder, **configs):
    listed = [
        {"config": config, "out": str(folder / name), "chatty": "turns" in name} for name, config in configs.items()
    ]
    return vllm_real.__file__, json.dumps(listed)


def test_in_this_process_one_run_after_another(tmp_path):
    model = saved(tmp_path / "start", tied=True)
    configs = {"full": settings(model, EMBEDDED, eval={"every": 2}), "turns": settings(model, EMBEDDED, lora_rank=4)}
    done = subprocess.run([sys.executable, *jobs(tmp_path, **configs)], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, ""), done.stderr[-3000:]
    for name in configs:
        assert_follows_the_weights(model, tmp_path / name)


@pytest.mark.skipif(torch.cuda.device_count() == 1, reason="each rank needs a GPU")
def test_under_torchrun(model, server, tmp_path):
    configs = {
        "served": settings(model, served(server), max_staleness=1, eval={"every": 2}),
        "served-lora": settings(model, served(server), lora_rank=4),
        "embedded": settings(model, EMBEDDED, eval={"every": 2}),
        "embedded-lora": settings(model, EMBEDDED, lora_rank=4),
    }
    status, _, said = torchrun(2, *jobs(tmp_path, **configs))
    assert status == 0, said[-3000:]
    assert "Traceback" not in said, said[said.find("Traceback") - 500 :][:5000]
    for name in configs:
        assert_follows_the_weights(model, tmp_path / name)
