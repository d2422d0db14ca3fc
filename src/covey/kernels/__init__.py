"""The operators that differ from device to device, behind one interface."""

import warnings
from functools import cache

import torch

from covey.kernels.cpu import CpuKernels, has_flash_attention
from covey.kernels.gpu import GpuKernels
from covey.kernels.gpu.card import Card
from covey.kernels.interface import Kernels
from covey.kernels.native import NativeKernels, library
from covey.kernels.reference import ReferenceKernels


def kernels_for(device: torch.device) -> Kernels:
    """Return the device's back end. It is chosen once, and never by timing, so that a resumed run rounds alike."""
    return _choose(device)


@cache
def _choose(device: torch.device) -> Kernels:
    if device.type == "cuda" and torch.version.hip is None:  # AMD's cards go by the same name
        return GpuKernels(Card.of(device))
    if device.type == "cpu" and has_flash_attention():
        return _for_this_processor()
    return ReferenceKernels()


def _for_this_processor() -> Kernels:
    if installed := library.installed():
        return NativeKernels(library.Library(installed[0]))
    if library.runnable():
        warnings.warn(
            "Covey's native CPU kernels have not been built, so sampling runs on torch's, which is slower. Install a "
            "wheel, or install again with a C++ compiler; in a checkout, run scripts/build-kernels.",
            stacklevel=1,
        )
    return CpuKernels()
