"""Sampling after pictures, against plain transformers."""

import back_ends
import pytest
import tiny_vision
import torch
from episodes import turn
from tiny_vision import IMAGE, opened, problem, problems, random_image

from covey.engine.build import build_engine, build_guided_engine
from covey.engine.config import EngineConfig, GuideConfig
from covey.engine.engine import LocalEngine
from covey.engine.protocol import Request, Sampling
from covey.model import inference
from covey.model.pair import ModelPair

SAMPLING = Sampling(max_new_tokens=7, stop_ids=frozenset({1, 2, 3}))


def engine_of(policy, most=64, **settings):
    """It draws no image token, which transformers would take for an image's."""
    return build_engine(policy, EngineConfig(max_responses=most), 512, vocabulary=IMAGE, **settings)


def requests_for(renderer, asked):
    return [Request(prompt_ids=renderer.encode(each), seeds=(n, n + 100)) for n, each in enumerate(asked)]


def turns_of(requests, groups):
    pairs = zip(requests, groups, strict=True)
    return [turn(request.prompt_ids, each.token_ids, each.logprobs) for request, group in pairs for each in group]


@torch.no_grad()
def assert_exact(folder, asked, groups):
    oracle, processor = tiny_vision.load(folder), tiny_vision.processor(folder)
    for each, group in zip(asked, groups, strict=True):
        inputs = tiny_vision.inputs(processor, each)
        for completion in group:
            expected = tiny_vision.logprobs(oracle, inputs, completion.token_ids, IMAGE)
            assert completion.logprobs == pytest.approx(expected.tolist(), abs=1e-4)


@pytest.mark.parametrize(
    ("family", "kind", "most"),
    [
        ("idefics3", "fused", 64),
        ("idefics3", "plain", 64),
        ("qwen2_5_vl", "fused", 4),
        ("qwen2_5_vl", "unfused", 64),
        ("qwen2_5_vl", "static", 4),
        ("qwen2_5_vl", "plain", 64),
        ("qwen3_vl", "unfused", 4),
        ("qwen3_vl", "plain", 64),
        ("qwen3_5", "plain", 64),
        ("qwen3_5", "unfused", 4),
        ("qwen3_5", "unfused", 3),
        ("gemma3", "plain", 64),
        ("gemma4", "unfused", 4),
        ("gemma4", "plain", 64),
        ("gemma4_bidirectional", "plain", 64),
    ],
)
def test_logprobs(seeing_model, monkeypatch, family, kind, most):
    back_ends.use(monkeypatch, "graphs" if kind == "static" else "cpu", page_size=4)
    if kind == "unfused":
        monkeypatch.setattr(inference, "is_llama_shaped", lambda *_: False)
    policy, renderer = opened(seeing_model(family), fast_path=kind != "plain")
    groups = engine_of(policy, most).generate(requests_for(renderer, problems()), SAMPLING)
    assert_exact(seeing_model(family), problems(), groups)


def test_in_bfloat16_the_sampler_is_close_to_the_learner(seeing_model):
    policy, renderer = opened(seeing_model("qwen2_5_vl"), precision="bfloat16", train_vision=True)
    engine, requests = build_engine(policy, EngineConfig(), 512), requests_for(renderer, problems())
    assert isinstance(engine, LocalEngine)
    turns = turns_of(requests, engine.generate(requests, SAMPLING))
    sampled = torch.tensor([logprob for each in turns for logprob in each.logprobs])
    assert (policy(turns).logprobs - sampled).abs().mean() < 0.03


def test_an_image_that_all_prompts_share_is_encoded_once_over_several_prefills(seeing_model):
    policy, renderer = opened(seeing_model("qwen2_5_vl"), train_vision=True)
    asked = [problem(random_image(0), text) for text in ("a", "bc", "def")]
    with tiny_vision.counted_encodings() as encoded:
        groups = engine_of(policy, 2).generate(requests_for(renderer, asked), SAMPLING)
    assert len(encoded) == 1
    together = engine_of(policy).generate(requests_for(renderer, asked), SAMPLING)
    for (apart, _), (joined, _) in zip(groups, together, strict=True):
        assert apart.logprobs == pytest.approx(joined.logprobs, abs=1e-4)


@pytest.mark.parametrize("fast_path", [True, False])
@pytest.mark.parametrize(("train_vision", "counts"), [(False, [2, 2, 2]), (True, [2, 4, 4])])
def test_how_often_an_image_is_encoded(seeing_model, fast_path, train_vision, counts):
    """After sampling, the forward pass and the backward one, with three groups that have two pictures."""
    policy, renderer = opened(seeing_model("qwen2_5_vl"), fast_path=fast_path, train_vision=train_vision)
    asked = [problem(random_image(0), "a"), problem(random_image(1), "a"), problem("b", random_image(0))]
    requests, found = requests_for(renderer, asked), []
    with tiny_vision.counted_encodings() as encoded:
        groups = engine_of(policy, apart=True).generate(requests, SAMPLING)
        found.append(len(encoded))
        logprobs = policy(turns_of(requests, groups)).logprobs
        found.append(len(encoded))
        logprobs.sum().backward()
    assert [*found, len(encoded)] == counts


@pytest.mark.parametrize(("family", "fast_path"), [("qwen2_5_vl", True), ("qwen2_5_vl", False), ("gemma3", False)])
def test_a_second_model_sees_the_images_too(seeing_model, family, fast_path):
    """The gate always fires, so each token is drawn from the second model."""
    folder = seeing_model(family)
    (base, renderer), (tuned, _) = (opened(folder, fast_path=fast_path) for _ in range(2))
    for weight in base.causal_lm.model.get_submodule(
        "multi_modal_projector" if family == "gemma3" else "visual.merger"
    ).parameters():
        weight.data.neg_()
    engine = build_guided_engine(
        ModelPair(base, tuned), GuideConfig(gate="random", tau=1, gamma=0), EngineConfig(), 512
    )
    sampling = Sampling(max_new_tokens=7, stop_ids=frozenset(range(IMAGE, IMAGE + 4)))
    oracle, processor = tiny_vision.load(folder), tiny_vision.processor(folder)
    for each, group in zip(problems(), engine.generate(requests_for(renderer, problems()), sampling), strict=True):
        expected = tiny_vision.logprobs(oracle, tiny_vision.inputs(processor, each), group[0].token_ids)
        assert group[0].logprobs == pytest.approx(expected.tolist(), abs=1e-4)


@pytest.mark.parametrize("kernels", ["cpu", "graphs"])
def test_later_turns_also_where_the_history_is_rewritten_around_an_image(seeing_model, kernels, monkeypatch):
    back_ends.use(monkeypatch, kernels, page_size=4)
    folder = seeing_model("qwen2_5_vl")
    policy, renderer = opened(folder)
    oracle, processor = tiny_vision.load(folder), tiny_vision.processor(folder)
    session = engine_of(policy).session(SAMPLING)
    wide, tall = random_image(0), random_image(1, 16, 40)
    episodes = [
        [problem(wide, "a"), None, problem(wide, "b"), None, problem("c", wide, "b")],
        [problem("a"), None, problem("a", tall), None, problem("a", tall, "b", wide)],
    ]
    starts, added = {}, {}
    for both in zip(*episodes, strict=True):
        for episode, rewritten in enumerate(both):
            if rewritten is not None:
                starts[episode], added[episode] = rewritten, ()
            session.submit(episode, renderer.encode(starts[episode]) + added[episode], episode, 4)
        while session.busy:
            for episode, completion in session.advance():
                whole = (*added[episode], *completion.token_ids)
                with torch.no_grad():
                    expected = tiny_vision.logprobs(
                        oracle, tiny_vision.inputs(processor, starts[episode]), whole, IMAGE
                    )
                assert completion.logprobs == pytest.approx(expected[len(added[episode]) :].tolist(), abs=1e-4)
                added[episode] = (*whole, 9, 10, 11)
