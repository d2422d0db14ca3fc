"""Loads the native kernels' library and calls it. It is plain C that knows nothing of torch or Python."""

import ctypes
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from covey.kernels.native.build import INSTRUCTION_SETS, library_path

TYPES = {torch.float32: 0, torch.bfloat16: 1}
"""The types that the kernels read and write, numbered as in `vectors.h`."""

_AVX512 = ("avx512_f", "avx512_bw", "avx512_dq", "avx512_vl")
_NEEDS = {"avx512_bf16": (*_AVX512, "avx512_bf16"), "avx512": _AVX512, "avx2": ("avx2", "fma3"), "neon": ()}
_OPENMP = ("GOMP_parallel", "omp_get_max_threads")


class Library:
    """The kernels as they were built for one instruction set."""

    def __init__(self, instruction_set: str, path: Path | None = None) -> None:
        self.instruction_set = instruction_set
        self._functions = ctypes.CDLL(str(path or library_path(instruction_set)))
        self.call("use_openmp", *_openmp())

    def call(self, name: str, *arguments: Any) -> None:
        """Call an exported function, without holding the GIL.

        An int goes as `Index`, a float as `double`, and a dtype as `Type`. A tensor, a structure and None go as
        pointers. Nothing checks a tensor's type or shape, which is the caller's job.
        """
        getattr(self._functions, name)(*map(_to_c, arguments))


def runnable() -> list[str]:
    """Return the instruction sets that this processor has, fastest first. There are none if torch lacks OpenMP."""
    has = torch.cpu.get_capabilities()
    return [name for name in INSTRUCTION_SETS if all(map(has.get, _NEEDS[name]))] if all(_openmp()) else []


def installed() -> list[str]:
    """Return those of them for which the present sources have been built."""
    return [name for name in runnable() if library_path(name).exists()]


def address(tensor: Tensor | None) -> int | None:
    """Return where a tensor's values are. The caller keeps the tensor alive for as long as that is used."""
    if tensor is None:
        return None
    if not (tensor.is_cpu and tensor.is_contiguous()):
        raise ValueError("the native kernels take only contiguous tensors on the CPU")
    return tensor.data_ptr()


def _openmp() -> list[Any]:
    """Look up the runtime's functions through torch's own library, which finds them in the copy that torch uses."""
    torch_library = ctypes.CDLL(torch._C.__file__)
    return [getattr(torch_library, name, None) for name in _OPENMP]


def _to_c(value: Any) -> Any:
    if isinstance(value, int):
        return ctypes.c_int64(value)
    if isinstance(value, float):
        return ctypes.c_double(value)
    if isinstance(value, torch.dtype):
        return ctypes.c_int64(TYPES[value])
    if isinstance(value, ctypes.Structure):
        return ctypes.byref(value)
    return ctypes.c_void_p(address(value)) if isinstance(value, Tensor) else value
