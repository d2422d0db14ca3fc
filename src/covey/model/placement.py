"""Where a model computes, and in what precision."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from covey.errors import InputError
from covey.model.config import ModelConfig
from covey.utils.distributed import ranks_from_env

_FIRST_WITH_BFLOAT16 = (8, 0)  # Ampere


@dataclass(frozen=True)
class Placement:
    """In bfloat16, a weight that is trained is still held in float32, and is rounded each time that it is used."""

    device: torch.device
    precision: torch.dtype

    @property
    def rounds(self) -> bool:
        return self.precision.itemsize < 4

    def dtype_of(self, weight: Tensor) -> torch.dtype:
        return torch.float32 if self.rounds and weight.requires_grad else self.precision

    def bytes_of(self, weight: Tensor) -> int:
        return weight.numel() * self.dtype_of(weight).itemsize

    def autocast(self) -> AbstractContextManager[object]:
        """For running transformers' own layers. The fast path's round their weights by themselves."""
        return torch.autocast(self.device.type, self.precision) if self.rounds else nullcontext()

    def convert(self, module: nn.Module, device: torch.device | None = None) -> None:
        """Give each weight its type, in place. Buffers keep theirs: rotary frequencies need all their digits."""
        for weight in module.parameters():
            if weight.is_floating_point() and not is_sharded(weight):
                weight.data = weight.data.to(device or weight.device, self.dtype_of(weight))

    def settle(self, module: nn.Module) -> None:
        """A weight at a time, so that the device never holds one in a type that it will not keep."""
        self.convert(module, self.device)
        for owner in module.modules():
            for name, buffer in owner.named_buffers(recurse=False):
                setattr(owner, name, buffer.to(self.device))


def placement_for(config: ModelConfig) -> Placement:
    device = pick_device(config.device)
    if config.precision == "auto":
        native = device.type == "cuda" and torch.cuda.get_device_capability(device) >= _FIRST_WITH_BFLOAT16
        return Placement(device, torch.bfloat16 if native else torch.float32)
    return Placement(device, getattr(torch, config.precision))


def pick_device(name: str) -> torch.device:
    counts = {"cuda": torch.cuda.device_count(), "mps": int(torch.backends.mps.is_available()), "cpu": 1}
    if name == "auto":
        name = next(kind for kind, count in counts.items() if count and (kind != "mps" or ranks_from_env().size == 1))
    device = torch.device(name)
    if (device.index or 0) >= counts[device.type]:
        raise InputError(f"model.device: this machine has no {name} device that torch can use")
    if device.type == "cuda" and device.index is None:  # "the current one" differs from thread to thread
        return torch.device("cuda", torch.cuda.current_device())
    return device


def is_sharded(tensor: Tensor) -> bool:
    """Told without importing DTensor, which takes a second."""
    return hasattr(tensor, "to_local")
