from collections import Counter

import back_ends
import pytest
import tiny
import torch
from peft import LoraConfig, get_peft_model
from scipy.stats import chisquare

from covey.engine.build import build_engine
from covey.engine.config import EngineConfig
from covey.engine.protocol import Request, Sampling, StopStrings
from covey.engine.vllm.base import as_completion
from covey.errors import RunError
from covey.kernels.cpu import CpuKernels, onednn, paged
from covey.kernels.reference import ReferenceKernels
from covey.model import fused
from covey.model.support import as_policy

SYSTEM = (0, 9, 8, 7, 6, 5, 4)
PROMPTS = [(*SYSTEM, 11), (*SYSTEM, *range(12, 25)), (*SYSTEM, 11), SYSTEM, (*SYSTEM, 30, 31, 32), (*SYSTEM, 11, 12)]
REQUESTS = [Request(prompt_ids=p, seeds=tuple(range(10 * i, 10 * i + 2 + i % 3))) for i, p in enumerate(PROMPTS)]
STOPS = frozenset({1, 2, 20, 21})
both_paths = pytest.mark.parametrize("fast", [True, False], ids=["fast", "plain"])


def engine(model, fast=True, most=64, context=128):
    return build_engine(as_policy(model, fast)[0], EngineConfig(max_responses=most), context)


def tokens_of(groups):
    return [[completion.token_ids for completion in group] for group in groups]


def assert_scored_as_by(oracle, requests, groups, temperature):
    for request, group in zip(requests, groups, strict=True):
        assert len(group) == len(request.seeds)
        for completion in group:
            logprobs, entropies = tiny.logprobs(oracle, request.prompt_ids, completion.token_ids, temperature)
            assert completion.logprobs == pytest.approx(logprobs.tolist(), abs=1e-4)
            assert completion.entropies == pytest.approx(entropies.tolist(), abs=1e-4)


@pytest.mark.parametrize("architecture", tiny.FAST | tiny.PLAIN)
@pytest.mark.parametrize(("temperature", "most"), [(0.6, 64), (1.0, 3), (1.4, 7)])
def test_logprobs_equal_plain_transformers(architecture, temperature, most, monkeypatch):
    """With few places, responses leave and join, and the shared prefix is reused. The cache has to grow."""
    back_ends.use(monkeypatch, page_size=4)
    monkeypatch.setattr(paged, "_WORTH_SHARING", most)
    monkeypatch.setattr(onednn, "LARGE_WEIGHT", 0)
    sampling = Sampling(max_new_tokens=14, stop_ids=STOPS, temperature=temperature)
    groups = engine(tiny.model(architecture), most=most).generate(REQUESTS, sampling)
    assert len({len(tokens) for group in tokens_of(groups) for tokens in group}) > 1
    assert_scored_as_by(tiny.model(architecture), REQUESTS, groups, temperature)


@pytest.mark.parametrize("architecture", tiny.FAST)
def test_the_native_kernels_equal_plain_transformers(architecture, monkeypatch):
    back_ends.use(monkeypatch, "native", page_size=4)
    sampling = Sampling(max_new_tokens=14, stop_ids=STOPS, temperature=0.8)
    groups = engine(tiny.model(architecture), most=7).generate(REQUESTS, sampling)
    assert_scored_as_by(tiny.model(architecture), REQUESTS, groups, 0.8)


def test_a_native_pass_leaves_python_three_times_besides_the_draw(monkeypatch):
    library, calls = back_ends.use(monkeypatch, "native").library, []
    call, sampler = library.call, engine(tiny.model())
    sampler.runner.load_weights()
    monkeypatch.setattr(library, "call", lambda name, *arguments: calls.append(name) or call(name, *arguments))
    sampler.generate(REQUESTS[:1], Sampling(max_new_tokens=2, stop_ids=frozenset()))
    assert calls == ["run_layers", "rms_norm", "linear", "sample"] * 2


@pytest.mark.parametrize("architecture", tiny.FAST)
def test_fixed_shapes_replayed_as_graphs_equal_plain_transformers(architecture, as_on_a_gpu):
    sampling = Sampling(max_new_tokens=14, stop_ids=STOPS, temperature=0.8)
    groups = engine(tiny.model(architecture), most=7).generate(REQUESTS, sampling)
    assert_scored_as_by(tiny.model(architecture), REQUESTS, groups, 0.8)
    assert 1 < len(as_on_a_gpu) < sum(graph.replays for graph in as_on_a_gpu) / 2


@pytest.mark.parametrize("settings", [{}, {"top_k": 5, "top_p": 0.9}, {"temperature": 0}])
def test_fixed_shapes_draw_the_same_tokens_up_to_the_contexts_end(settings, as_on_a_gpu):
    requests = [*REQUESTS[:3], Request(prompt_ids=(5,) * 125, seeds=(1,))]
    sampling = Sampling(max_new_tokens=12, stop_ids=STOPS, **settings)
    fixed, plain = (engine(tiny.model("gpt2"), fast, most=5).generate(requests, sampling) for fast in (True, False))
    assert as_on_a_gpu and tokens_of(fixed) == tokens_of(plain)
    assert [c.truncated for group in fixed for c in group] == [c.truncated for group in plain for c in group]


@pytest.mark.parametrize("architecture", ["llama", "mistral", "qwen2", "qwen3"])
def test_without_the_cpus_private_kernels(architecture, monkeypatch):
    """This is the code that Apple's GPUs run."""
    back_ends.use(monkeypatch, "reference")
    groups = engine(tiny.model(architecture), most=7).generate(REQUESTS, Sampling(max_new_tokens=10, stop_ids=STOPS))
    assert_scored_as_by(tiny.model(architecture), REQUESTS, groups, 1.0)


@pytest.mark.parametrize(
    ("settings", "is_fused"),
    [
        ({"target_modules": "all-linear"}, True),
        ({"target_modules": ["v_proj"], "use_rslora": True}, True),
        ({"target_modules": "all-linear", "use_dora": True}, False),
    ],
)
def test_lora(settings, is_fused):
    def build():
        model = tiny.model(attention_bias=True, mlp_bias=True)
        return get_peft_model(model, LoraConfig(r=2, lora_alpha=3, init_lora_weights=False, **settings)).eval()

    sampler = engine(build())
    [model] = sampler.runner._weights.models
    assert isinstance(model.hidden, fused.FusedBody) == is_fused
    groups = sampler.generate(REQUESTS, Sampling(max_new_tokens=10, stop_ids=STOPS))
    assert_scored_as_by(build(), REQUESTS, groups, 1.0)


@pytest.mark.parametrize(("architecture", "merged"), [("gemma2", True), ("gpt2", True), ("llama", False)])
def test_lora_is_merged_in_any_architecture_unless_the_model_is_too_large_to_copy(architecture, merged, monkeypatch):
    def build():
        lora = LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
        lora.fan_in_fan_out = architecture == "gpt2"
        return get_peft_model(tiny.model(architecture), lora).eval()

    monkeypatch.setattr(ReferenceKernels, "most_copied_bytes", 2**32 * merged)
    model, calls = build(), []
    next(m for name, m in model.named_modules() if "lora_A." in name).register_forward_hook(lambda *_: calls.append(1))
    groups = engine(model).generate(REQUESTS, Sampling(max_new_tokens=10, stop_ids=STOPS))
    assert bool(calls) != merged
    assert_scored_as_by(build(), REQUESTS, groups, 1.0)


@pytest.mark.parametrize("path", ["cpu", "graphs", "plain", "vllm"])
def test_a_response_ends_with_its_first_stop_string(path, monkeypatch):
    """Each token is two letters here, so a string may span tokens, and end inside one."""

    def text(ids):
        return "".join("abc"[token % 3] + "xyz"[token // 3 % 3] for token in ids)

    back_ends.use(monkeypatch, "graphs" if path == "graphs" else "cpu")
    strings, request = ("xby", "zc"), Request(prompt_ids=SYSTEM, seeds=tuple(range(30)))
    sampling = Sampling(max_new_tokens=8, stop_ids=frozenset(), stop_strings=StopStrings(strings, text))
    [whole] = engine(tiny.model()).generate([request], Sampling(max_new_tokens=8, stop_ids=frozenset()))
    if path == "vllm":
        stopped = [as_completion(each.token_ids, each.logprobs, sampling, 8) for each in whole]
    else:
        [stopped] = engine(tiny.model(), path != "plain").generate([request], sampling)
    for own, unstopped in zip(stopped, whole, strict=True):
        ends = [text(unstopped.token_ids).find(s) + len(s) for s in strings if s in text(unstopped.token_ids)]
        assert own.token_ids == unstopped.token_ids[: -(-min(ends, default=16) // 2)]
        assert own.truncated == (not ends) and len(own.logprobs) == len(own.token_ids)
    assert {own.truncated for own in stopped} == {True, False}


def test_a_response_depends_on_its_seed_alone():
    sampling = Sampling(max_new_tokens=12, stop_ids=STOPS)
    together = tokens_of(engine(tiny.model()).generate(REQUESTS, sampling))
    assert tokens_of(engine(tiny.model(), most=1).generate(REQUESTS[::-1], sampling)) == together[::-1]
    assert tokens_of(engine(tiny.model(), fast=False).generate(REQUESTS, sampling)) == together
    assert together[0] != together[2][:2]  # one prompt, other seeds


@both_paths
def test_draws_follow_the_models_distribution_whatever_its_generation_config(fast):
    model, prompt, count = tiny.model(vocab_size=6), (0, 3, 4), 4000
    model.generation_config.update(do_sample=True, top_k=1, repetition_penalty=9.0, suppress_tokens=[3])
    pairs = [(a, b) for a in range(6) for b in range(6)]
    expected = [count * tiny.logprobs(model, prompt, pair, 1.5)[0].sum().exp().item() for pair in pairs]
    sampling = Sampling(max_new_tokens=2, stop_ids=frozenset(), temperature=1.5)
    [group] = engine(model, fast, most=count).generate(
        [Request(prompt_ids=prompt, seeds=tuple(range(count)))], sampling
    )
    drawn = Counter(tuple(completion.token_ids) for completion in group)
    observed = [drawn[pair] for pair in pairs]
    assert chisquare(observed, expected, sum_check=False).pvalue > 0.01
    assert chisquare(observed).pvalue < 1e-9  # the test can tell a wrong distribution


@pytest.mark.parametrize("limit", [{"top_k": 3}, {"top_p": 0.6}])
def test_top_k_and_top_p_narrow_the_draw_but_not_the_logprobs(limit):
    model, request = tiny.model(), Request(prompt_ids=SYSTEM, seeds=tuple(range(600)))
    probabilities, order = model(torch.tensor([SYSTEM])).logits[0, -1].softmax(-1).sort(descending=True)
    kept = limit.get("top_k") or int((probabilities.cumsum(0) < 0.6).sum()) + 1
    [group] = engine(tiny.model()).generate([request], Sampling(max_new_tokens=1, stop_ids=STOPS, **limit))
    assert {completion.token_ids[0] for completion in group} == set(order[:kept].tolist())
    assert_scored_as_by(model, [Request(prompt_ids=SYSTEM, seeds=(0,))], [group[:1]], 1.0)


def test_temperature_0_is_greedy():
    expected = tiny.model().generate(torch.tensor([SYSTEM]), max_new_tokens=8, min_new_tokens=0, eos_token_id=None)
    sampling = Sampling(max_new_tokens=8, stop_ids=frozenset(), temperature=0)
    groups = engine(tiny.model()).generate([Request(prompt_ids=SYSTEM, seeds=(1, 2))], sampling)
    assert tokens_of(groups) == [[expected[0, len(SYSTEM) :].tolist()] * 2]


@both_paths
def test_a_response_ends_at_any_stop_token_or_is_cut_off(fast):
    request = Request(prompt_ids=SYSTEM, seeds=tuple(range(200)))
    [group] = engine(tiny.model(), fast).generate([request], Sampling(max_new_tokens=5, stop_ids=STOPS))
    for completion in group:
        assert not STOPS & set(completion.token_ids[:-1])
        assert completion.truncated == (completion.token_ids[-1] not in STOPS)
        assert len(completion.token_ids) == 5 or not completion.truncated
    assert {c.token_ids[-1] for c in group if not c.truncated} == STOPS
    assert any(len(c.token_ids) == 5 and not c.truncated for c in group)


@both_paths
def test_a_response_is_cut_off_at_the_end_of_the_context(fast):
    requests = [Request(prompt_ids=(5,) * length, seeds=(1,)) for length in (125, 3)]
    groups = engine(tiny.model("gpt2"), fast).generate(requests, Sampling(max_new_tokens=9, stop_ids=frozenset()))
    assert [(len(c.token_ids), c.truncated) for [c] in groups] == [(3, True), (9, True)]


def test_each_prefix_is_computed_once_and_finished_responses_leave():
    model, seen = tiny.model(), []
    model.get_input_embeddings().register_forward_hook(lambda _, inputs, __: seen.append(inputs[0].numel()))
    requests = [Request(prompt_ids=(*SYSTEM, 10 + i, 5), seeds=tuple(range(4 * i, 4 * i + 4))) for i in range(6)]
    groups = engine(model, most=8).generate(requests, Sampling(max_new_tokens=10, stop_ids=STOPS))
    decoded = sum(len(tokens) - 1 for group in tokens_of(groups) for tokens in group)
    assert sum(seen) == len(SYSTEM) + 6 * 2 + decoded


@both_paths
def test_new_weights_are_sampled_from_at_once(fast):
    model, sampling = tiny.model(), Sampling(max_new_tokens=6, stop_ids=STOPS)
    policy = as_policy(model, fast)[0]
    sampler = build_engine(policy, EngineConfig(), 128)
    sampler.generate(REQUESTS, sampling)
    model.load_state_dict(tiny.model(seed=1).state_dict())
    sampler.update_weights(1, policy)
    assert_scored_as_by(tiny.model(seed=1), REQUESTS, sampler.generate(REQUESTS, sampling), 1.0)


def test_broken_weights_are_an_error():
    model = tiny.model()
    model.model.norm.weight.data[0] = torch.nan
    with pytest.raises(RunError, match="not finite"):
        engine(model).generate(REQUESTS, Sampling(max_new_tokens=2, stop_ids=STOPS))


@pytest.mark.parametrize("top_p", [0.3, 0.9, 0.999])
@pytest.mark.parametrize("kernels", [CpuKernels, ReferenceKernels])
def test_top_p_draws_what_a_full_sort_would(top_p, kernels):
    """The rows run from sharp to nearly flat, so some need more than one look."""
    generator = torch.Generator().manual_seed(0)
    logits = torch.randn(40, 6000, generator=generator, dtype=torch.float64) * torch.linspace(0.1, 8, 40)[:, None]
    uniforms, expected = torch.rand(40, 1, generator=generator, dtype=torch.float64), []
    for row, uniform in zip(logits.softmax(-1), uniforms, strict=True):
        probabilities, order = row.sort(descending=True)
        nucleus = probabilities[: int((probabilities.cumsum(0) < top_p).sum()) + 1].cumsum(0)
        expected.append(int(order[(nucleus < (1 - uniform) * nucleus[-1]).sum()]))
    assert kernels().sample(logits, uniforms, 1.0, 0, top_p).tokens.tolist() == expected
