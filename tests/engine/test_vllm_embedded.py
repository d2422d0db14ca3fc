"""The order of our calls to vLLM in this process, on a stand-in. test_vllm_real.py has the real one."""

import sys
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file
from vllm_mock import UNTRAINED, mark_of

from covey.engine.config import EngineConfig
from covey.engine.protocol import Request, Sampling
from covey.engine.vllm import lifetime
from covey.engine.vllm.embedded import EmbeddedEngine
from covey.errors import EngineError
from covey.model.config import ModelConfig
from covey.model.info import read_model_info
from covey.model.support import open_policy
from covey.utils.distributed import SINGLE_PROCESS


class Llm:
    """As the mock server's, its log-probs tell which weights it holds. It is its own `llm_engine`."""

    def __init__(self, dtype, generation_config, logprobs_mode, **_):
        assert (generation_config, logprobs_mode) == ("vllm", "processed_logprobs")
        self.llm_engine = self.engine_core = self
        self.model_config = SimpleNamespace(dtype=getattr(torch, dtype), max_model_len=128)
        self.full, self.adapters, self.cached, self.asleep, self.asked = UNTRAINED, {}, None, set(), []

    def sleep(self, level):
        self.asleep, self.full = {"weights", "kv_cache"}, self.full if level == 1 else UNTRAINED

    def wake_up(self, tags):
        self.asleep -= set(tags)

    def collective_rpc(self, method, kwargs):
        assert method == "reload_weights" and "weights" not in self.asleep
        self.full = mark_of(weight for _, weight in kwargs["weights_iterator"])

    def apply_model(self, function):
        function(SimpleNamespace())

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
        self.cached = self.cached or (self.adapters[lora_request.lora_int_id] if lora_request else self.full)
        output = SimpleNamespace(token_ids=[2], logprobs=[{2: SimpleNamespace(logprob=self.cached)}])
        self.asked.append(SimpleNamespace(request_id=name, finished=True, outputs=[output]))

    def step(self):
        return [self.asked.pop()]

    def shutdown(self):
        """It holds nothing."""


@pytest.fixture
def started(tiny_model, monkeypatch):
    package = SimpleNamespace(
        LLM=Llm,
        current_platform=SimpleNamespace(is_sleep_mode_available=lambda: True),
        LoRARequest=lambda _, number, path: SimpleNamespace(lora_int_id=number, path=path),
        SamplingParams=dict,
        RequestOutputKind=SimpleNamespace(FINAL_ONLY=None),
    )
    for name in ("vllm", "vllm.platforms", "vllm.lora.request", "vllm.sampling_params"):
        monkeypatch.setitem(sys.modules, name, package)
    monkeypatch.setattr(lifetime, "os", SimpleNamespace(environ={}))

    def start(lora_rank=0):
        model = ModelConfig(name=tiny_model, lora_rank=lora_rank, device="cpu")
        source = read_model_info(model)
        return EmbeddedEngine(EngineConfig(name="vllm"), model, source, SINGLE_PROCESS), open_policy(model, source, 0)[
            0
        ]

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
                engine.rest()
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
