"""All the layers of a model shaped like Llama, as one native call per pass."""

from collections.abc import Sequence
from ctypes import c_void_p
from typing import Any

import torch
from torch import Tensor

from covey.kernels.interface import DecoderLayer, Norm, PagedPass
from covey.kernels.native import structures
from covey.kernels.native.attention import NativePages, describe, serves
from covey.kernels.native.library import Library, address
from covey.kernels.native.products import NativeLinear, staging_room

_CHUNK = 512  # tokens of a prefill whose activations are held at a time


def can_stack(layers: Sequence[DecoderLayer], head_size: int) -> bool:
    products = (product for layer in layers for product in _products(layer))
    plain = all(layer.scoring.sinks is None for layer in layers)
    return plain and all(isinstance(each, NativeLinear) and serves(each.dtype, head_size) for each in products)


class NativeStack:
    """A `LayerStack`."""

    def __init__(self, library: Library, layers: Sequence[DecoderLayer], head_size: int) -> None:
        self._library, self._size = library, head_size
        self._held: list[object] = [layers]  # what the structures point into
        self._layers = (structures.Layer * len(layers))(*map(self._describe, layers))
        products = [product for layer in layers for product in _products(layer)]
        self._inputs, self._outputs = max(each.inputs for each in products), max(each.outputs for each in products)
        self._width = products[0].inputs
        self._queries = max(layer.output.inputs for layer in self._layers)
        self._keys = [
            torch.empty(0, layer.attention.key_heads, head_size, dtype=products[0].dtype, device="cpu")
            for layer in self._layers
        ]

    def __call__(self, x: Tensor, cos: Tensor, sin: Tensor, paged: PagedPass) -> Tensor:
        assert isinstance(paged.attention, NativePages)
        batch = paged.attention.batch
        tokens, chunk = batch.tokens, min(batch.tokens, _CHUNK)
        x = x.expand(tokens, self._width).to(torch.float32, memory_format=torch.contiguous_format, copy=True)
        cos, sin = (each.reshape(tokens, self._size).float().contiguous() for each in (cos, sin))
        inputs = x, cos, sin, paged.slots.expand(tokens).contiguous(), paged.copies
        room = x.new_empty(tokens, self._queries), x.new_empty(chunk, self._outputs), staging_room(chunk, self._inputs)
        copies = 0 if paged.copies is None else paged.copies.shape[1]
        work = structures.Pass(*map(address, inputs), copies, chunk, *map(address, room))
        pages = [address(paged.pages(index, key)) for index, key in enumerate(self._keys)]
        self._library.call("run_layers", self._layers, (c_void_p * len(pages))(*pages), len(pages), batch, work)
        return x

    def _describe(self, layer: DecoderLayer) -> structures.Layer:
        qkv, output, _, _ = products = _products(layer)
        heads, key_heads = output.inputs // self._size, (qkv.outputs - output.inputs) // (2 * self._size)
        norms = [(layer.attention_norm, qkv.inputs), (layer.query_norm, self._size)]
        norms += [(layer.key_norm, self._size), (layer.mlp_norm, qkv.inputs)]
        return structures.Layer(
            *(self._describe_norm(norm, size) for norm, size in norms),
            *(product.matrix for product in products),
            describe(heads, key_heads, self._size, qkv.dtype, layer.scoring),
        )

    def _describe_norm(self, norm: Norm | None, size: int) -> structures.Norm:
        if norm is None:
            return structures.Norm()
        self._held.append(weight := norm.weight.detach().float().reshape(size).contiguous())
        return structures.Norm(address(weight), norm.eps)


def _products(layer: DecoderLayer) -> tuple[Any, ...]:
    return layer.qkv, layer.output, layer.gate_up, layer.down
