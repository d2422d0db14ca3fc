"""Linear layers as prepacked products, for the fused decoder. Layers that read the same input become one."""

from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional

from covey.model.products import Packed


class Adapted:
    """A packed weight with a LoRA update beside it, which leaves the weight free to serve another model."""

    def __init__(self, packed: Packed, linears: Sequence[Any]) -> None:
        downs, ups = zip(*map(_factors, linears), strict=True)
        self._packed, self._down, self._up = packed, torch.cat(downs).T, torch.block_diag(*ups).T

    def __call__(self, x: Tensor, then: Literal["none", "swish"] = "none") -> Tensor:
        y = self._packed(x).addmm_(x @ self._down, self._up)
        return functional.silu(y, inplace=True) if then == "swish" else y

    def combined(self, x: Tensor, how: Literal["add", "mul"], other: Tensor) -> Tensor:
        if how == "mul":
            return self(x).mul_(other)
        return self._packed.combined(x, how, other).addmm_(x @ self._down, self._up)


Product = Packed | Adapted


def pack_merged(*linears: Any) -> Product:
    """With any LoRA update added in."""
    weights = [each.weight + each.get_delta_weight("default") if _has_lora(each) else each.weight for each in linears]
    return _pack(weights, linears)


class SharedPacker:
    """For models that differ only in their adapters. Each weight is packed once."""

    def __init__(self) -> None:
        self._packed: dict[tuple[int, ...], Packed] = {}

    def __call__(self, *linears: Any) -> Product:
        weights = [linear.weight for linear in linears]
        if (key := tuple(weight.data_ptr() for weight in weights)) not in self._packed:
            self._packed[key] = _pack(weights, linears)
        return Adapted(self._packed[key], linears) if any(map(_has_lora, linears)) else self._packed[key]


def _has_lora(linear: Any) -> bool:
    return type(linear) is not nn.Linear


def _factors(linear: Any) -> tuple[Tensor, Tensor]:
    """A, and B with its scale. A layer with no adapter has a rank of 0."""
    if not _has_lora(linear):
        return linear.weight[:0], linear.weight[:, :0]
    return linear.lora_A["default"].weight, linear.lora_B["default"].weight * linear.scaling["default"]


def _pack(weights: list[Tensor], linears: Sequence[Any]) -> Packed:
    bias = None if linears[0].bias is None else torch.cat([linear.bias for linear in linears])
    return Packed(weights[0] if len(weights) == 1 else torch.cat(weights), bias)
