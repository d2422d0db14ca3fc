"""Weights packed for the native products. One layout serves any number of rows, in decoding and in prefill."""

import ctypes

import torch
from torch import Tensor

from covey.kernels.interface import Groups
from covey.kernels.native.library import TYPES, Library, address
from covey.kernels.native.structures import Matrix


def staging_room(rows: int, inputs: int) -> Tensor:
    """Return memory for a product's inputs, of the size that `stage` in `products.h` asks for."""
    return torch.empty(rows, inputs + 64, dtype=torch.float32, device="cpu")


class _Panels:
    """The packed copy of a weight, [outputs, inputs], or of one per expert."""

    def __init__(self, library: Library, weight: Tensor) -> None:
        self._library, self._shape, self.dtype = library, weight.shape, weight.dtype
        self._count, (self.outputs, self.inputs) = weight.shape[:-2].numel(), weight.shape[-2:]
        self.matrix = Matrix(outputs=self.outputs, inputs=self.inputs, type=TYPES[weight.dtype])
        library.call("count_words", self.matrix, ctypes.byref(words := ctypes.c_int64()))
        self._panels = weight.new_empty(self._count, words.value * 4 // weight.itemsize)
        self.matrix.panels = address(self._panels)

    def _pack(self, weight: Tensor) -> None:
        if weight.shape != self._shape:
            raise ValueError(f"a weight of shape {list(weight.shape)} cannot replace one of {list(self._shape)}")
        weight = _readable(weight)
        self._library.call("pack", self.matrix, self._count, weight, weight.dtype)

    def _operands(self, x: Tensor) -> tuple[Tensor, torch.dtype, int, Tensor]:
        if x.shape[1:] != (self.inputs,):
            raise ValueError(f"rows of shape {list(x.shape)} do not fit a weight with {self.inputs} inputs")
        x = _readable(x)
        return x, x.dtype, x.shape[0], staging_room(x.shape[0], self.inputs)


class NativeLinear(_Panels):
    """A `PackedLinear`."""

    def __init__(self, library: Library, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__(library, weight)
        self._bias = None if bias is None else weight.new_empty(self.outputs, dtype=torch.float32)
        self.matrix.bias = address(self._bias)
        self.load(weight, bias)

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        if residual is None:
            return self.wide(x).to(x.dtype)
        total = residual.expand(x.shape[0], self.outputs).float().contiguous()
        self._library.call("linear", self.matrix, *self._operands(x), total, True)
        return total.to(x.dtype)

    def wide(self, x: Tensor) -> Tensor:
        result = x.new_empty(x.shape[0], self.outputs, dtype=torch.float32)
        self._library.call("linear", self.matrix, *self._operands(x), result, False)
        return result

    def load(self, weight: Tensor, bias: Tensor | None) -> None:
        self._pack(weight)
        if self._bias is not None and bias is not None:
            self._bias.copy_(bias.detach().to(self.dtype))


class NativeExperts(_Panels):
    """A `PackedExperts`."""

    def __init__(self, library: Library, weight: Tensor) -> None:
        super().__init__(library, weight)
        self.load(weight)

    def __call__(self, x: Tensor, groups: Groups) -> Tensor:
        if len(groups.ends) != self._count or int(groups.ends[-1]) != len(x):
            raise ValueError(f"the groups do not divide {len(x)} rows among {self._count} experts")
        result = x.new_empty(x.shape[0], self.outputs, dtype=torch.float32)
        self._library.call("grouped_linear", self.matrix, self._count, groups.ends.int(), *self._operands(x), result)
        return result.to(x.dtype)

    def load(self, weight: Tensor) -> None:
        self._pack(weight)


def _readable(tensor: Tensor) -> Tensor:
    return (tensor if tensor.dtype in TYPES else tensor.float()).contiguous()
