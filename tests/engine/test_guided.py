"""Two-model decoding, against the worked example and a textbook loop on plain transformers."""

from collections import Counter
from random import Random

import back_ends
import pytest
import tiny
import torch
from peft import LoraConfig, get_peft_model
from scipy.stats import chisquare
from transformers import AutoModelForCausalLM

from covey.engine.build import build_engine, build_guided_engine
from covey.engine.config import GATES, EngineConfig, GuideConfig
from covey.engine.guided import GuidedSampler
from covey.engine.protocol import Request, Sampling
from covey.engine.sequence import SequenceState
from covey.model.config import ModelConfig
from covey.model.info import read_model_info
from covey.model.pair import Contrast, ModelPair, entropy, load_pair
from covey.model.policy import FastPolicy, Policy

BASE, TUNED = [0.5, 0.3, 0.2], [0.2, 0.7, 0.1]
PROMPTS = [(0, 9, 8, 11), (0, 9, 8, *range(12, 22)), (0, 9), (0, 9, 8, 30, 31)]
REQUESTS = [Request(prompt_ids=p, seeds=tuple(range(10 * i, 10 * i + 2 + i % 2))) for i, p in enumerate(PROMPTS)]
SAMPLING = Sampling(max_new_tokens=10, stop_ids=frozenset({1, 2, 20, 21}))
SHARED = len(tiny.PIECES)
ALWAYS = {"gate": "random", "tau": 1}
TAUS = {"delta": -0.3, "entropy": 3.15, "entropy-tuned": 3.15, "kl": 1.1, "kl-base": 1.1, "kl-mean": 1.1, "random": 0.4}


def close(values):
    return pytest.approx(values, abs=2e-6)


def logits(probabilities, rows=1):
    """Not normalised, as a model's are not."""
    return torch.tensor([probabilities] * rows, dtype=torch.float64).log() + 3 * probabilities[0]


def one_token(draws, base=BASE, tuned=TUNED, sampling=None, **guide):
    sampling = Sampling(max_new_tokens=1, stop_ids=frozenset(), **sampling or {})
    sequences = [SequenceState((), seed, 1, sampling) for seed in range(draws)]
    GuidedSampler(GuideConfig(**guide)).sample(sequences, lambda _: [logits(base, draws), logits(tuned, draws)])
    return [sequence.completion for sequence in sequences]


def assert_drawn_from(completions, probabilities):
    counts = Counter(completion.token_ids[0] for completion in completions)
    possible = [token for token, p in enumerate(probabilities) if p]
    assert set(counts) == set(possible)
    expected = [len(completions) * probabilities[token] / sum(probabilities) for token in possible]
    assert chisquare([counts[token] for token in possible], expected).pvalue > 0.001


def test_the_worked_examples_figures():
    both = Contrast.of_logits(logits(BASE, 3), logits(TUNED, 3))
    assert both.delta(torch.arange(3)).tolist() == close([-0.916291, 0.847298, -0.693147])
    assert [entropy(both.base)[0], entropy(both.tuned)[0]] == close([1.029653, 0.801819])
    assert [both.kl_tuned_base()[0], both.kl_base_tuned()[0]] == close([0.340536, 0.342585])
    assert both.extrapolated(torch.tensor([0]), 0.05).softmax(-1)[0].tolist() == close([0.187679, 0.717429, 0.094892])


@pytest.mark.parametrize(
    ("guide", "emitted", "fires"),
    [
        ({"tau": -0.3, "gamma": 0.05}, [0.131375, 0.802200, 0.066425], 0.7),
        ({"tau": -1}, BASE, 0),
        ({"tau": 1, "gamma": 0}, TUNED, 1),
        (ALWAYS | {"gamma": 1}, [0.04 / 0.5, 0.49 / 0.3, 0.01 / 0.2], 1),
        ({"gate": "random", "tau": 0.25, "gamma": 0}, [0.425, 0.4, 0.175], 0.25),
    ],
)
def test_what_a_gate_emits(guide, emitted, fires):
    completions = one_token(8000, **guide)
    assert_drawn_from(completions, emitted)
    assert sum(len(completion.fired) for completion in completions) / 8000 == pytest.approx(fires, abs=0.02)


def test_the_gate_reads_whole_distributions_and_temperature_and_top_p_come_after_mixing():
    """At temperature ½ and top-p 0.8 the base proposes only the first two tokens, and only the first fires."""
    completions = one_token(4000, sampling={"temperature": 0.5, "top_p": 0.8}, tau=-0.8, gamma=0.05)
    assert {completion.token_ids[0] for completion in completions} == {1}
    assert sum(len(completion.changed) for completion in completions) / 4000 == pytest.approx(25 / 34, abs=0.025)


def test_a_token_that_either_model_rules_out_is_never_drawn_anew():
    completions = one_token(2000, base=[0.5, 0.25, 0.25, 0], tuned=[0.25, 0.25, 0, 0.5], **ALWAYS, gamma=1)
    assert_drawn_from(completions, [1 / 3, 2 / 3, 0, 0])


def by_the_book(base, tuned, prompt, seed, guide):
    """One sequence at a time, with no cache. Returns the tokens, and where the gate fired and changed one."""

    def pick(probabilities, stream):
        return int((probabilities.cumsum(0) < (1 - stream.random()) * probabilities.sum()).sum())

    first, second, tokens, fired, changed = Random(seed), SequenceState((), seed, 0, SAMPLING).second_stream, [], [], []
    while len(tokens) < SAMPLING.max_new_tokens and not SAMPLING.stop_ids.intersection(tokens):
        p, q = (model(torch.tensor([[*prompt, *tokens]])).logits[0, -1].softmax(0) for model in (base, tuned))
        token = proposed = pick(p[:SHARED], first)
        b, t = (torch.distributions.Categorical(each[:SHARED]) for each in (p, q))
        kls = torch.distributions.kl_divergence(t, b), torch.distributions.kl_divergence(b, t)
        fires = {
            "delta": (q[token] / p[token]).log() <= guide.tau,
            "entropy": -(p * p.log()).sum() >= guide.tau,
            "entropy-tuned": -(q * q.log()).sum() >= guide.tau,
            "kl": kls[0] >= guide.tau,
            "kl-base": kls[1] >= guide.tau,
            "kl-mean": sum(kls) / 2 >= guide.tau,
            "random": guide.gate == "random" and second.random() < guide.tau,
        }[guide.gate]
        if fires:
            token = pick(q[:SHARED] ** (1 + guide.gamma) / p[:SHARED] ** guide.gamma, second)
            fired.append(len(tokens))
            changed += [len(tokens)] * (token != proposed)
        tokens.append(token)
    return tokens, fired, changed


def assert_by_the_book(pair, base, tuned, gate="delta", most=5):
    guide = GuideConfig(gate=gate, tau=TAUS[gate], gamma=0.3)
    groups = build_guided_engine(pair, guide, EngineConfig(max_responses=most), 128).generate(REQUESTS, SAMPLING)
    made = [(c.token_ids, c.fired, c.changed) for group in groups for c in group]
    assert made == [by_the_book(base, tuned, r.prompt_ids, seed, guide) for r in REQUESTS for seed in r.seeds]
    assert 0 < sum(len(fired) for _, fired, _ in made) < sum(len(tokens) for tokens, _, _ in made)


@pytest.mark.parametrize(("gate", "kernels"), [*((gate, "cpu") for gate in GATES), ("delta", "graphs")])
def test_each_gate_decodes_by_the_book(gate, kernels, monkeypatch):
    back_ends.use(monkeypatch, kernels, page_size=4)
    pair = ModelPair(FastPolicy(tiny.model()), FastPolicy(tiny.model(seed=1)))
    assert_by_the_book(pair, tiny.model(), tiny.model(seed=1), gate)


@pytest.mark.parametrize(
    ("base", "tuned", "path", "gate"),
    [
        ({"architecture": "gpt2"}, {"architecture": "gemma2", "seed": 1}, FastPolicy, "delta"),
        ({"vocab_size": 64}, {"seed": 1, "hidden_size": 48}, FastPolicy, "delta"),
        ({}, {"vocab_size": 64, "seed": 1}, FastPolicy, "kl-mean"),
        ({"vocab_size": 64}, {"architecture": "gpt2"}, Policy, "delta"),
        ({}, {"architecture": "granitemoe", "seed": 1}, Policy, "delta"),
        ({}, {"architecture": "lfm2", "seed": 1}, Policy, "delta"),
        ({"architecture": "qwen3_5_text"}, {"architecture": "lfm2", "seed": 1}, FastPolicy, "delta"),
    ],
)
def test_models_of_other_shapes_and_paddings_decode_together(base, tuned, path, gate):
    pair = ModelPair(path(tiny.model(**base)), path(tiny.model(**tuned)))
    assert_by_the_book(pair, tiny.model(**base), tiny.model(**tuned), gate)


@pytest.mark.parametrize("path", [FastPolicy, Policy])
def test_a_gate_that_never_fires_gives_the_base_models_own_samples(path):
    pair = ModelPair(path(tiny.model()), path(tiny.model(seed=1)))
    guided = build_guided_engine(pair, GuideConfig(tau=-1000), EngineConfig(), 128).generate(REQUESTS, SAMPLING)
    alone = build_engine(pair.base, EngineConfig(), 128).generate(REQUESTS, SAMPLING)
    assert [c.token_ids for group in guided for c in group] == [c.token_ids for group in alone for c in group]


def test_a_gate_that_always_fires_draws_from_the_tuned_model():
    pair = ModelPair(FastPolicy(tiny.model()), FastPolicy(tiny.model(seed=1)))
    engine = build_guided_engine(pair, GuideConfig(**ALWAYS, gamma=0), EngineConfig(), 128)
    for request, group in zip(REQUESTS, engine.generate(REQUESTS, SAMPLING), strict=True):
        for completion in group:
            expected, _ = tiny.logprobs(tiny.model(seed=1), request.prompt_ids, completion.token_ids)
            assert completion.logprobs == pytest.approx(expected.tolist(), abs=1e-4)


def test_later_turns_are_guided_from_both_caches():
    base, tuned, guide = tiny.model(), tiny.model("qwen3", seed=1), GuideConfig(gamma=0.3)
    pair = ModelPair(FastPolicy(tiny.model()), FastPolicy(tiny.model("qwen3", seed=1)))
    session = build_guided_engine(pair, guide, EngineConfig(max_responses=3), 128).session(SAMPLING)
    contexts, turns = dict(enumerate(PROMPTS)), Counter()
    for episode, context in contexts.items():
        session.submit(episode, context, len(context), SAMPLING.max_new_tokens)
    while session.busy:
        for episode, c in session.advance():
            context = contexts[episode]
            assert (c.token_ids, c.fired, c.changed) == by_the_book(base, tuned, context, len(context), guide)
            contexts[episode] = context = (*context, *c.token_ids, 7, 8)
            turns[episode] += 1
            if turns[episode] < 3:
                session.submit(episode, context, len(context), SAMPLING.max_new_tokens)
    assert list(turns.values()) == [3] * len(PROMPTS)


@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": "all-linear"},
        {"target_modules": ["v_proj", "up_proj"], "use_rslora": True},
        {"target_modules": "all-linear", "use_dora": True},
        {"target_modules": ["lm_head", "q_proj"]},
    ],
)
def test_an_adapter_and_its_base_hold_the_weights_once(settings, tmp_path, monkeypatch):
    folder = tiny.save(tmp_path / "base", attention_bias=True, mlp_bias=True, tie_word_embeddings=False)
    lora = LoraConfig(r=2, lora_alpha=3, init_lora_weights=False, **settings)
    tuned = get_peft_model(AutoModelForCausalLM.from_pretrained(folder), lora).eval()
    tuned.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    sources = [read_model_info(ModelConfig(name=name)) for name in (folder, str(tmp_path / "adapter"))]
    pair, _ = load_pair(ModelConfig(), *sources)
    own = {weight.data_ptr() for name, weight in pair.tuned.named_parameters() if "lora_" not in name}
    assert own == {weight.data_ptr() for weight in pair.base.parameters()}

    kernels, packed = back_ends.use(monkeypatch), []
    pack = kernels.pack
    kernels.pack = lambda weight, bias: packed.append(weight.numel()) or pack(weight, bias)
    assert_by_the_book(pair, AutoModelForCausalLM.from_pretrained(folder), tuned)
    assert sum(packed) < sum(weight.numel() for weight in pair.base.parameters())


@pytest.mark.parametrize("settings", [{"bias": "all"}, {"init_lora_weights": "olora"}])
def test_an_adapter_that_changes_the_full_weights_leaves_the_base_model_alone(settings, tmp_path):
    folder = tiny.save(tmp_path / "base", "qwen2")
    tuned = get_peft_model(AutoModelForCausalLM.from_pretrained(folder), LoraConfig(r=2, **settings)).eval()
    for weight in filter(lambda weight: weight.requires_grad, tuned.parameters()):
        weight.data += 0.3 * torch.randn_like(weight)
    tuned.save_pretrained(tmp_path / "adapter")
    pair, _ = load_pair(
        ModelConfig(), *(read_model_info(ModelConfig(name=f"{tmp_path}/{n}")) for n in ("base", "adapter"))
    )
    assert_by_the_book(pair, AutoModelForCausalLM.from_pretrained(folder), tuned)
