"""Float32 matrix products on oneDNN, through operators that are private to torch."""

from pathlib import Path

import torch
from torch import Tensor

# oneDNN compiles a kernel for each new number of rows, which a smaller weight never pays back.
LARGE_WEIGHT = 256 * 256
_PACKED_FOR_ROWS = 32


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")


class Packed:
    """A copy of a weight in oneDNN's own layout, which a product with few rows would otherwise make at every call."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self._kernel = torch.ops.mkldnn._linear_pointwise
        self.load(weight, bias)

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        if residual is None:
            return self._kernel.default(x, self._weight, self._bias, "none", [], "")
        return self._kernel.binary(x, residual, self._weight, self._bias, "add")

    def wide(self, x: Tensor) -> Tensor:
        return self(x)

    def load(self, weight: Tensor, bias: Tensor | None) -> None:
        self._weight = torch.ops.mkldnn._reorder_linear_weight(weight, _PACKED_FOR_ROWS)
        self._bias = bias


def is_available() -> bool:
    """Try the operators, which another version of torch may lack."""
    if torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"):
        return False
    ones = torch.ones(2, 2, dtype=torch.float32, device="cpu")
    try:
        return Packed(ones, None)(linear(ones, ones), ones).equal(5 * ones)
    except (AttributeError, RuntimeError):
        return False


def mkl_is_slow() -> bool:
    """MKL, torch's default, leaves AVX-512 unused on AMD processors."""
    cpu = Path("/proc/cpuinfo")
    return torch.backends.cpu.get_cpu_capability() == "AVX512" and cpu.exists() and "AuthenticAMD" in cpu.read_text()
