"""Allocates the kernels' large results so that the heap can reuse their memory."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

_LARGE = 2**18  # bytes
_ALIGNMENT = 64
_SLACK = 256  # bytes; it also lets torch's own tensors of the same shape fit into a freed block


def empty(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Return an uninitialised tensor on the CPU. A large one comes from `malloc`, by way of NumPy.

    torch calls `posix_memalign`, which in glibc needs a free block a little larger than the tensor. So a freed tensor
    is of no use to the next one of its shape, and every layer of a forward pass would leave holes in the heap.
    """
    if (size := math.prod(shape) * dtype.itemsize) < _LARGE:
        return torch.empty(shape, dtype=dtype, device="cpu")
    storage = torch.from_numpy(np.empty(size + _SLACK, np.uint8)).untyped_storage()
    offset = -storage.data_ptr() % _ALIGNMENT // dtype.itemsize
    return torch.empty(0, dtype=dtype, device="cpu").set_(storage, offset, tuple(shape))  # type: ignore[call-overload]
