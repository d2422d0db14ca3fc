"""Which recurrent states the engine keeps, what that saves, and what they take in memory."""

import back_ends
import pytest
import tiny

from covey.engine import runner
from covey.engine.build import build_engine
from covey.engine.config import EngineConfig
from covey.engine.protocol import Request, Sampling
from covey.model.footprint import ModelFootprint
from covey.model.policy import FastPolicy

SYSTEM = tuple(range(4, 44))
SAMPLING = Sampling(max_new_tokens=6, stop_ids=frozenset())


def counting_engine(monkeypatch, kernels="cpu", architecture="qwen3_5_text"):
    """Returns an engine, and a list of how many tokens each of its prefills has computed."""
    back_ends.use(monkeypatch, kernels, page_size=4)
    engine, counts = build_engine(FastPolicy(tiny.model(architecture)), EngineConfig(), 128), []
    prefill = engine.runner.prefill
    monkeypatch.setattr(engine.runner, "prefill", lambda batch: counts.append(batch.runs[-1].stop) or prefill(batch))
    return engine, counts


def turn(engine, context, episode=0, limit=6):
    """Sample one turn, check it against plain transformers, and return the context with it."""
    sequence = engine.add(context, 0, limit, SAMPLING, episode)
    while not sequence.finished:
        engine.step()
    logprobs, _ = tiny.logprobs(tiny.model("qwen3_5_text"), context, sequence.completion.token_ids)
    assert sequence.completion.logprobs == pytest.approx(logprobs.tolist(), abs=1e-4)
    return sequence.tokens


def test_a_system_prompt_and_a_groups_prompt_are_computed_once(monkeypatch):
    engine, counts = counting_engine(monkeypatch)
    engine.generate([Request(prompt_ids=(*SYSTEM, *[n] * 7), seeds=(0, 1, 2, 3)) for n in range(3)], SAMPLING)
    assert counts == [40 + 3 * 7]
    assert engine.scheduler.blocks._slots == 12 + 3 + 1  # the responses, the prompts' ends and the branch


def test_a_turn_goes_on_from_the_last_ones_end_and_a_rewritten_one_from_a_snapshot(monkeypatch):
    engine, counts = counting_engine(monkeypatch)
    second = (*turn(engine, SYSTEM), 5, 6, 7, 8, 9)
    turn(engine, second)
    turn(engine, (*second, 45, 45, 45))  # the response is replaced, so it starts at the prompt's end
    turn(engine, (*second[:30], 4, 4))  # no snapshot is this early, so one is left here
    turn(engine, (*second[:30], 5, 5))
    assert counts == [40, 1 + 5, 1 + 3, 32, 2]


def test_a_state_that_a_burst_carried_past_the_turns_end_is_not_reused(monkeypatch):
    engine, counts = counting_engine(monkeypatch, "reference")
    engine.add((4, 4), 0, 5, SAMPLING)
    first = turn(engine, SYSTEM, limit=3)
    turn(engine, (*first, 5, 6))
    assert counts == [2 + 40, 1 + 3 + 2]


@pytest.mark.parametrize("architecture", ["qwen3_5_text", "nemotron_h", "lfm2"])
def test_pages_and_states_share_one_budget(architecture, monkeypatch):
    engine, _ = counting_engine(monkeypatch, architecture=architecture)
    requests = [Request(prompt_ids=(*SYSTEM[:9], n), seeds=tuple(range(8))) for n in range(2)]
    expected, footprint = engine.generate(requests, SAMPLING), ModelFootprint.of(engine._policy)
    [(_, cache, states)] = engine.runner._models

    def held():
        return sum(each.nbytes for each in (*cache._layers.values(), *states._tensors.values()))

    assert held() == engine.runner._cache_bytes()
    engine.close()
    assert held() == 0
    memory = 10 * footprint.recurrent_state + 100 * footprint.keys_and_values
    monkeypatch.setattr(runner, "free_memory", lambda _: memory - engine.runner._cache_bytes())
    actual = engine.generate(requests, SAMPLING)
    assert [c.token_ids for group in actual for c in group] == [c.token_ids for group in expected for c in group]
    assert 0 < held() <= 0.7 * memory
