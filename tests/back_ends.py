"""Back ends for tests, among them one that has a GPU's logic on a CPU."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from covey import kernels
from covey.kernels.cpu import CpuKernels
from covey.kernels.native import NativeKernels, library
from covey.kernels.reference import ReferenceKernels

# They read a value back from the device, or send one from the host.
NOT_IN_A_GRAPH = {"item", "_local_scalar_dense", "is_nonzero", "nonzero", "equal", "masked_select", "lift_fresh"}


class Graph(TorchDispatchMode):
    """As a CUDA graph does, it replays operators on the memory that they had, and runs none of the Python between."""

    def __init__(self):
        super().__init__()
        self.calls, self.replays, self.results = [], 0, None

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        assert operator.overloadpacket.__name__ not in NOT_IN_A_GRAPH
        self.calls.append((operator, args, kwargs or {}, operator(*args, **kwargs or {})))
        return self.calls[-1][-1]

    def replay(self):
        self.replays += 1
        for operator, args, kwargs, result in self.calls:
            for held, new in zip(tree_leaves(result), tree_leaves(operator(*args, **kwargs)), strict=True):
                if isinstance(held, torch.Tensor) and held.data_ptr() != new.data_ptr():
                    held.copy_(new)
        return self.results


class GraphKernels(ReferenceKernels):
    """Decodes in bursts of replayed graphs. `recorded` lists them."""

    burst = 16
    kept_fraction = 0.25

    def __init__(self):
        self.recorded = []

    def recorder(self, device):
        def record(forward):
            with Graph() as graph:
                graph.results = forward()
            self.recorded.append(graph)
            return graph.replay

        return record


def native():
    if not (installed := library.installed()):
        pytest.skip("the native kernels have not been built")
    return NativeKernels(library.Library(installed[0]))


BY_NAME = {"cpu": CpuKernels, "native": native, "reference": ReferenceKernels, "graphs": GraphKernels}


def use(monkeypatch, name="cpu", **settings):
    """Make a back end, with these attributes changed, the one for every device."""
    chosen = BY_NAME[name]()
    assert all(hasattr(chosen, setting) for setting in settings)
    vars(chosen).update(settings)
    monkeypatch.setattr(kernels, "_choose", lambda _: chosen)
    return chosen
