"""The fast path's log-probs and gradients against plain transformers, one sequence at a time."""

import random
from types import SimpleNamespace

import back_ends
import pytest
import tiny
import torch
from peft import LoraConfig, get_peft_model

from covey.kernels import reference
from covey.kernels.cpu import onednn, tree
from covey.model.policy import FastPolicy, Policy
from covey.model.support import as_policy


def turns():
    """A shared system prompt, groups, equal responses, a one-token response, and a prompt that extends a response."""
    rng = random.Random(0)

    def tokens(count):
        return tuple(rng.randrange(len(tiny.PIECES)) for _ in range(count))

    system, twice = tokens(9), tokens(12)
    first, second = system + tokens(7), system + tokens(2)
    pairs = [(first, tokens(n)) for n in (1, 4, 13)] + [
        (second, twice),
        (second, twice),
        (second, twice[:9] + tokens(3)),
    ]
    pairs += [(second + twice + tokens(3), tokens(5)), (tokens(1), tokens(1)), (tokens(3), tokens(8))]
    return [SimpleNamespace(prompt_ids=prompt, response_ids=response) for prompt, response in pairs]


def gradients(model, logprobs, entropy):
    weights = torch.randn(2, len(logprobs), generator=torch.Generator().manual_seed(1))
    (weights[0] * logprobs + weights[1] * entropy).sum().backward()
    return {name: p.grad.to_dense() for name, p in model.named_parameters() if p.requires_grad}


def assert_exact(build, policy_class=FastPolicy, temperature=0.7):
    oracle, model = build(), build()
    scored = [tiny.logprobs(oracle, turn.prompt_ids, turn.response_ids, temperature) for turn in turns()]
    expected = [torch.cat(parts) for parts in zip(*scored, strict=True)]
    actual = policy_class(model.train())(turns(), temperature, entropy=True)[:2]
    torch.testing.assert_close(list(actual), expected, atol=1e-4, rtol=0)
    wanted, got = gradients(oracle, *expected), gradients(model, *actual)
    largest = max(gradient.abs().max() for gradient in wanted.values())
    assert largest > 0.1
    torch.testing.assert_close(got, wanted, atol=2e-5 * largest, rtol=0)


@pytest.mark.parametrize("architecture", tiny.FAST)
@pytest.mark.parametrize("cluster", [10, 128])
def test_fast_path(architecture, cluster, monkeypatch):
    monkeypatch.setattr(tree, "_CLUSTER", cluster)
    assert isinstance(as_policy(tiny.model(architecture), fast_path=True)[0], FastPolicy)
    assert_exact(lambda: tiny.model(architecture))


@pytest.mark.parametrize("architecture", [*tiny.PLAIN, "gemma2"])
def test_plain_path(architecture):
    assert_exact(lambda: tiny.model(architecture), Policy)


@pytest.mark.parametrize("architecture", ["llama", "mistral", "gemma2"])
@pytest.mark.parametrize(("kernels", "cluster"), [("cpu", 0), ("cpu", 20), ("reference", 0)])
def test_small_tiles_and_chunks(architecture, kernels, cluster, monkeypatch):
    """The reference is what Apple's GPUs run, and NVIDIA's if FlexAttention fails."""
    back_ends.use(monkeypatch, kernels, tile_logits=0)
    monkeypatch.setattr(reference, "_TILE", 4)
    monkeypatch.setattr(tree, "_TILE", 4)
    monkeypatch.setattr(tree, "_CLUSTER", cluster)
    monkeypatch.setattr("covey.kernels.logprobs._WIDTH_STEP", 7)
    monkeypatch.setattr("covey.kernels.logprobs.KEPT_LOGITS", 20 * len(tiny.PIECES))
    assert_exact(lambda: tiny.model(architecture))


@pytest.mark.parametrize("has_onednn", [True, False])
def test_either_matrix_kernel(has_onednn, monkeypatch):
    if has_onednn and not onednn.is_available():
        pytest.skip("this build of torch has no oneDNN linear")
    back_ends.use(monkeypatch, has_onednn=has_onednn, avoids_mkl=True)
    monkeypatch.setattr(onednn, "LARGE_WEIGHT", 0)
    assert_exact(lambda: tiny.model("qwen2"))


@pytest.mark.parametrize("architecture", ["qwen3", "gpt2"])
def test_lora(architecture):
    def build():
        lora = LoraConfig(r=2, target_modules="all-linear", lora_dropout=0.1, init_lora_weights=False)
        lora.fan_in_fan_out = architecture == "gpt2"
        return get_peft_model(tiny.model(architecture), lora).eval()

    assert_exact(build)


def test_a_shared_prompt_is_computed_once():
    model = tiny.model()
    seen = []
    model.get_input_embeddings().register_forward_hook(lambda _, inputs, __: seen.append(inputs[0].numel()))
    prompt = tuple(range(4, 44))
    FastPolicy(model)([SimpleNamespace(prompt_ids=prompt, response_ids=(k, 5, 6)) for k in range(8)])
    assert seen == [40 + 8 * 2]


def test_logits_are_never_all_held(monkeypatch):
    back_ends.use(monkeypatch, tile_logits=10 * 150_000)
    monkeypatch.setattr("covey.kernels.logprobs.KEPT_LOGITS", 10 * 150_000)
    policy = FastPolicy(tiny.model(vocab_size=150_000, hidden_size=8))
    group = [SimpleNamespace(prompt_ids=(1, 2), response_ids=tuple(range(k, k + 50))) for k in range(4)]
    with torch.profiler.profile(profile_memory=True) as profile:
        policy(group)[0].sum().backward()
    assert 5 * 150_000 * 4 < max(event.self_cpu_memory_usage for event in profile.events()) <= 20 * 150_000 * 4


@pytest.mark.parametrize(
    ("architecture", "settings", "reason"),
    [
        ("granitemoe", {}, "granitemoe architecture"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "not causal"),
    ],
)
def test_what_the_fast_path_cannot_serve_takes_the_plain_one(architecture, settings, reason):
    policy, why = as_policy(tiny.model(architecture, **settings), fast_path=True)
    assert not policy.shares_prefixes
    assert reason in why
