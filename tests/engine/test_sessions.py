import random

import back_ends
import pytest
import tiny

from covey.engine.build import build_engine
from covey.engine.config import EngineConfig
from covey.engine.protocol import Request, Sampling
from covey.kernels.cpu import paged
from covey.model.support import as_policy

SAMPLING = Sampling(max_new_tokens=6, stop_ids=frozenset(range(1, 9)), temperature=0.8)
PROMPTS = [(0, 9, 8, 7, 6, 5, 4, 11)] * 3 + [(0, 9, 8, *range(12, 22))] * 3 + [(30,)]


def engine(model, most=64, fast=True):
    return build_engine(as_policy(model, fast)[0], EngineConfig(max_responses=most), 128)


def appended(context, reply, rng):
    return (*context, *reply, *(rng.randrange(9, 40) for _ in range(rng.randrange(8))))


def rewritten(context, reply, rng):
    """Anywhere: in the reply, in an earlier turn, in the prompt or at its first token. Or only cut short."""
    whole = appended(context, reply, rng)
    kept = whole[: rng.choice([0, 2, len(context), len(context) + 1, rng.randrange(len(whole))])]
    return kept + tuple(rng.randrange(9, 40) for _ in range(rng.randrange(not kept, 4)))


def play(engine, next_context, turns=4):
    """Every turn's context and completion."""
    opened, found = engine.session(SAMPLING), []
    contexts, rngs = dict(enumerate(PROMPTS)), [random.Random(e) for e in range(len(PROMPTS))]
    left = dict.fromkeys(contexts, turns)
    for episode, context in contexts.items():
        opened.submit(episode, context, episode, 6)
    while opened.busy:
        for episode, completion in opened.advance():
            found.append((episode, contexts[episode], completion))
            left[episode] -= 1
            if left[episode]:
                contexts[episode] = next_context(contexts[episode], completion.token_ids, rngs[episode])
                opened.submit(episode, contexts[episode], rngs[episode].getrandbits(32), 6)
            else:
                opened.release(episode)
    assert len(found) == turns * len(PROMPTS)
    return sorted(found, key=lambda turn: turn[0])


def assert_exact(architecture, played):
    oracle = tiny.model(architecture)
    for _, context, completion in played:
        logprobs, _ = tiny.logprobs(oracle, context, completion.token_ids, SAMPLING.temperature)
        assert completion.logprobs == pytest.approx(logprobs.tolist(), abs=1e-4)


@pytest.mark.parametrize("architecture", [*tiny.FAST, "bamba"])
@pytest.mark.parametrize(("next_context", "most"), [(appended, 3), (rewritten, 64)])
def test_every_turn_equals_plain_transformers_on_its_whole_context(architecture, next_context, most, monkeypatch):
    back_ends.use(monkeypatch, page_size=2)
    monkeypatch.setattr(paged, "_TILE", 5)
    monkeypatch.setattr(paged, "_WORTH_SHARING", 1)
    assert_exact(architecture, play(engine(tiny.model(architecture), most), next_context))


@pytest.mark.parametrize(("architecture", "next_context", "most"), [("qwen2", appended, 3), ("gemma2", rewritten, 64)])
def test_in_fixed_shapes(architecture, next_context, most, as_on_a_gpu):
    assert_exact(architecture, play(engine(tiny.model(architecture), most), next_context))
    assert as_on_a_gpu


def test_in_fixed_shapes_a_later_turn_reuses_the_cache(as_on_a_gpu):
    model, fed = tiny.model(), []
    opened, context = engine(model).session(SAMPLING), PROMPTS[0]
    opened.submit(0, context, 0, 1)
    [(_, first)] = opened.advance()
    model.get_input_embeddings().register_forward_pre_hook(lambda _, inputs: fed.extend(inputs[0].tolist()))
    opened.submit(0, (*context, *first.token_ids, 30, 31), 0, 1)
    assert opened.advance() and fed == [[*first.token_ids, 30, 31]]


def test_without_the_cpus_private_kernels(monkeypatch):
    back_ends.use(monkeypatch, "reference")
    assert_exact("mistral", play(engine(tiny.model("mistral"), 5), appended))


def test_samples_do_not_depend_on_the_batch_or_the_path():
    def tokens(*arguments):
        return [completion.token_ids for _, _, completion in play(engine(tiny.model(), *arguments), appended)]

    assert tokens(64) == tokens(2) == tokens(64, False)
    requests = [Request(prompt_ids=prompt, seeds=(seed,)) for seed, prompt in enumerate(PROMPTS)]
    assert tokens(64)[::4] == [only.token_ids for [only] in engine(tiny.model()).generate(requests, SAMPLING)]


def test_each_token_is_computed_once():
    fed, model = [], tiny.model("gemma")
    model.get_input_embeddings().register_forward_pre_hook(lambda _, inputs: fed.append(inputs[0].numel()))
    played = play(engine(model), appended, turns=6)
    lasts = played[5::6]
    after_prompt = sum(len(context) + len(last.token_ids) - 1 - len(PROMPTS[e]) for e, context, last in lasts)
    distinct_prefixes = {prompt[:n] for prompt in PROMPTS for n in range(1, len(prompt) + 1)}
    assert sum(fed) == after_prompt + len(distinct_prefixes)


@pytest.mark.parametrize("fast", [True, False])
def test_a_turn_may_have_settings_of_its_own(fast):
    greedy = Sampling(max_new_tokens=6, stop_ids=frozenset(), temperature=0)
    opened, ended = engine(tiny.model(), fast=fast).session(SAMPLING), {}
    for episode, own in enumerate([None, greedy, None]):
        opened.submit(episode, PROMPTS[0], 7, 6, own)
    while opened.busy:
        ended.update(opened.advance())
    request = Request(prompt_ids=PROMPTS[0], seeds=(7,))
    alone = [engine(tiny.model()).generate([request], own)[0][0].token_ids for own in (SAMPLING, greedy, SAMPLING)]
    assert [ended[episode].token_ids for episode in range(3)] == alone and alone[0] != alone[1]
