"""Properties of the scheduler and the cache, under seeded mixes of everything that can happen to them."""

import random
from collections import Counter

import back_ends
import pytest
import tiny
import torch

from covey.engine import runner, scheduler
from covey.engine.build import build_engine
from covey.engine.cache import BlockManager, KVCache
from covey.engine.config import EngineConfig
from covey.engine.protocol import Request, Sampling
from covey.engine.scheduler import Prefill, Scheduler
from covey.engine.sequence import SequenceState
from covey.engine.states import HybridBlockManager
from covey.errors import RunError
from covey.model.policy import FastPolicy

STOPS = frozenset({1, 2, 3})
SETTINGS = [{}, {"temperature": 0.6}, {"temperature": 0}, {"top_k": 4}, {"top_p": 0.7}]
SAMPLING = Sampling(max_new_tokens=12, stop_ids=STOPS)
REQUESTS = [Request(prompt_ids=(9, 8, 7, *[10 + n] * 6), seeds=tuple(range(4 * n, 4 * n + 4))) for n in range(3)]


def some_context(rng, earlier, alphabet):
    """A repeat, a next turn, a fork from the middle of a sequence that may be running, or something new."""
    start = rng.choice(earlier).tokens[:30] if earlier and rng.random() < 0.85 else ()
    start = start[: rng.choice([len(start), rng.randint(0, len(start))])]
    return start + tuple(rng.choices(alphabet, k=rng.choice([0, 0, 1, 7]) or int(not start)))


def assert_pages_accounted_for(own):
    tables = [*own.running.values(), *own._histories.values()]
    held = Counter(page for table in tables for page in table.pages)
    assert held == {page: page.references for page in own.blocks._pages if page.references}
    assert own.blocks.pages_held == len(held)
    if isinstance(blocks := own.blocks, HybridBlockManager):
        assert set(blocks._holdings) == set(tables)
        snapshots = list(blocks._snapshots.values())
        slots = [*(table.state for table in own.running.values()), *(each.slot for each in snapshots)]
        assert sorted(slots + blocks._free_slots) == list(range(1, blocks._slots + 1))
        kept = Counter(each for holding in blocks._holdings.values() for each in holding.snapshots)
        assert all(each.references == kept[each] for each in snapshots)


@pytest.mark.parametrize("seed", range(300))
def test_every_sequence_reads_its_own_prefix_and_no_page_leaks(seed, monkeypatch):
    """A stand-in for the model writes each token's whole prefix in its slot, so any mix-up shows.

    The later half of the seeds have a hybrid, whose recurrent state is also the whole prefix.
    """
    rng, memory, made = random.Random(seed), {}, []
    size, burst = rng.choice([1, 2, 4, 16]), rng.choice([1, 5])
    limit = rng.choice([3 + 55 // size, 3 + 90 // size, 10**6])
    monkeypatch.setattr(scheduler, "PREFILL_TOKENS", rng.choice([5, 1000]))
    blocks, states, hybrid = BlockManager(size, lambda pages: pages <= limit), {}, seed >= 150
    if hybrid:
        most_states = rng.choice([2, 4, 9, 10**6])
        blocks = HybridBlockManager(size, lambda pages: pages <= limit, lambda slots: slots <= most_states)
    own = Scheduler(blocks, rng.choice([1, 3, 8, 40]), burst)

    def slot(table, index):
        assert 0 < table.ids[index // size] < limit
        return table.ids[index // size] * size + index % size

    def assert_cached(table, tokens):
        assert all(memory[slot(table, i)] == (own.cache_key, tokens[: i + 1]) for i in range(len(tokens)))

    def scan(batch):
        row = [chunk.tokens[: i + 1] for chunk in batch.chunks.values() for i in range(chunk.start, len(chunk.tokens))]
        before, ends = states | {0: (own.cache_key, ())}, []
        assert [index for run in batch.runs for index in range(run.start, run.stop)] == list(range(len(row)))
        for run in batch.runs:
            key, tokens = before[run.source] if run.parent is None else ends[run.parent]
            for prefix in row[run.start : run.stop]:
                tokens += prefix[-1:]
                assert (key, tokens) == (own.cache_key, prefix)
            ends.append((key, tokens))
            states.update(dict.fromkeys(run.targets, ends[-1]))
        targets = [target for run in batch.runs for target in run.targets]
        assert len(set(targets)) == len(targets) and all(0 < target < most_states for target in targets)

    def step():
        batch = own.schedule()
        if isinstance(batch, Prefill):
            for chunk in batch.chunks.values():
                for index in range(max(chunk.start, chunk.table.cached), len(chunk.tokens)):
                    memory[slot(chunk.table, index)] = own.cache_key, chunk.tokens[: index + 1]
            memory.update({new: memory[old] for new, old in batch.copies.items()})
            assert set(batch.chunks) == {sequence.tokens for sequence in batch.sequences}
            if hybrid:
                scan(batch)
        for sequence in batch.sequences:
            table, tokens = own.running[sequence], sequence.tokens
            for _ in range(getattr(batch, "steps", 1)):
                if not isinstance(batch, Prefill):
                    assert (len(tokens) - 1) // size >= table.shared
                    memory[slot(table, len(tokens) - 1)] = own.cache_key, tokens
                    if hybrid:
                        states[table.state] = states[table.state][0], states[table.state][1] + tokens[-1:]
                assert_cached(table, tokens)
                assert not hybrid or states[table.state] == (own.cache_key, tokens)
                tokens += (rng.choice([1, 4, 4, 4, 4, 5, 5, 5]) if not sequence.finished else 0,)
                if not sequence.finished:
                    sequence.append(tokens[-1], 0.0, 0.0)
        own.retire()
        assert len(own.running) <= own.max_rows
        assert_pages_accounted_for(own)

    for _ in range(40):
        event = rng.random()
        if event < 0.45:
            context = some_context(rng, made, [4, 5])
            for _ in range(rng.choice([1, 1, 4])):
                made.append(SequenceState(context, 0, rng.randint(1, 12), SAMPLING, rng.choice([None, *range(6)])))
                own.add(made[-1])
        elif event < 0.52:
            own.release(rng.randrange(6))
        elif event < 0.55:
            own.restart()
            own.cache_key = rng.random()
        elif own.busy:
            step()
    while own.busy:
        step()
    for episode in range(6):
        own.release(episode)
    assert all(sequence.finished for sequence in made) and own.blocks.pages_held == 0


def test_pages_are_shared_only_under_one_key():
    blocks, tokens = BlockManager(4, lambda _: True), tuple(range(11))
    assert [blocks.allocate(key, tokens, 0)[1] for key in (("a", 0), ("a", 1), ("b", 0), ("a", 0))] == [0, 0, 0, 10]


def engine_of(model, most=64):
    return build_engine(FastPolicy(model), EngineConfig(max_responses=most), 128)


def limit_pages(monkeypatch, engine, pages):
    """Returns the sequences that are pre-empted."""
    monkeypatch.setattr(engine.runner, "_affordable_pages", lambda: pages)
    preempted, own = [], engine.scheduler
    preempt = own._preempt
    monkeypatch.setattr(own, "_preempt", lambda sequence: preempted.append(sequence) or preempt(sequence))
    return preempted


@torch.no_grad()
def sampled_alone(models, sequence, seed):
    """With no cache, and each token from the model of its version. Returns tokens and log-probs."""
    stream, sampling, tokens, logprobs = random.Random(seed), sequence.sampling, [], []
    for model in models:
        logits = model(torch.tensor([[*sequence.prompt, *tokens]])).logits[0, -1].double()
        every = (logits / (sampling.temperature or 1)).softmax(-1)
        order = every.argsort(descending=True) if sampling.top_k or sampling.top_p < 1 else torch.arange(len(every))
        kept = every[order][: sampling.top_k or None]
        kept = kept[kept.cumsum(0) - kept < sampling.top_p]
        drawn = order[(kept.cumsum(0) < (1 - stream.random()) * kept.sum()).sum()]
        tokens.append(int(drawn if sampling.temperature else logits.argmax()))
        logprobs.append(every[tokens[-1]].log().item())
    return tokens, logprobs


def full_of_nan(like, *shape, dtype=None):
    made = like.new_zeros(*shape, dtype=dtype)
    return made.fill_(torch.nan) if made.is_floating_point() else made


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(
    ("kernels", "architecture"),
    [
        ("cpu", "llama"),
        ("cpu", "gemma2"),
        ("graphs", "qwen2"),
        ("cpu", "nemotron_h"),
        ("graphs", "qwen3_5_text"),
        ("native", "llama"),
        ("native", "gemma2"),
    ],
)
def test_each_response_is_the_one_sampled_alone(kernels, architecture, seed, monkeypatch):
    """Under arrivals, forks, pre-emptions and weight updates. New pages hold NaN, which no kernel may read."""
    back_ends.use(monkeypatch, kernels, page_size=4)
    monkeypatch.setattr("covey.kernels.cpu.paged._WORTH_SHARING", 1)
    monkeypatch.setattr("covey.kernels.cpu.scan._LARGE_STATE", 0)
    monkeypatch.setattr(torch.Tensor, "new_empty", full_of_nan)
    rng, oracles = random.Random(seed), [tiny.model(architecture, seed=version) for version in range(2)]
    model = tiny.model(architecture)
    engine = engine_of(model, most=12)
    preempted, made, sources = limit_pages(monkeypatch, engine, 17), [], []

    def step():
        engine.step()
        for sequence, own in zip(made, sources, strict=True):
            own += [oracles[engine.version % 2]] * (len(sequence.completion.token_ids) - len(own))
        assert_pages_accounted_for(engine.scheduler)

    for turn in range(12):
        context = some_context(rng, made, range(4, 40))
        for _ in range(rng.choice([1, 3])):
            sampling = Sampling(max_new_tokens=16, stop_ids=STOPS, **rng.choice(SETTINGS))
            made.append(engine.add(context, len(made), rng.randint(6, 16), sampling, rng.choice([None, 0, 1])))
            sources.append([])
        for _ in range(rng.randint(1, 2)):
            if engine.scheduler.busy:
                step()
        if turn % 4 == 3:
            model.load_state_dict(oracles[(engine.version + 1) % 2].state_dict())
            engine.update_weights(engine.version + 1, engine._policy)
    while engine.scheduler.busy:
        step()
    assert preempted and any(len(set(own)) > 1 for own in sources)
    for number, (sequence, own) in enumerate(zip(made, sources, strict=True)):
        tokens, logprobs = sampled_alone(own, sequence, number)
        assert sequence.completion.token_ids == tokens
        assert sequence.completion.logprobs == pytest.approx(logprobs, abs=1e-4)
    for episode in (0, 1):
        engine.scheduler.release(episode)
    assert engine.scheduler.blocks.pages_held == 0


@pytest.mark.parametrize("kernels", ["cpu", "graphs"])
def test_a_groups_prompt_is_held_once(kernels, monkeypatch):
    back_ends.use(monkeypatch, kernels, page_size=16)
    engine = engine_of(tiny.model())
    for seed in range(8):
        engine.add((5, 6) * 50, seed, 9, Sampling(max_new_tokens=9, stop_ids=frozenset()))
    engine.step()
    assert engine.scheduler.blocks.pages_held == 100 // 16 + 8


def test_results_are_the_same_to_the_bit_whatever_was_sampled_before(monkeypatch):
    back_ends.use(monkeypatch, page_size=4)
    used = engine_of(tiny.model(), most=8)
    used.generate([Request(prompt_ids=(9, 8, 7, 10, 10, *range(4, 40)), seeds=tuple(range(20))), *REQUESTS], SAMPLING)
    assert used.generate(REQUESTS, SAMPLING) == engine_of(tiny.model(), most=8).generate(REQUESTS, SAMPLING)


@pytest.mark.parametrize("kernels", ["cpu", "reference"])
def test_a_pass_that_runs_out_of_memory_is_tried_again_smaller(kernels, monkeypatch):
    back_ends.use(monkeypatch, kernels)
    expected, write = engine_of(tiny.model()).generate(REQUESTS, SAMPLING), KVCache.write

    def failing(cache, layer, key, value, slots, copies):
        if layer == 1 and copies is None and len(key) in (4, 5, 6, 10, 11, 12):
            raise torch.OutOfMemoryError
        return write(cache, layer, key, value, slots, copies)

    monkeypatch.setattr(KVCache, "write", failing)
    engine = engine_of(tiny.model())
    actual = engine.generate(REQUESTS, SAMPLING)
    assert engine.scheduler.max_rows <= 3
    assert [c.token_ids for group in actual for c in group] == [c.token_ids for group in expected for c in group]


def test_a_response_that_cannot_fit_alone_is_an_error(monkeypatch):
    monkeypatch.setattr(runner, "free_memory", lambda _: 1000)
    with pytest.raises(RunError, match=r"even with one response at a time; lower rollout\.max_new_tokens"):
        engine_of(tiny.model()).generate(REQUESTS, SAMPLING)


def test_a_new_session_ends_the_last_one_and_drops_its_work():
    engine = engine_of(tiny.model())
    old = engine.session(SAMPLING)
    old.submit(0, (5, 6), 0, 12)
    assert not engine.session(SAMPLING).busy
    with pytest.raises(RuntimeError, match="has ended"):
        old.advance()
