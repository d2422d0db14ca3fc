"""A GPU's paths against plain transformers in float32, on random models of real widths.

They skip without a CUDA device. With COVEY_TEST_DEVICE=cpu they run on a tiny model, which checks the tests themselves.
"""

import gc
import random
from types import SimpleNamespace

import card
import pytest
import real_sizes
import tiny
import torch
from card import DEVICE, ON_GPU
from peft import LoraConfig, get_peft_model

from covey.engine.build import build_engine
from covey.engine.config import EngineConfig
from covey.engine.protocol import Request, Sampling
from covey.kernels.gpu.graphs import CudaGraphs
from covey.model.activation_checkpointing import recomputing
from covey.model.memory import reclaim_memory
from covey.model.placement import Placement
from covey.model.support import as_policy

SIZE = "0.5B" if ON_GPU else "tiny"
pytestmark = card.MARKS
only_on_a_gpu = pytest.mark.skipif(not ON_GPU, reason="a CPU has no such path")
precisions = pytest.mark.parametrize(
    ("precision", "error"), [(torch.float32, 1e-3), (torch.bfloat16, 0.05), (torch.float16, 0.01)]
)


@pytest.fixture(autouse=True)
def _give_memory_back():
    """Other processes may be running tests on the same card."""
    yield
    reclaim_memory()


def build(lora=False):
    model = real_sizes.model(SIZE, DEVICE, num_hidden_layers=4 if ON_GPU else 2)
    adapter = LoraConfig(r=8, lora_alpha=1, target_modules="all-linear", init_lora_weights=False)
    return get_peft_model(model, adapter).eval() if lora else model


def policy_of(model, precision):
    placement = Placement(DEVICE, precision)
    placement.move_to_device(model)
    return as_policy(model, True, placement)[0]


def tokens(rng, count):
    return tuple(rng.choices(range(2, 500), k=count))


def plain(oracle, prompt, response):
    with torch.device(DEVICE):
        return tiny.logprobs(oracle, prompt, response)[0]


@precisions
@pytest.mark.parametrize(("lora", "checkpointing"), [(False, False), (True, True)])
def test_logprobs_and_gradients(precision, error, lora, checkpointing):
    rng, oracle, policy = random.Random(0), build(lora), policy_of(build(lora), precision)
    prompts = [tokens(random.Random(1), 150) + tokens(rng, count) for count in (20, 200)]
    turns = [SimpleNamespace(prompt_ids=p, response_ids=tokens(rng, n)) for p in prompts for n in (1, 90, 300)]
    expected = torch.cat([plain(oracle, turn.prompt_ids, turn.response_ids) for turn in turns])
    with recomputing(policy) if checkpointing else torch.enable_grad():
        actual = policy(turns).logprobs
    assert (actual - expected).abs().mean() < error
    gradients = []
    for model, logprobs in ((oracle, expected), (policy, actual)):
        (logprobs * torch.linspace(-1, 1, len(logprobs), device=DEVICE)).sum().backward()
        gradients.append(torch.cat([w.grad.to_dense().flatten() for w in model.parameters() if w.requires_grad]))
    assert (gradients[1] - gradients[0]).norm() < 2 * error * gradients[0].norm()


@precisions
def test_sampling_as_rows_leave_and_join(precision, error):
    rng, oracle = random.Random(0), build()
    requests = [Request(prompt_ids=tokens(rng, 120 * n), seeds=tuple(range(6 * n, 6 * n + 6))) for n in (1, 2, 4, 3)]
    sampling = Sampling(max_new_tokens=120, stop_ids=frozenset(range(0, oracle.config.vocab_size, 50)), top_p=0.95)
    engine = build_engine(policy_of(build(), precision), EngineConfig(max_responses=20), 32_768)
    for request, group in zip(requests, engine.generate(requests, sampling), strict=True):
        for drawn in group:
            expected = plain(oracle, request.prompt_ids, drawn.token_ids).detach().cpu()
            assert (torch.tensor(drawn.logprobs) - expected).abs().mean() < error


@only_on_a_gpu
def test_the_host_waits_for_the_device_less_than_once_a_token():
    engine = build_engine(policy_of(build(), torch.bfloat16), EngineConfig(), 32_768)
    arguments = [Request(prompt_ids=(5, 6, 7), seeds=(0, 1))], Sampling(max_new_tokens=512, stop_ids=frozenset())
    engine.generate(*arguments)
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with pytest.warns(UserWarning, match="synchroniz") as waits:
            engine.generate(*arguments)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert len(waits) < 256  # four exchanges to each burst of 16


@only_on_a_gpu
def test_sixteen_thousand_tokens_take_less_memory_than_their_logits_would():
    policy, rng = policy_of(build(lora=True), torch.bfloat16), random.Random(0)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with recomputing(policy):
        scores = policy([SimpleNamespace(prompt_ids=(5,), response_ids=tokens(rng, 16_000))], entropy=True)
    (scores.logprobs + scores.entropy).sum().backward()
    assert torch.cuda.max_memory_allocated() - before < 0.5 * 16_000 * 151_936 * 4
    assert all(weight.grad.isfinite().all() for weight in policy.trained().values())


@only_on_a_gpu
def test_graphs_are_recorded_once_and_memory_stays_flat(monkeypatch):
    recorded, record = [], CudaGraphs.__call__
    monkeypatch.setattr(CudaGraphs, "__call__", lambda *inputs: recorded.append(1) or record(*inputs))
    policy, held = policy_of(build(), torch.bfloat16), []
    engine = build_engine(policy, EngineConfig(), 32_768)
    monkeypatch.setattr(engine.runner.kernels, "kept_fraction", 1.0)  # on a small card too
    gc.disable()
    try:
        for step in range(1, 13):
            engine.generate(
                [Request(prompt_ids=(5, 6), seeds=(0, 1))], Sampling(max_new_tokens=9, stop_ids=frozenset())
            )
            if step > 6:  # as when the learner needs the memory
                engine.runner.allowance = 0
            engine.rest()
            engine.update_weights(step, policy)
            held.append((len(recorded), torch.cuda.memory_allocated(), torch.cuda.memory_reserved()))
    finally:
        gc.enable()
    assert held[2] == held[5] and held[5][0] == 1
    assert held[11][1] == held[8][1] < held[5][1] and held[11][2] <= held[8][2] + 2**25
