"""Clipping, loss scaling in float16, and AdamW with 8-bit moments."""

import copy
from types import SimpleNamespace

import pytest
import runs
import tiny
import torch

import covey
from covey.learner import optimizer as module
from covey.learner.budget import persistent_memory
from covey.learner.config import TrainConfig
from covey.learner.optimizer import Optimizer
from covey.model.config import ModelConfig
from covey.model.footprint import ModelFootprint
from covey.model.placement import Placement, placement_for
from covey.model.support import as_policy

PROMPT = (0, *range(5, 15))
TURNS = [SimpleNamespace(prompt_ids=PROMPT, response_ids=tuple(range(first, first + 9))) for first in (4, 20, 30)]
WIDE = {"hidden_size": 128, "intermediate_size": 64}  # bitsandbytes keeps tensors under 4,096 values in float32


def policy_in(precision, architecture="qwen2", **settings):
    model = tiny.model(architecture, initializer_range=0.1, **settings)
    return as_policy(model, True, Placement(torch.device("cpu"), precision))[0]


def flat(weights):
    return torch.cat([weight.detach().to_dense().flatten() for weight in weights])


def update(policy, optimizer, size=1.0):
    """Take a step on a loss of this size. Returns the gradient's norm, and the scales that were tried."""
    scales = []

    def backward(scale):
        loss = size * policy(TURNS).logprobs.mean()
        (scale * loss).backward()
        scales.append(scale)
        return loss.item()

    return optimizer.step(1, optimizer.retry_on_overflow(backward, optimizer.zero_grad)), scales


@pytest.mark.parametrize("architecture", ["qwen2", "gemma2"])  # with windows and a soft cap, so with masks
@pytest.mark.parametrize(("size", "overflows"), [(1e-7, False), (1e3, True)])
def test_float16_neither_loses_a_small_gradient_nor_skips_a_large_one(architecture, size, overflows):
    oracle, policy = tiny.model(architecture, initializer_range=0.1), policy_in(torch.float16, architecture)
    (size * torch.cat([tiny.logprobs(oracle, t.prompt_ids, t.response_ids)[0] for t in TURNS]).mean()).backward()
    expected, before = flat(weight.grad for weight in oracle.parameters()), flat(policy.parameters())
    config = TrainConfig(optimizer="sgd", learning_rate=1 / size, max_grad_norm=0)
    norm, scales = update(policy, Optimizer(policy, config), size)
    assert (len(scales) > 1) == overflows and scales == [2.0 ** (16 - i) for i in range(len(scales))]
    assert norm == pytest.approx(expected.norm().item(), rel=0.02)
    assert ((before - flat(policy.parameters())) * size - expected).norm() < 0.02 * expected.norm()


@pytest.mark.parametrize("scale", [1.0, 2.0**10])
def test_clipping_within_the_step_equals_clipping_and_then_adamw(scale):
    """With a large ε the update depends on the gradient's size. The last gradient is too small to be clipped."""
    policy, twin = policy_in(torch.float32), policy_in(torch.float32)
    optimizer = Optimizer(policy, TrainConfig(learning_rate=0.01, adam_eps=0.01))
    optimizer.loss_scale = None if scale == 1 else module.LossScale(scale)
    textbook = torch.optim.AdamW(twin.parameters(), 0.01, eps=0.01, weight_decay=0, foreach=False)
    for size in (1.0, 0.1, 1e-4):
        for weight, other in zip(policy.parameters(), twin.parameters(), strict=True):
            other.grad = size * torch.randn_like(other)
            weight.grad = scale * other.grad
        norm = torch.nn.utils.clip_grad_norm_(twin.parameters(), 1.0).item()
        textbook.step()
        assert optimizer.step(1, 0.0) == pytest.approx(norm) and (norm > 1) == (size > 1e-4)
        torch.testing.assert_close(flat(policy.parameters()), flat(twin.parameters()), atol=5e-7, rtol=0)


def test_a_gradient_that_no_scale_cures_is_refused_and_keeps_the_scale():
    policy = policy_in(torch.float16)
    optimizer, before = Optimizer(policy, TrainConfig()), flat(policy.parameters())
    assert update(policy, optimizer, 1e12)[0] is None
    assert optimizer.loss_scale.value == 2**16 and flat(policy.parameters()).equal(before)


@pytest.mark.parametrize(
    ("capability", "model_type", "expected"),
    [((7, 5), "qwen2", torch.float16), ((7, 5), "gemma3_text", torch.float32), ((8, 0), "qwen2", torch.bfloat16)],
)
def test_auto_takes_float16_only_without_bfloat16(monkeypatch, capability, model_type, expected):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    assert placement_for(ModelConfig(device="cuda:0"), SimpleNamespace(model_type=model_type)).precision == expected


def test_8_bit_adamw_follows_adamw_in_the_memory_that_is_estimated():
    pytest.importorskip("bitsandbytes")
    changes = {}
    for name in ("adamw", "adamw-8bit"):
        policy, config = policy_in(torch.float32, **WIDE, head_dim=32), TrainConfig(optimizer=name, weight_decay=0.1)
        optimizer, before = Optimizer(policy, config), flat(policy.parameters())
        for _ in range(4):
            update(policy, optimizer)
        changes[name] = flat(policy.parameters()) - before
    assert 0 < (changes["adamw-8bit"] - changes["adamw"]).norm() < 0.1 * changes["adamw"].norm()
    states = dict(zip(policy.trained(), optimizer.states(), strict=True))
    assert states["model.embed_tokens.weight"]["exp_avg"].dtype == torch.float32
    held = sum(value.nbytes for state in states.values() for key, value in state.items() if "qmap" not in key)
    assert persistent_memory(ModelFootprint.of(policy), config, False)["optimiser"] == pytest.approx(held, rel=0.05)

    twin = copy.deepcopy(policy)
    restored = Optimizer(twin, config)
    restored.restore(copy.deepcopy(optimizer.states()))
    update(policy, optimizer)
    update(twin, restored)
    assert flat(twin.parameters()).equal(flat(policy.parameters()))


def test_qlora_resumes_exactly_with_8_bit_state_and_a_loss_scale(tmp_path, monkeypatch):
    pytest.importorskip("bitsandbytes")
    monkeypatch.setattr(module, "_GROWTH_INTERVAL", 2)
    algorithm = {"preset": "ppo", "kl": {"name": "k3"}}
    settings = runs.config(
        tiny.save(tmp_path / "model", **WIDE, num_hidden_layers=1, initializer_range=0.05),
        algorithm=algorithm,
        train={"steps": 4, "optimizer": "adamw-8bit", "learning_rate": 1e-3},
    )
    settings["model"] |= {"precision": "float16", "quantize": "nf4", "lora_rank": 32}
    given = {"data": runs.ROWS, "rewards": [runs.digits]}
    whole = covey.train(settings, out=tmp_path / "whole", **given)
    with pytest.raises(KeyboardInterrupt):
        covey.train(settings, out=tmp_path / "parts", on_step=runs.stop_at_3, **given)
    runs.assert_same_run(covey.train(settings, out=tmp_path / "parts", resume=True, **given), whole)
    assert len({line["loss_scale"] for line in whole.metrics}) > 1
    assert all(line["grad_norm"] and not line["refused_updates"] for line in whole.metrics)
    assert all(line["critic/grad_norm"] for line in whole.metrics[1:])  # the head is 0 until its first fit
    assert whole.metrics[-1]["kl"] > 0 and whole.info["path"] == "fast"
