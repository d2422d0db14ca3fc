"""The GPU's kernels against the reference in float64.

On a machine with a GPU these run the real kernels. Elsewhere flash attention is a stand-in, and Triton's kernels run
only under TRITON_INTERPRET=1, which `test_without_a_card.py` sets.
"""

import os
import random
from dataclasses import replace
from itertools import count
from types import SimpleNamespace

import gpu_stand_ins
import pytest
import real_sizes
import torch
from back_ends import GraphKernels

from covey import kernels as chooser
from covey.engine.build import build_engine
from covey.engine.config import EngineConfig
from covey.engine.protocol import Request, Sampling
from covey.kernels import reference
from covey.kernels.gpu import GpuKernels, flash, flex
from covey.kernels.gpu.card import Card
from covey.kernels.interface import AttentionMetadata, Scoring
from covey.learner.budget import FRAGMENTATION, MemoryBudget, microbatch_memory
from covey.learner.config import TrainConfig
from covey.model.footprint import ModelFootprint
from covey.model.inference import is_packed
from covey.model.placement import Placement
from covey.model.policy import FastPolicy
from covey.model.prefix_tree import build_tree

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda:0" if ON_GPU else "cpu")
HAS_TRITON = ON_GPU or os.environ.get("TRITON_INTERPRET") == "1"
CARD = Card.of(DEVICE) if ON_GPU else Card(has_triton=HAS_TRITON)
HALF = torch.bfloat16 if ON_GPU and CARD.multiplies(torch.bfloat16) else torch.float16  # the interpreter lacks bfloat16
ERRORS = {torch.float32: 1e-4, torch.float16: 3e-3, torch.bfloat16: 2e-2}
REFERENCE = reference.ReferenceKernels()

pytestmark = pytest.mark.filterwarnings("error:.*which is slower")
needs_triton = pytest.mark.skipif(not HAS_TRITON, reason="needs a GPU, or Triton's interpreter")
needs_flash = pytest.mark.skipif(not CARD.has_flash(HALF, 64), reason="needs Ampere or later")
dtypes = pytest.mark.parametrize("dtype", [torch.float32, HALF])


@pytest.fixture(autouse=True)
def _set_up():
    torch.manual_seed(0)
    if not ON_GPU:
        gpu_stand_ins.install()


def random_tensor(*shape, dtype=torch.float32):
    return torch.randn(shape).to(DEVICE, dtype)


def assert_near(actual, expected, dtype):
    """The largest error must be small beside the largest value."""
    assert actual.shape == expected.shape
    assert (actual - expected).abs().max() <= ERRORS[dtype] * expected.abs().max()


def scoring_of(kind, heads):
    options = {
        "window": {"window": 70},
        "cap": {"softcap": 1.5, "window": 300},
        "sinks": {"sinks": (3 * random_tensor(heads) + 3).requires_grad_()},
    }
    return Scoring(scale=0.3, **options.get(kind, {}))


def check_paged(kernels, monkeypatch, kind, decoding, dtype, heads=6, key_heads=2, size=32):
    """Two rows share their first page. One row has a single key, one ends with a page, and unused slots hold NaN."""
    page, lengths, fresh = kernels.page_size, [300, 270, 1, 256, 45], count(2)
    tables = [[next(fresh) for _ in range(-(-length // page))][::-1] for length in lengths]
    tables[0][0] = tables[1][0] = 1
    table = torch.tensor([[length, *row, *[0] * (6 - len(row))] for length, row in zip(lengths, tables, strict=True)])
    table = table.to(DEVICE)
    metadata = AttentionMetadata(
        page_size=page,
        page_table=table[:, 1:],
        lengths=table[:, 0],
        shared_pages=0 * table[:, 0],
        new_tokens=None if decoding else [30, 1, 1, 256, 7],
    )
    pages = torch.full((next(fresh), page, 2, key_heads, size), torch.nan, dtype=dtype, device=DEVICE)
    for row, length in enumerate(lengths):
        slots = metadata.slots(torch.arange(length, device=DEVICE)[None], slice(row, row + 1))[0]
        pages.flatten(0, 1)[slots] = random_tensor(length, 2, key_heads, size, dtype=dtype)
    query = random_tensor(sum(metadata.new_tokens or [5]), heads + key_heads, size, dtype=dtype)[:, :heads]
    scoring = scoring_of(kind, heads)
    with torch.no_grad():
        expected = REFERENCE.paged_attention(metadata)(query.double(), pages.double(), scoring)
        monkeypatch.delattr(reference, "attend")  # so that nothing falls back to it
        actual = kernels.paged_attention(metadata)(query, pages, scoring)
    assert actual.dtype == dtype
    assert_near(actual, expected, dtype)


@needs_flash
@pytest.mark.parametrize("kind", ["plain", "window", "sinks"])
def test_flash_in_a_prefill(kind, monkeypatch):
    check_paged(GpuKernels(CARD), monkeypatch, kind, False, HALF)


@needs_triton
@pytest.mark.parametrize(
    ("kind", "dtype", "heads", "key_heads", "size"),
    [
        ("plain", HALF, 12, 2, 128),
        ("plain", torch.float32, 2, 2, 24),
        ("window", HALF, 18, 1, 8),
        ("cap", HALF, 2, 1, 256),
        ("cap", torch.float32, 4, 2, 64),
        ("sinks", HALF, 4, 2, 64),
    ],
)
def test_triton_decoding(kind, dtype, heads, key_heads, size, monkeypatch):
    monkeypatch.setattr("covey.kernels.gpu.fused._PROGRAMS", 10 * key_heads)  # two splits, of several blocks each
    check_paged(GpuKernels(CARD), monkeypatch, kind, True, dtype, heads, key_heads, size)


TREES = {
    "deep": [(0,) * 9 + (a,) * (30 * a) + (b,) * (b - 2) for a in (1, 2) for b in (3, 4, 9)] + [(5, 6)],
    "turns": [(0,) * 5, (0,) * 12, (0,) * 20 + (1,) * 60, (0,) * 20 + (2,) * 3],
    "flat": [(1,) * 7, (2,) * 130],
    "single tokens": [(1,), (2,)],
}


def check_tree(sequences, kind, dtype, size=32):
    tree = build_tree(sequences)
    positions, scoring = torch.tensor(tree.positions, device=DEVICE), scoring_of(kind, 4)
    assert flash.depth(tree.segments) == max(map(len, sequences))
    inputs = [random_tensor(len(positions), heads, size, dtype=dtype).requires_grad_() for heads in (4, 2, 2)]
    actual = GpuKernels(CARD).tree_attention(tree.segments, positions)(*inputs, scoring)
    expected = REFERENCE.tree_attention(tree.segments, positions)(*(each.double() for each in inputs), scoring)
    pull, leaves = torch.randn_like(actual), inputs if scoring.sinks is None else [*inputs, scoring.sinks]
    got, wanted = ([each, *torch.autograd.grad(each, leaves, pull.to(each.dtype))] for each in (actual, expected))
    for one, other in zip(got, wanted, strict=True):
        assert (one - other).float().norm() <= ERRORS[dtype] * max(1, other.float().norm())


@needs_flash
@pytest.mark.parametrize("kind", ["plain", "sinks"])
@pytest.mark.parametrize("shape", TREES)
def test_flash_tree_and_its_gradients(shape, kind, monkeypatch):
    monkeypatch.setattr(flash, "_SHORTEST_RUN", 16)
    monkeypatch.delattr(flex, "serves")
    calls, forward = [], flash._Call.forward
    monkeypatch.setattr(flash._Call, "forward", lambda *inputs: calls.append(1) or forward(*inputs))
    check_tree(TREES[shape], kind, HALF)
    assert len(calls) == (2 if shape in ("deep", "turns") else 1)


@pytest.mark.parametrize(("kind", "length"), [("window", 70), ("window", 71), ("cap", 30)])
def test_flash_takes_a_tree_only_if_no_window_or_cap_matters(kind, length, monkeypatch):
    monkeypatch.setattr(flex, "serves", lambda *_: False)
    check_tree([(0,) * 3 + (last,) * (length - 3) for last in (1, 2)], kind, HALF)


@pytest.mark.skipif(not ON_GPU, reason="FlexAttention has no backward pass on a CPU")
@pytest.mark.parametrize(("kind", "dtype", "size"), [("cap", HALF, 256), ("sinks", torch.float32, 64)])
def test_flex_tree_and_its_gradients(kind, dtype, size):
    check_tree(TREES["deep"], kind, dtype, size)


@needs_triton
@dtypes
def test_triton_norm_rotary_and_gate(dtype):
    kernels, heads = GpuKernels(CARD), random_tensor(3, 9, 24, dtype=dtype)[:, :7]
    angles, weight, gate_up = random_tensor(3, 1, 24), random_tensor(24), random_tensor(3, 2200, dtype=dtype)
    cos, sin = angles.cos().to(dtype), angles.sin().to(dtype)
    with torch.inference_mode():
        assert_near(kernels.rms_norm(heads, weight, 0.1), REFERENCE.rms_norm(heads.double(), weight, 0.1), dtype)
        assert_near(kernels.rotary(heads, cos, sin), REFERENCE.rotary(heads.double(), cos, sin), dtype)
        assert_near(kernels.gate(gate_up), REFERENCE.gate(gate_up.double()), dtype)


@needs_triton
@pytest.mark.parametrize("vocabulary", [11, 4096, 13_001])
def test_triton_sampling_inverts_the_distribution_and_never_draws_an_impossible_token(vocabulary):
    logits = 3 * random_tensor(12, vocabulary) + 20
    logits[:, ::2] = logits[:, 4096:8192] = -torch.inf
    uniforms = torch.cat([torch.rand(10, 2), torch.tensor([[0.0, 0.0], [1.0, 1.0]])]).to(DEVICE)[:, 1:]
    expected = REFERENCE.sample(logits.double(), uniforms.double(), 0.8, 0, 1.0)
    actual = GpuKernels(CARD).sample(logits, uniforms, 0.8, 0, 1.0)
    assert actual.tokens[:10].tolist() == expected.tokens[:10].tolist()
    assert (actual.tokens % 2 == 1).all() and actual.logprobs.isfinite().all()
    assert_near(actual.logprobs[:10], expected.logprobs[:10], torch.float32)
    assert_near(actual.entropies, expected.entropies, torch.float32)


@needs_triton
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("fault", [torch.nan, torch.inf])
def test_triton_sampling_shows_logits_that_are_not_finite(fault):
    logits = random_tensor(2, 5003)
    logits[0], logits[1, 4500] = fault, fault
    draw = GpuKernels(CARD).sample(logits, random_tensor(2, 1).sigmoid(), 1.0, 0, 1.0)
    assert not draw.logprobs.isfinite().any() and (draw.tokens < 5003).all()


def test_products():
    kernels = GpuKernels(CARD)
    x, weight, residual = (random_tensor(*shape, dtype=HALF) for shape in ((5, 16), (8, 16), (5, 8)))
    product = x.double() @ weight.double().T
    assert_near(kernels.wide_linear(x, weight), product, torch.float32)
    assert_near(kernels.pack(weight, None)(x, residual.clone()), product + residual, HALF)
    assert_near(kernels.pack(weight, residual[0])(x, residual.clone()), product + residual + residual[0], HALF)


@needs_flash
@pytest.mark.parametrize(
    "triton", [pytest.param(False, id="plain"), pytest.param(True, marks=needs_triton, id="triton")]
)
def test_the_engine_and_the_learner_agree_with_transformers(triton, monkeypatch):
    kernels = GpuKernels(replace(CARD, has_triton=triton))
    if not ON_GPU:  # the stand-in for graphs cannot replay Triton's kernels
        kernels.recorder = (lambda _: None) if triton else GraphKernels().recorder
    monkeypatch.setattr(chooser, "_choose", lambda _: kernels)
    if triton:  # without it, decoding takes the reference
        monkeypatch.delattr(reference, "attend")
    oracle, model = (real_sizes.model("tiny", DEVICE) for _ in range(2))
    for each in (oracle, model):
        for layer in each.model.layers:  # or attention would be nearly uniform
            layer.self_attn.q_proj.weight.data *= 50
    placement = Placement(DEVICE, HALF)
    placement.move_to_device(model)
    policy, prompt = FastPolicy(model, placement), tuple(random.Random(0).choices(range(500), k=kernels.page_size - 2))
    [group] = build_engine(policy, EngineConfig(), 1024).generate(
        [Request(prompt_ids=prompt, seeds=(0, 1))], Sampling(max_new_tokens=5, stop_ids=frozenset())
    )
    turns = [SimpleNamespace(prompt_ids=prompt, response_ids=tuple(each.token_ids)) for each in group]
    ids = torch.tensor([prompt + turn.response_ids for turn in turns], device=DEVICE)
    expected = oracle(ids).logits[:, -6:-1].log_softmax(-1).gather(2, ids[:, -5:, None]).flatten()
    learned = policy(turns).logprobs
    for actual in (learned, learned.new_tensor([each.logprobs for each in group]).flatten()):
        assert (actual - expected).abs().max() < ERRORS[HALF]
    (learned + expected).sum().backward()
    got, wanted = (torch.cat([w.grad.to_dense().flatten() for w in each.parameters()]) for each in (model, oracle))
    assert (got - wanted).norm() < 3 * ERRORS[HALF] * wanted.norm()


@pytest.mark.parametrize(("gib", "merged"), [(24, False), (80, True)])
def test_a_7b_model_is_copied_and_merged_on_a_large_card(gib, merged, monkeypatch):
    monkeypatch.setattr(chooser, "_choose", lambda _: GpuKernels(Card(memory=gib * 2**30)))
    model = real_sizes.model("7B", "meta").requires_grad_(False)
    assert is_packed(FastPolicy(model, Placement(torch.device("cuda:0"), torch.bfloat16))) == merged


@pytest.mark.parametrize(("gib", "share"), [(10, 0), (60, 0.25)])
def test_the_learner_sets_memory_aside_for_the_engine_only_if_it_has_plenty(gib, share, monkeypatch):
    monkeypatch.setattr(chooser, "_choose", lambda _: GpuKernels(Card()))
    cuda, available = torch.device("cuda:0"), gib * 2**30
    footprint = ModelFootprint.of(FastPolicy(real_sizes.model("1.5B", "meta"), Placement(cuda, torch.bfloat16)))
    budget = MemoryBudget(footprint, TrainConfig(), cuda, available)
    assert budget.for_sampling == share * available
    largest = (1 + FRAGMENTATION) * sum(microbatch_memory(footprint, budget.size.ceiling).values())
    assert largest + budget.for_sampling < available
