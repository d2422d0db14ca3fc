"""Take two steps on fake CUDA tensors, and print how often the host and the device exchanged data, as JSON.

Fake tensors have shapes, types and a device but no values. An operator fails if its tensors are on two devices, or if
it reads a value back. The argument is the built `fake_cuda.cpp`, which must be loaded before torch.
"""

import ctypes
import json
import sys
from collections import Counter
from importlib.util import find_spec
from types import SimpleNamespace

ctypes.CDLL(sys.argv[1])

import tiny  # noqa: E402
import torch  # noqa: E402
from peft import LoraConfig, get_peft_model  # noqa: E402
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode  # noqa: E402
from torch.utils._python_dispatch import TorchDispatchMode  # noqa: E402
from torch.utils._pytree import tree_leaves, tree_map_only  # noqa: E402

from covey import kernels  # noqa: E402
from covey.engine import runner  # noqa: E402
from covey.engine.build import build_engine  # noqa: E402
from covey.engine.config import EngineConfig  # noqa: E402
from covey.engine.protocol import Request, Sampling  # noqa: E402
from covey.kernels.gpu import GpuKernels, flex  # noqa: E402
from covey.kernels.gpu.card import Card  # noqa: E402
from covey.model.activation_checkpointing import recomputing  # noqa: E402
from covey.model.placement import Placement  # noqa: E402
from covey.model.policy import FastPolicy  # noqa: E402

CUDA, PROMPT, NEW_TOKENS = torch.device("cuda:0"), (5, 6, 7, 8, 9), 49
FAKE, exchanges = FakeTensorMode(), Counter()


class FakeOnlyOnCuda(TorchDispatchMode):
    """Leaves the host's tensors real, as the scheduler computes with them."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        leaves = tree_leaves((args, kwargs))
        tensors = [each for each in leaves if isinstance(each, torch.Tensor)]
        target = next((each for each in leaves if isinstance(each, torch.device)), None)
        if not (any(each.is_cuda for each in tensors) or (target and target.type == "cuda")):
            return operator(*args, **kwargs)
        exchanges["sent"] += any(each.is_cpu and each.dim() for each in tensors)
        exchanges["read"] += bool(target and target.type == "cpu")
        with FAKE:
            args, kwargs = tree_map_only(torch.Tensor, faked, (args, kwargs))
            return operator(*args, **kwargs)


def faked(tensor):
    return tensor if isinstance(tensor, FakeTensor) else torch.empty(tensor.shape, dtype=tensor.dtype)


def read_back(tensor):
    """Answer the engine's two reads: a prefill's lengths, and a burst's draws."""
    exchanges["read"] += 1
    return torch.full(tensor.shape, len(PROMPT)).tolist()


def launch(kernel, grid, *arguments, **constants):
    assert all(each.is_cuda for each in arguments if isinstance(each, torch.Tensor))


def record(forward):
    """A graph can hold no exchange."""
    before = exchanges.total()
    results = forward()
    assert exchanges.total() == before
    exchanges["graphs"] += 1
    return lambda: results


def policy_of(architecture, lora):
    model = tiny.model(architecture, head_dim=16)
    if lora:
        model = get_peft_model(model, LoraConfig(r=2, target_modules="all-linear"))
    placement = Placement(CUDA, torch.bfloat16)
    placement.convert(model)
    for module in model.modules():
        for name, weight in module.named_parameters(recurse=False):
            setattr(module, name, torch.nn.Parameter(torch.empty_like(weight, device=CUDA), weight.requires_grad))
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, torch.empty_like(buffer, device=CUDA))
    return FastPolicy(model, placement)


def two_steps(architecture, lora, card):
    back_end = GpuKernels(card)
    back_end.recorder = lambda _: record
    kernels._choose = lambda _: back_end
    policy, counts = policy_of(architecture, lora), []
    engine = build_engine(policy, EngineConfig(), 128)
    optimizer = torch.optim.AdamW(policy.trained().values(), fused=True)
    for step in (1, 2):
        exchanges.clear()
        sampling = Sampling(max_new_tokens=NEW_TOKENS, stop_ids=frozenset())
        [group] = engine.generate([Request(prompt_ids=PROMPT, seeds=(0, 1))], sampling)
        engine.rest()
        assert [len(each.token_ids) for each in group] == [NEW_TOKENS] * 2
        sampled = dict(exchanges)
        exchanges.clear()
        with recomputing(policy) if lora else torch.enable_grad():
            scores = policy([SimpleNamespace(prompt_ids=PROMPT, response_ids=(n,) * 9) for n in (1, 2)], entropy=True)
        (scores.logprobs + scores.entropy).sum().backward()
        assert all(weight.grad.is_cuda for weight in policy.trained().values())
        optimizer.step()
        optimizer.zero_grad()
        engine.update_weights(step, policy)
        counts.append({"sampling": sampled, "learning": dict(exchanges)})
    return counts


torch.cuda._lazy_init = lambda: None
torch._C._set_only_lift_cpu_tensors(True)  # `torch.tensor` then moves its data by an operator that a mode can see
torch.autograd.set_multithreading_enabled(False)
FakeTensor.tolist, runner.free_memory, flex.serves = read_back, lambda _: 2**36, lambda *_: False
cards = {"plain": Card()}
if find_spec("triton"):
    from covey.kernels.gpu import fused

    cards["triton"], fused.launch = Card(has_triton=True), launch
with FakeOnlyOnCuda():
    cases = [("qwen2", False), ("qwen3", True), ("gemma2", False)]
    print(json.dumps({f"{case[0]}, {name}": two_steps(*case, card) for name, card in cards.items() for case in cases}))
