"""Micro-batches that fit the memory, and steps that survive running out of it."""

import json
import random
import subprocess
import sys
from pathlib import Path

import pytest
import tiny
import torch
from episodes import group, turn

import covey
from covey.errors import RunError
from covey.learner import learner as learner_module
from covey.learner import microbatch as passes
from covey.learner.budget import MicrobatchSize
from covey.learner.checkpoint import load_learner, save_learner
from covey.learner.config import TrainConfig
from covey.learner.learner import Learner
from covey.learner.microbatch import count_tokens, micro_batches
from covey.model.activation_checkpointing import recomputing
from covey.model.support import as_policy
from covey.training.loop import learn

RNG = random.Random(0)
GROUPS = [
    group(rewards, [turn(prompt, RNG.choices(range(4, 40), k=n), [-3.8] * n) for n in (3, 12, 7, 9)])
    for rewards in ([1, 0, 0, 0.5], [0, 1, 1, 0], [0.2, 0, 1, 0], [1, 1, 0, 1])
    for prompt in [RNG.choices(range(4, 40), k=8)]
]


@pytest.fixture(autouse=True)
def without_collecting_garbage(monkeypatch):
    """That would take most of these tests' time."""
    monkeypatch.setattr(passes, "reclaim_memory", lambda: None)


def learner(algorithm=None, **train):
    config = TrainConfig(**{"optimizer": "sgd", "learning_rate": 0.01, "updates": 2, "epochs": 2} | train)
    return Learner(as_policy(tiny.model(), True)[0], algorithm or covey.preset("grpo"), config, 1.0, 12)


def weights(trained):
    return torch.cat([weight.detach().flatten() for weight in trained.policy.parameters()])


def fail_at(trained, calls, error=None, backward=False):
    """Raise in these forward passes, counted from 0, or half way through their backward passes."""
    seen = []

    def fail(*_):
        raise error or torch.OutOfMemoryError("CUDA out of memory")

    def hook(_, __, output):
        seen.append(len(seen))
        if seen[-1] in calls:
            output.register_hook(fail) if backward and output.requires_grad else fail()

    trained.policy.causal_lm.model.layers[0].register_forward_hook(hook)
    return seen


def cpu_allocator_error():
    with pytest.raises(RuntimeError) as caught:
        torch.empty(2**60, dtype=torch.uint8)
    return caught.value


def assert_same_step(disturbed, calm):
    start, results = weights(calm), [learn(each, GROUPS, step=1) for each in (disturbed, calm)]
    assert (weights(disturbed) - weights(calm)).norm() < 1e-3 * (weights(calm) - start).norm()
    sizes = [result.metrics.pop("micro_batch_tokens") for result in results]
    assert results[0].metrics == pytest.approx(results[1].metrics, rel=1e-3, abs=1e-5)
    assert sizes[0] < sizes[1]
    assert "redone" in results[0].warnings[0]
    assert not results[1].warnings


@pytest.mark.parametrize(("name", "parts"), [("grpo", {"kl": 0.5}), ("lpo-forward", {}), ("lpo-reverse", {})])
@pytest.mark.parametrize("calls", [{0}, {1, 3}, {2, 4}])
def test_a_step_that_runs_out_of_memory_equals_one_that_does_not(name, parts, calls):
    """With a KL term, pass 0 is the reference's. A second failure comes after a micro-batch has added its gradient."""
    disturbed = learner(covey.preset(name, **parts))
    seen = fail_at(disturbed, calls, backward=True)
    assert_same_step(disturbed, learner(covey.preset(name, **parts)))
    assert calls <= set(seen)


@pytest.mark.parametrize("error", [MemoryError, cpu_allocator_error])
def test_the_cpus_errors_count_too(error):
    disturbed = learner()
    fail_at(disturbed, {0}, error())
    assert_same_step(disturbed, learner())


def test_other_errors_are_not_retried():
    trained = learner()
    fail_at(trained, {0}, RuntimeError("shapes differ"))
    with pytest.raises(RuntimeError, match="shapes differ"):
        learn(trained, GROUPS, step=1)


class Counting(covey.Objective):
    def __call__(self, tokens):
        self.state.setdefault("seen", []).append(tokens.mask.sum())
        self.state["last"] = tokens.logprobs.sum()
        return -tokens.advantages * tokens.logprobs


def test_a_part_forgets_the_attempt_that_failed():
    trained = learner(covey.preset("grpo", objective=Counting()))
    fail_at(trained, {1, 3}, backward=True)
    learn(trained, GROUPS, step=1)
    assert sum(trained.algorithm.objective.state["seen"]) == 2 * 4 * (3 + 12 + 7 + 9)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("auto", "one response at a time, the longest of 20 tokens.*rollout.max_new_tokens"),
        (500, 'lower train.micro_batch_tokens from 500, or set it to "auto"'),
    ],
)
def test_what_cannot_be_made_to_fit_names_the_setting(setting, message):
    trained = learner(micro_batch_tokens=setting)
    start = weights(trained)
    fail_at(trained, range(1000), backward=True)
    with pytest.raises(RunError, match=message):
        learn(trained, GROUPS, step=1)
    assert weights(trained).equal(start)


def test_a_response_that_does_not_fit_is_checkpointed_for_the_same_step(monkeypatch):
    disturbed, calm, made_room = learner(), learner(), []
    monkeypatch.setattr(passes, "recomputing", lambda model: made_room.append(model) or recomputing(model))
    start = weights(calm)
    learn(calm, GROUPS, step=1)
    assert not made_room

    def fail_unless_checkpointed(layer, _):
        if "forward" not in vars(layer) and torch.is_grad_enabled():
            raise torch.OutOfMemoryError("CUDA out of memory")

    disturbed.policy.causal_lm.model.layers[0].register_forward_pre_hook(fail_unless_checkpointed)
    learn(disturbed, GROUPS, step=1)
    assert made_room
    assert (weights(disturbed) - weights(calm)).norm() < 1e-3 * (weights(calm) - start).norm()


def with_free_memory(monkeypatch, size, **train):
    monkeypatch.setattr(learner_module, "free_memory_after_loading", lambda *_: size)
    return learner(**train)


def test_auto_is_the_fastest_size_that_fits(monkeypatch):
    sizes = [with_free_memory(monkeypatch, free).budget.size.tokens for free in (0, 2**21, 2**22, 2**30, 2**40)]
    assert 0 < sizes[0] < sizes[1] < sizes[2] < sizes[3] == sizes[4] == 1152
    assert with_free_memory(monkeypatch, 2**21, optimizer="adamw").budget.size.tokens < sizes[1]
    assert with_free_memory(monkeypatch, 0, micro_batch_tokens=5000).budget.size.tokens == 5000


def test_a_resumed_learner_goes_on_at_the_size_that_it_backed_off_to(tmp_path):
    first, resumed = learner(optimizer="adamw"), learner(optimizer="adamw")
    fail_at(first, {0, 1})
    learn(first, GROUPS, step=1)
    save_learner(first, tmp_path)
    load_learner(resumed, tmp_path)
    assert learn(resumed, GROUPS, step=2) == learn(first, GROUPS, step=2)
    assert weights(resumed).equal(weights(first))


def test_a_saved_size_holds_until_it_no_longer_fits(tmp_path, monkeypatch):
    saved = with_free_memory(monkeypatch, 4_000_000)
    save_learner(saved, tmp_path)
    for free, kept in {8_000_000: True, 3_600_000: True, 2_000_000: False}.items():
        resumed = with_free_memory(monkeypatch, free)
        own = resumed.budget.size
        load_learner(resumed, tmp_path)
        assert own != saved.budget.size
        assert resumed.budget.size == (saved.budget.size if kept else own)


@pytest.mark.parametrize("shared", [True, False])
@pytest.mark.parametrize(("tokens", "ceiling"), [(10, 10), (40, 40), (40, 70), (40, 999), (200, 999)])
def test_no_micro_batch_is_larger_than_foreseen(tokens, ceiling, shared):
    size, rng = MicrobatchSize(tokens=tokens, ceiling=ceiling), random.Random(0)
    turns = [[turn([g] * 12, [k] * rng.randint(12, 15))] for g in range(5) for k in range(4)]
    largest = max(count_tokens(rows, turns, shared) for rows in micro_batches(range(20), turns, 4, size, shared))
    foreseen = size.largest(12, 15, 4, 5, shared)
    assert foreseen / 2 < largest <= foreseen <= max(ceiling, 12 + 15)


REALLY_OUT = """
import json, resource, psutil, tiny, torch, covey
from episodes import group, turn
from covey.learner.config import TrainConfig
from covey.learner.learner import Learner
from covey.training.loop import learn
from covey.model.support import as_policy

torch.manual_seed(0)
groups = [group([0, 1] * 4, [turn([0], ids) for ids in torch.randint(4, 40, (8, 64)).tolist()]) for _ in range(2)]
def learner(tokens):
    model = tiny.model(hidden_size=4, num_hidden_layers=1, intermediate_size=2**14)  # 64 MiB a tensor in one pass
    return Learner(as_policy(model, True)[0], covey.preset("grpo"), TrainConfig(micro_batch_tokens=tokens), 1.0, 64)
calm, disturbed = learner(128), learner("auto")
expected = learn(calm, groups, 1).metrics
resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 150 * 2**20,) * 2)
print(json.dumps([expected, learn(disturbed, groups, 1).metrics]))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces RLIMIT_AS")
def test_a_real_failure_to_allocate():
    done = subprocess.run([sys.executable, "-c", REALLY_OUT], cwd=Path(tiny.__file__).parent, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    expected, actual = json.loads(done.stdout)
    assert actual["micro_batch_tokens"] < 1000
    assert actual["grad_norm"] == pytest.approx(expected["grad_norm"], rel=1e-3)
