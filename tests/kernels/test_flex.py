"""FlexAttention as far as a CPU runs it: without its compiled kernel, which `tests/gpu` covers."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.nn.attention import flex_attention

from covey.kernels.gpu import flex
from covey.kernels.interface import Scoring
from covey.model.prefix_tree import build_tree


def blocks_of(counts, indices):
    table = torch.zeros(indices.shape[2:], dtype=torch.bool)
    for row, (count, listed) in enumerate(zip(counts[0, 0], indices[0, 0], strict=True)):
        table[row, listed[:count].long()] = True
    return table.repeat_interleave(flex.BLOCK, 0).repeat_interleave(flex.BLOCK, 1)


@pytest.mark.parametrize("window", [None, 70, 300])
def test_the_block_tables_and_the_mask_give_each_token_its_ancestors(window):
    rng = random.Random(0)
    prompts = [(0,) * 140 + (prompt,) * length for prompt, length in ((1, 260), (2, 3))]
    tree = build_tree([prompt + (k,) * rng.randrange(1, 300) for prompt in prompts for k in range(3, 7)])
    mask = flex.FlexTree(tree.segments, torch.tensor(tree.positions), 2**16).mask(window)
    places = torch.arange(mask.seq_lengths[0])
    expected = torch.eye(len(places), dtype=torch.bool)
    for path in map(torch.tensor, tree.paths):
        expected[path[:, None], path] = torch.ones(len(path), len(path)).tril().triu(1 - (window or 9999)).bool()
    partial, full = (
        blocks_of(mask.kv_num_blocks, mask.kv_indices),
        blocks_of(mask.full_kv_num_blocks, mask.full_kv_indices),
    )
    assert not (partial & full).any()
    assert torch.equal(full | (partial & mask.mask_mod(0, 0, places[:, None], places)), expected)
    assert full.any() == (window != 70) and (partial | full).float().mean() < 0.4


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_a_kernel_is_trusted_only_if_it_agrees_with_plain_attention(monkeypatch):
    def works(kernel):
        monkeypatch.setattr(flex, "_kernel", lambda: kernel)
        return flex.works.__wrapped__(
            torch.device("cpu"), torch.float32, (2, 1, 16), Scoring(scale=0.3, softcap=2.0, window=99), False, 2**16
        )

    def by_the_book(query, key, value, score_mod, block_mask, scale, **_):
        places = torch.arange(query.shape[2])
        scores = score_mod(scale * query @ key.mT, 0, 0, 0, 0)
        return scores.where(block_mask.mask_mod(0, 0, places[:, None], places), -torch.inf).softmax(-1) @ value

    def uncompiled(*inputs, **settings):
        """torch has no backward pass for a CPU, so the gradient is the textbook's."""
        textbook = by_the_book(*inputs, **settings)
        return (
            flex_attention.flex_attention(*(each.detach() for each in inputs), **settings)
            + textbook
            - textbook.detach()
        )

    monkeypatch.setattr(flex_attention, "_FLEX_ATTENTION_DISABLE_COMPILE_DEBUG", True)
    assert works(uncompiled)
    with pytest.warns(UserWarning, match="block by block.*results differ"):
        assert not works(lambda *inputs, **settings: by_the_book(*inputs, **settings | {"scale": 0.25}))
    with pytest.warns(UserWarning, match="block by block.*TypeError"):
        assert not works(None)


def test_every_thread_may_compile_more_than_torchs_8_times(monkeypatch):
    """The kernel is tried in one thread, learns in another, and with overlap samples in a third."""

    def limit():
        flex._kernel()
        return torch._dynamo.config.recompile_limit

    monkeypatch.setattr(flex, "_compiled", lambda: None)
    for _ in range(2):
        with ThreadPoolExecutor(1) as thread:
            assert thread.submit(limit).result() > 8
