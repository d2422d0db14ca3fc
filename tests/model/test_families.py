"""Every model family, as a tiny random model, against plain transformers one row at a time."""

from dataclasses import replace

import back_ends
import episodes
import pytest
import tiny
import torch

from covey.algorithm.config import AlgorithmConfig
from covey.engine.build import build_engine
from covey.engine.config import EngineConfig
from covey.engine.protocol import Request, Sampling
from covey.kernels.cpu import onednn, paged
from covey.learner.config import TrainConfig
from covey.learner.learner import Learner
from covey.model.activation_checkpointing import recomputing
from covey.model.adapters import add_adapter
from covey.model.config import ModelConfig
from covey.model.coverage import why_not_fast
from covey.model.experts import is_experts, is_router
from covey.model.families import all_families, family_of
from covey.model.placement import Placement
from covey.model.policy import FastPolicy, Policy
from covey.training.loop import learn

MODELS = tiny.FAST | tiny.OTHER_FAST
PROMPT = (0, 9, 8, 7, 6, 5, 4, 11, 12)
SAMPLING = Sampling(max_new_tokens=5, stop_ids=frozenset(), temperature=0.8)
REWARDS, RATE = (1.0, 0.0, 0.25), 0.02
CPU = torch.device("cpu")


def build(architecture, lora=False, **settings):
    model = tiny.model(architecture, **settings)
    if lora:
        model = add_adapter(model, ModelConfig(lora_rank=2)).eval()
    for name, weight in model.named_parameters():
        if "lora_B" in name or name.endswith("proj_bias"):  # they start as zeros, which would hide their faults
            weight.data.normal_(std=0.1)
    return model


def as_turn(prompt, completion):
    return replace(episodes.turn(prompt, completion.token_ids, completion.logprobs), routes=completion.routes)


def sample_turn(session, prompt, seed=0):
    session.submit(0, prompt, seed, SAMPLING.max_new_tokens)
    while not (finished := session.advance()):
        pass
    return as_turn(prompt, finished[0][1])


def sample_group(engine):
    """Two responses, and an episode whose second turn continues its first, and whose third rewrites it."""
    (pair,) = engine.generate([Request(prompt_ids=PROMPT, seeds=(1, 2))], SAMPLING)
    session = engine.session(SAMPLING)
    first = sample_turn(session, PROMPT, 3)
    second = sample_turn(session, (*PROMPT, *first.response_ids, 20, 21), 4)
    third = sample_turn(session, (*PROMPT, *first.response_ids[:2], 22, *second.response_ids), 5)
    return [*((as_turn(PROMPT, each),) for each in pair), (first, second, third)]


def row_logprobs(model, turn):
    return tiny.logprobs(model, turn.prompt_ids, turn.response_ids, SAMPLING.temperature)[0]


def trained_weights(model):
    return torch.cat([weight.detach().flatten() for weight in model.parameters() if weight.requires_grad])


def assert_a_step_is_exact(policy, oracle, score=row_logprobs):
    """Sample a group, take a step of GRPO by gradient descent, and sample from the new weights."""
    engine = build_engine(policy, EngineConfig(), 128)
    group, start = sample_group(engine), trained_weights(oracle)
    rewards = torch.tensor(REWARDS)
    for turns, advantage in zip(group, (rewards - rewards.mean()) / (rewards.std() + 1e-6), strict=True):
        expected = torch.cat([score(oracle, turn) for turn in turns])
        assert [each for turn in turns for each in turn.logprobs] == pytest.approx(expected.tolist(), abs=1e-4)
        (advantage * expected.mean() / len(group)).backward()
    with torch.no_grad():
        for weight in oracle.parameters():
            if weight.grad is not None:
                weight += RATE * weight.grad

    config = TrainConfig(optimizer="sgd", learning_rate=RATE, max_grad_norm=0)
    learner = Learner(policy, AlgorithmConfig(preset="grpo"), config, SAMPLING.temperature, 64)
    assert learn(learner, [episodes.group(REWARDS, group)], step=1).metrics["sampler_gap"] < 1e-4
    update = trained_weights(oracle) - start
    assert (trained_weights(policy.model) - start - update).norm() < 5e-4 * update.norm()

    engine.update_weights(1, policy)
    turn = sample_turn(engine.session(SAMPLING), PROMPT)
    assert turn.logprobs == pytest.approx(score(oracle, turn).tolist(), abs=2e-4)


def test_every_family_has_a_tiny_model():
    assert {family_of(tiny.config(architecture)) for architecture in MODELS} == set(all_families())


@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
@pytest.mark.parametrize("architecture", MODELS)
def test_logprobs_and_an_update_equal_plain_transformers(architecture, lora, monkeypatch):
    back_ends.use(monkeypatch, page_size=4)
    monkeypatch.setattr(paged, "_WORTH_SHARING", 1)
    model = build(architecture, lora)
    assert why_not_fast(Policy(model)) is None
    assert_a_step_is_exact(FastPolicy(model), build(architecture, lora))


@pytest.mark.parametrize("architecture", ["gpt_oss", "qwen3_moe", "gemma4"])
def test_with_a_gpus_graphs_and_the_reference_kernels(architecture, monkeypatch):
    back_ends.use(monkeypatch, "graphs", page_size=4)
    assert_a_step_is_exact(FastPolicy(build(architecture)), build(architecture))


@pytest.mark.parametrize("architecture", ["gpt_oss", "qwen3_moe", "gemma4", "nemotron_h"])
def test_with_the_native_kernels(architecture, monkeypatch):
    back_ends.use(monkeypatch, "native", page_size=4)
    assert_a_step_is_exact(FastPolicy(build(architecture)), build(architecture))


def test_experts_on_onednn(monkeypatch):
    back_ends.use(monkeypatch, avoids_mkl=True)
    monkeypatch.setattr(onednn, "LARGE_WEIGHT", 0)
    assert_a_step_is_exact(FastPolicy(build("gpt_oss")), build("gpt_oss"))


def bfloat16_policy(model):
    placement = Placement(CPU, torch.bfloat16)
    placement.convert(model)
    return FastPolicy(model, placement)


@pytest.mark.parametrize(
    ("architecture", "lora"),
    [("gpt_oss", False), ("glm4_moe", True), ("qwen3_moe", False), ("gemma4_text", True), ("gemma4", False)],
)
def test_bfloat16_rounds_like_transformers_and_replays_routing(architecture, lora):
    policy = bfloat16_policy(build(architecture, lora))
    turns = [turn for turns in sample_group(build_engine(policy, EngineConfig(), 128)) for turn in turns]
    assert all(turn.routes for turn in turns) == (architecture != "gemma4")
    logprobs = policy(turns, SAMPLING.temperature).logprobs
    oracle = build(architecture, lora)
    exact = torch.cat([row_logprobs(oracle, turn) for turn in turns])
    rounded = torch.cat([row_logprobs(oracle.bfloat16(), turn) for turn in turns])
    # Rounding may send a token to another expert than float32 would, so both precisions replay the same choices.
    replayed = FastPolicy(build(architecture, lora))(turns, SAMPLING.temperature).logprobs
    assert (logprobs - replayed).abs().median() < 3 * (rounded - exact).abs().median()
    assert (logprobs - torch.tensor([each for turn in turns for each in turn.logprobs])).abs().mean() < 0.05
    logprobs.sum().backward()
    assert all(weight.grad.dtype == torch.float32 for name, weight in policy.trained().items() if "experts" in name)


@pytest.mark.parametrize(
    ("architecture", "kernels"),
    [
        ("mixtral", "graphs"),
        ("gpt_oss", "cpu"),
        ("glm4_moe", "graphs"),
        ("gemma4_text", "cpu"),
        ("qwen3_next", "graphs"),
        ("granitemoehybrid", "cpu"),
        ("lfm2_moe", "graphs"),
        ("nemotron_h", "cpu"),
    ],
)
def test_the_learner_replays_the_samplers_experts_after_the_routers_change(architecture, kernels, monkeypatch):
    def choices(model):
        seen = []
        for module in filter(is_experts, model.modules()):
            module.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[1].sort().values))
        return seen

    back_ends.use(monkeypatch, kernels, page_size=4)
    policy, oracle = FastPolicy(build(architecture)), build(architecture)
    turn = sample_group(build_engine(policy, EngineConfig(replay_routing=True), 128))[-1][-1]
    wanted, got = choices(oracle), choices(policy)
    oracle(torch.tensor([turn.prompt_ids + turn.response_ids[:-1]]))
    for router in filter(is_router, policy.modules()):
        getattr(router, "proj", router).weight.data.neg_()

    policy([replace(turn, routes=())])
    assert not torch.stack(got).equal(torch.stack(wanted))
    got.clear()
    with recomputing(policy):
        logprobs = policy([turn]).logprobs
    logprobs.sum().backward()
    assert torch.stack(got).equal(torch.stack(wanted + wanted[::-1]))  # the backward pass reruns each layer


def test_replaying_the_routers_own_choices_leaves_the_gradient_as_it_is():
    policy = FastPolicy(build("glm4_moe"))
    turns = sample_group(build_engine(policy, EngineConfig(replay_routing=True), 128))[-1]
    router = next(filter(is_router, policy.modules())).weight
    gradients = []
    for batch in (turns, [replace(turn, routes=()) for turn in turns], [replace(turns[0], routes=()), *turns[1:]]):
        policy.zero_grad()
        policy(batch).logprobs.sum().backward()
        gradients.append(router.grad)
    assert gradients[0].norm() > 0.01
    torch.testing.assert_close(gradients[:2], gradients[1:])


def longrope(switch):
    factors = {"short_factor": [1.0] * 2, "long_factor": [3.0, 8.0], "original_max_position_embeddings": switch}
    rope = {"rope_type": "longrope", "rope_theta": 100.0, **factors}
    return build("phi3", rope_parameters=rope, original_max_position_embeddings=switch, sliding_window=None)


def token_by_token(model, turn):
    """Each token's log-prob from a pass over exactly its own context."""
    rows = ((turn.prompt_ids + turn.response_ids[:n], (token,)) for n, token in enumerate(turn.response_ids))
    logits = [(model(torch.tensor([context])).logits[0, -1], token) for context, token in rows]
    return torch.cat([(each / SAMPLING.temperature).log_softmax(0)[list(token)] for each, token in logits])


@pytest.mark.parametrize(("kind", "kernels"), [(FastPolicy, "cpu"), (FastPolicy, "graphs"), (Policy, "cpu")])
@pytest.mark.parametrize("switch", [11, 14])
def test_longrope_goes_by_each_rows_own_length(switch, kind, kernels, monkeypatch):
    """At 14 the batch has short and long rows, and at 11 responses cross the switch."""
    back_ends.use(monkeypatch, kernels, page_size=4)
    assert_a_step_is_exact(kind(longrope(switch)), longrope(switch), token_by_token)


def llama4():
    scaled = {"floor_scale": 4, "attn_scale": 1.0, "no_rope_layers": [1, 0]}
    return build("llama4_text", num_local_experts=2, intermediate_size_mlp=48, **scaled)


@pytest.mark.parametrize(
    ("make", "kind"),
    [
        (lambda: longrope(11), FastPolicy),
        (lambda: longrope(11), Policy),
        (
            lambda: build("llama", rope_parameters={"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e4}),
            FastPolicy,
        ),
        (lambda: build("mistral3"), Policy),
        (llama4, Policy),
    ],
    ids=["longrope", "plain-longrope", "dynamic", "plain-ministral3", "plain-llama4"],
)
def test_a_response_does_not_depend_on_its_batch_mates(make, kind, monkeypatch):
    back_ends.use(monkeypatch, "graphs", page_size=4)
    requests = [Request(prompt_ids=(PROMPT * 2)[:length], seeds=(length,)) for length in (3, 8, 11, 12, 17)]
    groups, oracle = build_engine(kind(make()), EngineConfig(), 128).generate(requests, SAMPLING), make()
    for request, (completion,) in zip(requests, groups, strict=True):
        expected = token_by_token(oracle, as_turn(request.prompt_ids, completion))
        assert completion.logprobs == pytest.approx(expected.tolist(), abs=1e-4)


@pytest.mark.parametrize(
    ("architecture", "settings"),
    [
        ("starcoder2", {"sliding_window": 6}),
        ("gpt_neox", {}),
        ("cohere", {"logit_scale": 0.4}),
        ("granite", {"logits_scaling": 2.5}),
    ],
)
def test_an_unlisted_dense_model_may_take_the_fast_path(architecture, settings):
    model = build(architecture, **settings)
    assert why_not_fast(Policy(model)) is None
    assert_a_step_is_exact(FastPolicy(model), build(architecture, **settings))


@pytest.mark.parametrize(
    ("architecture", "settings", "reason"),
    [
        ("llama4_text", {"num_local_experts": 2, "intermediate_size_mlp": 48}, "chunked_attention layers"),
        ("granitemoe", {}, "routed experts"),
        ("bloom", {}, "attention of its own"),
        ("helium", {"sliding_window": 4096}, "window that only its mask applies"),
        ("helium", {"scaling_starts_at": 4096}, "scaling_starts_at"),
    ],
)
def test_what_a_short_text_would_not_show_means_the_plain_path(architecture, settings, reason):
    assert reason in why_not_fast(Policy(build(architecture, **settings)))
