"""Chooses a model's device and precision, and moves its weights there."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from covey.errors import InputError
from covey.model.config import ModelConfig
from covey.utils.distributed import ranks_from_env

_FIRST_WITH_BFLOAT16 = (8, 0)  # Ampere
_TOO_LARGE_FOR_FLOAT16 = ("gemma", "glm4", "gpt_oss")  # prefixes of model types whose activations can pass 65,504


@dataclass(frozen=True)
class Placement:
    """A device and a compute precision. In 16 bits, trainable weights stay float32, and the products round them."""

    device: torch.device
    precision: torch.dtype

    @property
    def low_precision(self) -> bool:
        """Whether the compute type is narrower than float32."""
        return self.precision.itemsize < 4

    def dtype_of(self, weight: Tensor) -> torch.dtype:
        """Return the type in which this weight is stored."""
        if not weight.is_floating_point():  # it is quantised
            return weight.dtype
        return torch.float32 if self.low_precision and weight.requires_grad else self.precision

    def bytes_of(self, weight: Tensor) -> int:
        return weight.numel() * self.dtype_of(weight).itemsize

    def autocast(self) -> AbstractContextManager[object]:
        """Return the autocast context for transformers' layers. The fast path's layers cast their own weights."""
        return torch.autocast(self.device.type, self.precision) if self.low_precision else nullcontext()

    def convert(self, module: nn.Module, device: torch.device | None = None) -> None:
        """Cast each weight to its storage type, in place. Buffers are not cast: RoPE frequencies need float32."""
        for weight in module.parameters():
            if not is_sharded(weight):
                weight.data = weight.data.to(device or weight.device, self.dtype_of(weight))

    def move_to_device(self, module: nn.Module) -> None:
        """Cast and move a module one weight at a time, so that the device never holds a wider copy."""
        self.convert(module, self.device)
        for owner in module.modules():
            for name, buffer in owner.named_buffers(recurse=False):
                setattr(owner, name, buffer.to(self.device))


def placement_for(config: ModelConfig, architecture: Any = None) -> Placement:
    """Resolve `model.device` and `model.precision`. Given a transformers config, "auto" avoids a known overflow."""
    device = pick_device(config.device)
    if config.precision != "auto":
        return Placement(device, getattr(torch, config.precision))
    if device.type != "cuda":
        return Placement(device, torch.float32)
    if torch.cuda.get_device_capability(device) >= _FIRST_WITH_BFLOAT16:
        return Placement(device, torch.bfloat16)
    overflows = architecture is not None and architecture.model_type.startswith(_TOO_LARGE_FOR_FLOAT16)
    return Placement(device, torch.float32 if overflows else torch.float16)


def pick_device(name: str) -> torch.device:
    """Resolve a device name, and check that the device exists. "auto" prefers CUDA, then MPS, then the CPU."""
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
    """Return whether the tensor is a DTensor, without importing that class, which takes a second."""
    return hasattr(tensor, "to_local")
