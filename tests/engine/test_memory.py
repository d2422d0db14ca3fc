"""What sampling holds, counted in the bytes of live tensors, with the garbage collector off."""

import gc
from types import SimpleNamespace

import back_ends
import pytest
import tiny
import torch
from peft import LoraConfig, get_peft_model

from covey.engine import runner
from covey.engine.build import build_engine
from covey.engine.config import EngineConfig
from covey.engine.protocol import Request, Sampling
from covey.model.footprint import ModelFootprint
from covey.model.inference import packed_bytes
from covey.model.placement import Placement
from covey.model.policy import FastPolicy, Policy

BFLOAT16 = Placement(torch.device("cpu"), torch.bfloat16)
SAMPLING = Sampling(max_new_tokens=3, stop_ids=frozenset())
PROMPT = (0, 5, 6, 7)
REQUESTS = [Request(prompt_ids=PROMPT, seeds=(0, 1))]


@pytest.fixture(autouse=True)
def _no_collector():
    gc.disable()
    gc.freeze()  # so that only what the test makes is counted
    yield
    gc.unfreeze()
    gc.enable()


def live_bytes(dtype=None):
    tensors = (each for each in gc.get_objects() if issubclass(type(each), torch.Tensor))
    storages = (
        each.untyped_storage() for each in tensors if each.layout == torch.strided and dtype in (None, each.dtype)
    )
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def policy_of(architecture="llama", lora=False, **settings):
    model = tiny.model(architecture, **settings)
    if lora:
        model = get_peft_model(model, LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False))
    BFLOAT16.move_to_device(model)
    return FastPolicy(model, BFLOAT16)


@pytest.mark.parametrize(("architecture", "lora", "apart"), [("llama", False, False), ("gemma", True, True)])
def test_memory_is_flat_over_200_steps_in_bfloat16(architecture, lora, apart):
    policy, held = policy_of(architecture, lora, num_hidden_layers=1), {}
    engine, optimizer = build_engine(policy, EngineConfig(), 128, apart=apart), torch.optim.SGD(policy.parameters())
    for step in range(1, 201):
        [group] = engine.generate(REQUESTS, SAMPLING)
        engine.rest()
        turns = [SimpleNamespace(prompt_ids=PROMPT, response_ids=tuple(each.token_ids)) for each in group]
        policy(turns).logprobs.sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        engine.update_weights(step, policy)
        if step in (2, 100, 200):
            held[step] = live_bytes()
    assert held[2] == held[100] == held[200] > 0


@pytest.mark.parametrize("architecture", ["qwen3", "gemma2", "gpt2"])
@pytest.mark.parametrize(("kernels", "apart"), [("cpu", False), ("cpu", True), ("native", False)])
def test_sampling_weights_exist_once_and_are_freed(architecture, kernels, apart, monkeypatch):
    back_ends.use(monkeypatch, kernels)
    policy = policy_of(architecture)
    one_copy = 2 * sum(weight.numel() for weight in policy.parameters())
    engine = build_engine(policy, EngineConfig(), 128, apart=apart)
    with torch.inference_mode():
        engine.runner.load_weights()
    padding = 1.4 if kernels == "native" else 1  # AVX-512's panels are wider than some of these tiny layers
    assert 0.7 * one_copy < live_bytes(torch.bfloat16) <= padding * one_copy
    engine.generate(REQUESTS, SAMPLING)
    engine.rest()
    assert live_bytes(torch.bfloat16) == (one_copy if apart else 0)
    engine.generate(REQUESTS, SAMPLING)
    del engine
    assert live_bytes(torch.bfloat16) <= (one_copy if apart else 0)


@pytest.mark.parametrize(("lora", "apart"), [(False, False), (False, True), (True, False)])
def test_graphs_last_the_run_and_read_the_new_weights(lora, apart, monkeypatch):
    recorded, policy = back_ends.use(monkeypatch, "graphs").recorded, policy_of("qwen2", lora)
    engine = build_engine(policy, EngineConfig(), 128, apart=apart)
    first = engine.generate(REQUESTS, SAMPLING)
    engine.rest()
    for weight in policy.trained().values():
        weight.data += 0.1 * torch.randn_like(weight)
    engine.update_weights(1, policy)
    second = engine.generate(REQUESTS, SAMPLING)
    assert len(recorded) == 1
    fresh = build_engine(policy, EngineConfig(), 128)
    fresh.update_weights(1, policy)  # so that its tokens record the same version
    assert second == fresh.generate(REQUESTS, SAMPLING)
    assert first[0][0].logprobs != second[0][0].logprobs


def test_a_batch_that_is_too_large_to_keep_does_not_cost_later_steps_their_graphs(monkeypatch):
    recorded, policy = back_ends.use(monkeypatch, "graphs").recorded, policy_of()
    engine = build_engine(policy, EngineConfig(), 128)
    engine.runner.allowance = packed_bytes(policy) + 8 * 16 * ModelFootprint.of(policy).keys_and_values
    engine.generate([Request(prompt_ids=PROMPT, seeds=tuple(range(20)))], SAMPLING)
    recorded.clear()
    engine.rest()
    assert live_bytes(torch.bfloat16) == 0
    for _ in range(4):
        engine.generate(REQUESTS, SAMPLING)
        engine.rest()
    assert len(recorded) == 2


def test_graphs_are_given_up_when_the_learner_needs_their_memory(monkeypatch):
    recorded = back_ends.use(monkeypatch, "graphs").recorded
    engine = build_engine(policy_of(), EngineConfig(), 128)
    engine.generate(REQUESTS, SAMPLING)
    recorded.clear()
    monkeypatch.setattr(runner, "free_memory", lambda _: 10_000)
    engine.rest()
    assert live_bytes(torch.bfloat16) == 0


def test_the_plain_engine_leaves_no_garbage_per_token():
    engine = build_engine(Policy(tiny.model()), EngineConfig(), 128)

    def garbage(tokens):
        gc.collect()
        engine.generate(REQUESTS, Sampling(max_new_tokens=tokens, stop_ids=frozenset()))
        return gc.collect()

    garbage(2)  # the first call fills caches
    assert garbage(20) == garbage(2)
