"""The order of our calls to vLLM in this process, on a stand-in. test_vllm_real.py has the real one."""

import json
import sys
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import pytest
import tiny_vision
import torch
from safetensors.torch import load_file
from vllm_mock import mark_of

from covey.engine.config import EngineConfig
from covey.engine.protocol import Request, Sampling, StopStrings
from covey.engine.vllm import lifetime
from covey.engine.vllm.embedded import EmbeddedEngine
from covey.errors import EngineError
from covey.model.config import ModelConfig
from covey.model.info import read_model_info
from covey.model.placement import Placement
from covey.model.support import open_policy
from covey.utils.distributed import SINGLE_PROCESS


class Llm:
    """As the mock server's, its log-probs tell which weights it holds. It is its own `llm_engine`."""

    lost_in_memory = lost_in_files = ()

    def __init__(self, model, dtype, generation_config, logprobs_mode, hf_overrides, **_):
        assert hf_overrides == {"head_dtype": "float32"}
        assert (generation_config, logprobs_mode) == ("vllm", "processed_logprobs")
        self.llm_engine = self.engine_core = self
        self.model_config = SimpleNamespace(dtype=getattr(torch, dtype), max_model_len=128)
        self.weights, self.levels = load_file(Path(model, "model.safetensors")), []
        self.adapters, self.cached, self.asleep, self.asked, self.sampled = {}, None, set(), {}, 0

    def sleep(self, level):
        self.asleep = {"weights", "kv_cache"}
        self.levels.append(level)
        if level == 2:
            self.weights = {}

    def wake_up(self, tags):
        self.asleep -= set(tags)

    def collective_rpc(self, method, kwargs=None):
        assert "weights" not in self.asleep
        getattr(self, method)(**kwargs or {})

    def reset_weights(self):
        self.weights = {}

    def reload_weights(self, weights_iterator=None, weights_path=None):
        lost = self.lost_in_files if weights_path else self.lost_in_memory
        if weights_path:
            files = json.loads(Path(weights_path, "model.safetensors.index.json").read_text())["weight_map"]
            weights_iterator = ((name, load_file(Path(weights_path, file))[name]) for name, file in files.items())
        self.weights |= {name: weight.clone() for name, weight in weights_iterator if name not in lost}

    def add_lora(self, request):
        weights = load_file(Path(request.path, "adapter_model.safetensors"))
        self.adapters.setdefault(request.lora_int_id, mark_of(weights.values()))

    def remove_lora(self, number):
        del self.adapters[number]

    def reset_prefix_cache(self):
        self.cached = None
        return True

    def add_request(self, name, prompt, settings, lora_request):
        assert not self.asleep
        full = mark_of(self.weights.values()) * (1 if settings["temperature"] else 1e4)
        self.cached = self.cached or (self.adapters[lora_request.lora_int_id] if lora_request else full)
        self.asked[name] = settings, SimpleNamespace(token_ids=[], logprobs=[])

    def step(self):
        results = []
        for name, (settings, output) in list(self.asked.items()):
            self.sampled += 1
            output.token_ids.append(2)
            output.logprobs.append({2: SimpleNamespace(logprob=self.cached)})
            if finished := 2 in settings["stop_token_ids"] or len(output.token_ids) == settings["max_tokens"]:
                del self.asked[name]
            if finished or settings["output_kind"] == "cumulative":
                results.append(SimpleNamespace(request_id=name, finished=finished, outputs=[output]))
        return results

    def abort_request(self, names):
        for name in names:
            del self.asked[name]

    def shutdown(self):
        """It holds nothing."""


@pytest.fixture
def started(tiny_model, monkeypatch):
    package = SimpleNamespace(
        LLM=Llm,
        __version__="0.36.0",
        current_platform=SimpleNamespace(is_sleep_mode_available=lambda: True),
        LoRARequest=lambda _, number, path: SimpleNamespace(lora_int_id=number, path=path),
        SamplingParams=dict,
        RequestOutputKind=SimpleNamespace(FINAL_ONLY="final", CUMULATIVE="cumulative"),
    )
    for name in ("vllm", "vllm.platforms", "vllm.lora.request", "vllm.sampling_params"):
        monkeypatch.setitem(sys.modules, name, package)
    monkeypatch.setattr(lifetime, "os", SimpleNamespace(environ={}))

    def start(lora_rank=0, warn=pytest.fail):
        model = ModelConfig(name=tiny_model, lora_rank=lora_rank, device="cpu")
        source = read_model_info(model)
        engine = EmbeddedEngine(EngineConfig(name="vllm"), model, source, SINGLE_PROCESS, warn)
        engine.update_weights(0, policy := open_policy(model, source, 0)[0])
        return engine, policy

    return start


@pytest.mark.parametrize("lora_rank", [0, 4])
def test_it_samples_the_newest_weights_whether_or_not_it_has_slept(started, lora_rank):
    engine, policy = started(lora_rank)
    asked = [Request(prompt_ids=(0, 5), seeds=(1,))], Sampling(max_new_tokens=4, stop_ids=frozenset({2}))
    with closing(engine):
        for version, (before, after) in enumerate([(True, True), (False, False), (True, False), (False, True)]):
            for weight in policy.trained().values():
                weight.data += 0.5
            if before:
                engine.rest(updating=True)
            engine.update_weights(version, policy)
            if after:
                engine.rest()
            [[completion]] = engine.generate(*asked)
            assert completion.logprobs == [pytest.approx(mark_of(policy.trained().values()))]


def test_a_refused_reset_of_the_prefix_cache_is_fatal(started, monkeypatch):
    engine, policy = started()
    monkeypatch.setattr(Llm, "reset_prefix_cache", lambda _: False)
    with closing(engine), pytest.raises(EngineError, match="would not reset its prefix cache"):
        engine.update_weights(1, policy)


def test_full_weights_are_not_copied_to_the_host_just_before_they_are_replaced(started):
    for lora_rank, levels in ((0, [2, 2, 1]), (4, [1, 1, 1])):
        engine, policy = started(lora_rank)
        with closing(engine):
            engine.rest(updating=True)
            engine.update_weights(1, policy)
            engine.rest()
            assert engine._llm.levels == levels


def test_weights_that_disagree_in_memory_go_through_files(started, monkeypatch):
    monkeypatch.setattr(Llm, "lost_in_memory", {"model.norm.weight"})
    warnings = []
    engine, policy = started(warn=warnings.append)
    with closing(engine):
        policy.causal_lm.model.norm.weight.data += 1
        engine.update_weights(1, policy)
        torch.testing.assert_close(engine._llm.weights, dict(policy.whole_weights()))
    assert len(warnings) == 1 and "log-probs were off by" in warnings[0]

    monkeypatch.setattr(Llm, "lost_in_files", {"model.norm.weight"})
    with pytest.raises(EngineError, match="even from files"):
        started(warn=warnings.append)


def test_nothing_is_sampled_after_a_stop_string(started):
    engine, _ = started()
    stops = StopStrings(("xxx",), lambda ids: "x" * len(ids))
    with closing(engine):
        before, sampling = engine._llm.sampled, Sampling(max_new_tokens=50, stop_ids=frozenset(), stop_strings=stops)
        [[completion]] = engine.generate([Request(prompt_ids=(0, 5), seeds=(1,))], sampling)
        assert (completion.token_ids, completion.truncated) == ([2, 2, 2], False)
        assert engine._llm.sampled - before == 3 and not engine._llm.asked


@pytest.mark.parametrize(
    ("device", "lora_rank", "expected"),
    [("cuda", 4, torch.float16), ("cuda", 0, torch.float32), ("cpu", 4, torch.float32)],
)
def test_a_float32_run_gives_a_t4s_adapter_kernels_float16(monkeypatch, device, lora_rank, expected):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: False)
    assert lifetime._dtype(Placement(torch.device(device), torch.float32), lora_rank) == expected


@pytest.mark.usefixtures("started")
def test_a_multimodal_checkpoint_starts_without_its_towers(tmp_path, monkeypatch):
    monkeypatch.setattr(sys.modules["vllm"], "LLM", dict)
    model = ModelConfig(name=str(tiny_vision.save(tmp_path, "gemma3")), device="cpu")
    arguments = lifetime.start_llm(EngineConfig(name="vllm"), model, read_model_info(model), SINGLE_PROCESS)
    assert arguments["language_model_only"] is True
