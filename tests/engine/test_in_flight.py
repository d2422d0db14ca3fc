"""Turns that are cancelled, or whose weights change, in flight. The tests for vLLM are in test_vllm_faults.py."""

import copy

import back_ends
import pytest
import tiny
import torch

from covey.engine.build import build_overlapping_engine
from covey.engine.config import EngineConfig
from covey.engine.protocol import Sampling
from covey.model.experts import ROUTE_TYPE, is_experts
from covey.model.policy import FastPolicy, Policy

SAMPLING = Sampling(max_new_tokens=14, stop_ids=frozenset())
PROMPTS = [(0, 9, 8, 7, 6, 5, 4, 11)] * 2 + [(0, 9, 8, *range(12, 22)), (30,)]


def advance_a_little(engine, session):
    engine.interrupt()  # the plain engine then draws one token
    return dict(session.advance())


def shake(policy, oracle):
    """Change every weight, and return plain transformers with the new ones."""
    generator = torch.Generator().manual_seed(0)
    for weight in policy.parameters():
        weight.data += 0.05 * torch.randn(weight.shape, generator=generator)
    oracle = copy.deepcopy(oracle)
    oracle.load_state_dict(policy.model.state_dict())
    return oracle


@pytest.mark.parametrize(
    ("architecture", "kind", "kernels"),
    [
        ("llama", FastPolicy, "cpu"),
        ("llama", FastPolicy, "graphs"),
        ("qwen3_5_text", FastPolicy, "cpu"),
        ("qwen3_moe", FastPolicy, "cpu"),
        ("llama", Policy, "cpu"),
    ],
)
def test_each_token_has_the_log_prob_of_the_version_that_it_records(architecture, kind, kernels, monkeypatch):
    back_ends.use(monkeypatch, kernels, page_size=4)
    policy, oracles, ended = kind(tiny.model(architecture)), [tiny.model(architecture)], {}
    engine = build_overlapping_engine(policy, EngineConfig(max_responses=3, replay_routing=True), 128)
    session = engine.session(SAMPLING)
    for episode, prompt in enumerate(PROMPTS):
        session.submit(episode, prompt, episode, 14)
    for version in (1, 2):
        ended |= advance_a_little(engine, session)
        oracles.append(shake(policy, oracles[0]))
        ended |= advance_a_little(engine, session)  # the learner's changes do not reach the engine by themselves
        engine.update_weights(version, policy)
    while session.busy:
        ended |= dict(session.advance())

    assert [set(ended[episode].versions) for episode in range(4)] == [{0, 1, 2}] * 3 + [{2}]
    for episode, completion in ended.items():
        by_version = [tiny.logprobs(oracle, PROMPTS[episode], completion.token_ids)[0] for oracle in oracles]
        expected = [by_version[version][index].item() for index, version in enumerate(completion.versions)]
        assert completion.logprobs == pytest.approx(expected, abs=1e-4)
        assert (by_version[0] - by_version[2]).abs().max() > 0.01
    if architecture == "qwen3_moe":  # the routes are one whole pass of the newest weights
        chosen, completion = [], ended[0]
        for module in filter(is_experts, oracles[2].modules()):
            module.register_forward_pre_hook(lambda _, inputs: chosen.append(inputs[1].sort().values))
        oracles[2](torch.tensor([[*PROMPTS[0], *completion.token_ids[:-1]]]))
        expected = torch.stack(chosen, 1)
        routes = torch.frombuffer(bytearray().join(completion.routes), dtype=ROUTE_TYPE).view_as(expected)
        assert routes.long().sort().values.equal(expected)


@pytest.mark.parametrize(("architecture", "kind"), [("qwen3_5_text", FastPolicy), ("llama", Policy)])
def test_a_cancelled_turn_is_never_given_and_disturbs_no_other(architecture, kind, monkeypatch):
    back_ends.use(monkeypatch, "cpu", page_size=4)
    engine = build_overlapping_engine(kind(tiny.model(architecture)), EngineConfig(max_responses=3), 128)
    session, ended = engine.session(SAMPLING), []
    for episode, prompt in enumerate(PROMPTS):
        session.submit(episode, prompt, episode, 14)
    assert not advance_a_little(engine, session) | advance_a_little(engine, session)
    session.cancel(0)  # running
    session.release(2)
    session.cancel(3)  # waiting
    session.cancel(7)  # unknown
    session.submit(0, PROMPTS[0], 9, 5)
    while session.busy:
        ended += session.advance()

    assert sorted((episode, len(completion.token_ids)) for episode, completion in ended) == [(0, 5), (1, 14)]
    for episode, completion in ended:
        expected, _ = tiny.logprobs(tiny.model(architecture), PROMPTS[episode], completion.token_ids)
        assert completion.logprobs == pytest.approx(expected.tolist(), abs=1e-4)
        session.release(episode)
    assert kind is Policy or engine.scheduler.blocks.pages_held == 0


def test_the_plain_engine_gives_short_turns_before_a_long_one_ends():
    session = build_overlapping_engine(Policy(tiny.model()), EngineConfig(), 128).session(SAMPLING)
    for episode, limit in enumerate((14, 2, 3)):
        session.submit(episode, PROMPTS[episode], episode, limit)
    assert [[episode for episode, _ in session.advance()] for _ in range(2)] == [[1, 2], [0]]
