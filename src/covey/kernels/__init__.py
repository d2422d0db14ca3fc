"""The operators that differ from device to device, behind one interface."""

from functools import cache

import torch

from covey.kernels.cpu import CpuKernels, has_flash_attention
from covey.kernels.gpu import GpuKernels
from covey.kernels.gpu.card import Card
from covey.kernels.interface import Kernels
from covey.kernels.reference import ReferenceKernels


def kernels_for(device: torch.device) -> Kernels:
    """Return the device's back end. It is chosen once, and never by timing, so that a resumed run rounds alike."""
    return _choose(device)


@cache
def _choose(device: torch.device) -> Kernels:
    if device.type == "cuda" and torch.version.hip is None:  # AMD's cards go by the same name
        return GpuKernels(Card.of(device))
    if device.type == "cpu" and has_flash_attention():
        return CpuKernels()
    return ReferenceKernels()
