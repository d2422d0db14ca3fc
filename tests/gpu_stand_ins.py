"""CPU stand-ins for the operators that torch has only on CUDA. They refuse what CUDA's kernels refuse."""

from functools import cache
from itertools import pairwise

import torch


@cache
def install():
    library = torch.library.Library("aten", "IMPL")
    library.impl("_flash_attention_forward", _flash_forward, "CPU")
    library.impl("_flash_attention_backward", _flash_backward, "CPU")
    library.impl("mm.dtype", lambda a, b, out_dtype: a.to(out_dtype) @ b.to(out_dtype), "CPU")
    return library  # the registrations last as long as it does


def _check(tensors, indices):
    assert len({each.dtype for each in tensors}) == 1 and tensors[0].dtype in (torch.float16, torch.bfloat16)
    assert tensors[0].shape[-1] % 8 == 0 and tensors[0].shape[-1] <= 256
    # The kernels load 16 bytes at a time.
    assert all(each.stride(-1) == 1 and each.data_ptr() % 16 == 0 for each in tensors)
    assert all(stride % 8 == 0 for each in tensors for stride in each.stride()[:-1])
    assert all(each.dtype == torch.int32 and each.is_contiguous() for each in indices)


def _spans(starts, most):
    spans = [slice(*pair) for pair in pairwise(starts.tolist())]
    assert spans and all(0 < span.stop - span.start <= most for span in spans)
    return spans


def _by_query_head(tensor, query):
    return tensor.float().repeat_interleave(query.shape[1] // tensor.shape[1], 1)


def _scores(query, key, scale, causal, left=None):
    scores = torch.einsum("qhd,khd->hqk", query.float(), _by_query_head(key, query)) * scale
    behind = torch.arange(len(key) - len(query), len(key))[:, None] - torch.arange(len(key))
    return scores.masked_fill(((behind < 0) & causal) | (behind > (len(key) if left is None else left)), -torch.inf)


def _flash_forward(
    query, key, value, query_starts, key_starts, most_queries, most_keys, dropout, causal, debug, **named
):
    _check([query, key, value], [query_starts, key_starts])
    assert query_starts[-1] == len(query) and not dropout and not debug
    output, lse = torch.empty_like(query), torch.empty(query.shape[1], len(query))
    spans = zip(_spans(query_starts, most_queries), _spans(key_starts, most_keys), strict=True)
    for queries, keys in spans:
        scores = _scores(query[queries], key[keys], named["scale"], causal, named.get("window_size_left"))
        output[queries] = torch.einsum("hqk,khd->qhd", scores.softmax(-1), _by_query_head(value[keys], query))
        lse[:, queries] = scores.logsumexp(-1)
    if most_queries == 1:  # CUDA's decoding path lays it out in its own way
        lse.fill_(torch.nan)
    return output, lse, torch.empty(2, dtype=torch.uint64), torch.empty((), dtype=torch.uint64), torch.empty(0)


def _flash_backward(
    grad, query, key, value, output, lse, query_starts, key_starts, most_queries, most_keys, dropout, causal, *_, scale
):
    """As the real kernel does, it takes the output and the log-sum-exp on trust."""
    _check([grad, query, key, value, output], [query_starts, key_starts])
    assert lse.is_contiguous() and lse.dtype == torch.float32 and lse.shape == (query.shape[1], len(query))
    results = [torch.full_like(each, torch.nan) for each in (query, key, value)]
    for queries, keys in zip(_spans(query_starts, most_queries), _spans(key_starts, most_keys), strict=True):
        weights = (_scores(query[queries], key[keys], scale, causal) - lse[:, queries, None]).exp()
        pull = grad[queries].float()
        along = torch.einsum("qhd,khd->hqk", pull, _by_query_head(value[keys], query))
        grad_scores = scale * weights * (along - (pull * output[queries]).sum(-1).T[..., None])
        results[0][queries] = torch.einsum("hqk,khd->qhd", grad_scores, _by_query_head(key[keys], query))
        for result, left, right in ((results[1], grad_scores, query[queries].float()), (results[2], weights, pull)):
            result[keys] = torch.einsum("hqk,qhd->khd", left, right).unflatten(1, (key.shape[1], -1)).sum(2)
    return tuple(results)
