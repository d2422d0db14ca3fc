"""Print the shared memory of FlexAttention's forward and backward kernels on a card that is not there, as JSON.

The argument lists cases, as JSON: a card's capability and KiB of shared memory, a type, and a head size. Inductor is
led to treat CPU tensors as CUDA's, and is stopped once it has written each kernel. This leans on torch's internals.
"""

import inspect
import json
import sys

import torch
import torch._inductor.lowering
import triton
from torch._dynamo.backends.common import aot_autograd
from torch._inductor.choices import InductorChoices
from torch._inductor.codecache import PyCodeCache
from torch._inductor.compile_fx import compile_fx_inner
from torch._inductor.decomposition import select_decomp_table
from torch.nn.attention import flex_attention
from triton.backends.compiler import GPUTarget

from covey.kernels.gpu import flex
from covey.kernels.interface import Scoring, Segment

lowering, used = sys.modules["torch._inductor.kernel.flex.flex_attention"], []


class Compiled(BaseException):
    """Passes through Inductor's handlers."""


def compile_for_the_card(name, choices, *_, **__):
    request = choices[0].bmreq
    kernel = getattr(PyCodeCache.load_by_key_path(request.module_cache_key, request.module_path), request.kernel_name)
    meta = kernel.triton_meta
    source = triton.compiler.ASTSource(kernel.fn, meta["signature"], meta["constants"], meta["configs"][0])
    options = {"num_warps": request.num_warps, "num_stages": request.num_stages}
    used.append(triton.compile(source, target=GPUTarget("cuda", capability, 32), options=options).metadata.shared)
    raise Compiled


def lower_and_skip(graph, inputs):
    """Have Inductor lower a graph, and return a function that gives zeros in place of its results."""
    results = [node and node.meta["val"] for node in graph.graph.output_node().args[0]]
    try:
        compile_fx_inner(graph, inputs)
    except Compiled:
        return lambda *_: [
            None if each is None else torch.empty_strided(each.shape, each.stride(), dtype=each.dtype).zero_()
            for each in results
        ]
    raise AssertionError("no FlexAttention kernel was written")


source = inspect.getsource(inspect.unwrap(lowering.flex_attention))
exec(source.replace('query.get_device().type == "cpu"', "False"), vars(lowering))
lowering.autotune_select_algorithm = compile_for_the_card
lowering._use_flex_decoding = flex_attention._validate_device = lambda *_, **__: False
usual_options, usual_heuristics = flex_attention._apply_kernel_options, InductorChoices.get_config_heuristics
flex_attention._apply_kernel_options = lambda *a, **k: {**usual_options(*a, **k), "OUTPUT_LOGSUMEXP": True}
InductorChoices.get_config_heuristics = lambda self, _=None: usual_heuristics(self, "cuda")
torch.cuda.get_device_capability = lambda *_: divmod(capability, 10)
torch._inductor.config.cpu_backend = "triton"
torch._inductor.config.force_disable_caches = True
torch.utils._triton.triton_hash_with_backend = lambda: "none"
backend = aot_autograd(fw_compiler=lower_and_skip, decompositions=select_decomp_table())
flex._compiled = lambda: torch.compile(flex_attention.flex_attention, backend=backend, fullgraph=True)

for capability, limit, dtype, size in json.loads(sys.argv[1]):  # noqa: B007 (the functions above read it)
    torch._dynamo.reset()
    inputs = [torch.zeros(512, heads, size, dtype=getattr(torch, dtype), requires_grad=True) for heads in (4, 2, 2)]
    tree = flex.FlexTree([Segment(start=0, stop=512, end=512)], torch.arange(512), 1024 * limit)
    tree(*inputs, Scoring(scale=0.1, softcap=50.0, window=100)).sum().backward()
    print(json.dumps(used), flush=True)
    used.clear()
