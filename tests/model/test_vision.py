"""Prompts with pictures, against plain transformers with its own processor, one sequence at a time."""

import copy
import pickle
from types import SimpleNamespace

import pytest
import tiny_vision
import torch
from tiny_vision import IMAGE, opened, problem, problems, random_image

from covey.errors import InputError
from covey.model.policy import FastPolicy
from covey.model.vision import encoder

RESPONSES = [(5, 6, 7, 8, 9), (5, 6, 7, 11)]


def turns_of(renderer, asked):
    return [SimpleNamespace(prompt_ids=renderer.encode(p), response_ids=ids) for p in asked for ids in RESPONSES]


def gradients(model, logprobs):
    (torch.randn(len(logprobs), generator=torch.Generator().manual_seed(1)) * logprobs).sum().backward()
    return {name: weight.grad.to_dense() for name, weight in model.named_parameters() if weight.requires_grad}


@pytest.mark.parametrize(
    ("family", "fast_path", "lora_rank", "train_vision"),
    [
        ("idefics3", True, 0, False),
        ("idefics3", True, 2, True),
        ("smolvlm", True, 0, True),
        ("qwen2_5_vl", True, 2, False),
        ("qwen2_5_vl", True, 0, True),
        ("idefics3", False, 2, False),
        ("qwen2_5_vl", False, 2, True),
        ("qwen3_vl", True, 0, True),
        ("qwen3_vl_moe", True, 2, False),
        ("qwen3_5", True, 2, False),
        ("qwen3_5", True, 0, False),
        ("gemma3", False, 0, False),
        ("gemma4", True, 0, True),
        ("gemma4_bidirectional", False, 0, False),
    ],
)
def test_logprobs_and_gradients(seeing_model, family, fast_path, lora_rank, train_vision):
    folder = seeing_model(family)
    policy, renderer = opened(folder, fast_path=fast_path, lora_rank=lora_rank, train_vision=train_vision)
    assert isinstance(policy, FastPolicy) == fast_path
    assert any("vis" in name for name in policy.trained()) == train_vision
    oracle, processor = tiny_vision.twin_of(policy, folder), tiny_vision.processor(folder)

    inputs = [tiny_vision.inputs(processor, each) for each in problems()]
    expected = torch.cat([tiny_vision.logprobs(oracle, each, ids) for each in inputs for ids in RESPONSES])
    actual = policy(turns_of(renderer, problems())).logprobs
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)
    wanted, got = gradients(oracle, expected), gradients(policy.model, actual)
    largest = max(gradient.abs().max() for gradient in wanted.values())
    assert largest > 0.1
    torch.testing.assert_close(got, wanted, atol=2e-5 * largest, rtol=0)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("idefics3", {}),
        ("idefics3", {"size": {"longest_edge": 40}}),
        ("idefics3", {"max_image_size": {"longest_edge": 8}}),
        ("idefics3", {"do_image_splitting": False}),
        ("smolvlm", {}),
        ("qwen2_5_vl", {}),
        ("qwen2_5_vl", {"max_pixels": 256}),
        ("qwen3_5", {}),
        ("gemma3", {}),
        ("gemma4", {"max_soft_tokens": 140}),
    ],
)
def test_the_saved_processor_gives_the_ids_that_were_trained_on(seeing_model, tmp_path, family, settings):
    source, renderer = tiny_vision.reader(seeing_model(family), image_processor=settings)
    source.save(tmp_path)
    source.architecture.save_pretrained(tmp_path)
    theirs, (_, reopened) = tiny_vision.processor(tmp_path), tiny_vision.reader(str(tmp_path))
    for size in [(1, 1), (3, 90), (16, 16), (17, 16), (33, 17), (31, 64), (100, 41)]:
        asked = problem("a", random_image(0, *size), "b")
        ids = list(map(int, renderer.encode(asked)))
        assert ids == tiny_vision.inputs(theirs, asked)["input_ids"][0].tolist()
        assert renderer.encode(asked) == reopened.encode(asked)


def test_equal_ids_with_another_image_are_another_prompt(seeing_model):
    _, renderer = tiny_vision.reader(seeing_model())
    first, again, other = (renderer.encode(problem(random_image(seed), "a")) for seed in (0, 0, 1))
    assert list(map(int, first)) == list(map(int, other))
    assert len({first, again, other, pickle.loads(pickle.dumps(first)), copy.deepcopy(other)}) == 2
    assert first != tuple(map(int, first))


def test_an_image_token_in_a_users_text_or_a_response_is_an_ordinary_token(seeing_model):
    folder = seeing_model()
    policy, renderer = opened(folder)
    asked, response = problem("<image>", random_image(0), "a"), (IMAGE, 5, 6)
    ids = renderer.encode(asked)
    actual = policy([SimpleNamespace(prompt_ids=ids, response_ids=response)]).logprobs

    # Transformers would fill every image token, so another token takes this one's embedding and place.
    oracle, stand_in = tiny_vision.load(folder), IMAGE + 3
    embeddings = oracle.get_input_embeddings().weight.data
    embeddings[stand_in], oracle.lm_head.weight.data[[IMAGE, stand_in]] = (
        embeddings[IMAGE],
        oracle.lm_head.weight.data[[stand_in, IMAGE]],
    )
    inputs = tiny_vision.inputs(tiny_vision.processor(folder), problem("<end_of_utterance>", random_image(0), "a"))
    torch.testing.assert_close(actual, tiny_vision.logprobs(oracle, inputs, (stand_in, 5, 6)), atol=1e-4, rtol=0)


def test_a_frozen_encoders_embeddings_are_kept_within_a_bound(seeing_model, monkeypatch):
    policy, renderer = opened(seeing_model(), image_processor={"do_image_splitting": False})
    monkeypatch.setattr(encoder, "EMBEDDING_CACHE_BYTES", 2 * 4 * 32 * 4)  # two pictures of 4 tokens
    with tiny_vision.counted_encodings() as encoded:
        counts = []
        for seed in (0, 1, 0, 2, 0, 1):
            policy(turns_of(renderer, [problem(random_image(seed), "a")]))
            counts.append(len(encoded))
    assert counts == [1, 2, 2, 3, 3, 4]


@pytest.mark.parametrize(("family", "train_vision"), [("idefics3", True), ("qwen2_5_vl", False)])
def test_bfloat16_is_close(seeing_model, family, train_vision):
    scores, grads = [], []
    for precision in ("float32", "bfloat16"):
        policy, renderer = opened(seeing_model(family), precision=precision, train_vision=train_vision)
        scores.append(policy(turns_of(renderer, problems()[:2])).logprobs)
        grads.append(torch.cat([each.flatten() for each in gradients(policy.model, scores[-1]).values()]))
    assert 0 < (scores[0] - scores[1]).abs().mean() < 0.1
    assert torch.cosine_similarity(*grads, dim=0) > 0.98


@pytest.mark.parametrize(
    ("family", "settings", "message"),
    [
        ("idefics3", {"image_processor": {"do_image_spliting": False}}, "do_image_splitting"),
        ("idefics3", {"image_processor": {"do_image_splitting": "no"}}, "true or false"),
        ("idefics3", {"image_processor": {"max_image_size": {"longest_edge": 12}}}, "a multiple of 8"),
        ("idefics3", {"image_processor": {"size": 32}}, "longest_edge"),
        ("qwen2_5_vl", {"image_processor": {"max_pixels": 1}}, "from 1 to max_pixels"),
        ("idefics3", {"lora_rank": 2, "lora_targets": ["fc1"]}, "lora_targets"),
        ("idefics3", {"lora_rank": 2, "lora_targets": ["up_proj"], "train_vision": True}, "no layer in the vision"),
    ],
)
def test_bad_settings_are_refused(seeing_model, family, settings, message):
    with pytest.raises(InputError, match=message):
        opened(seeing_model(family), **settings)
