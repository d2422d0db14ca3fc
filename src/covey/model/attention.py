"""Our attention, registered with transformers. A model's layers hand their queries, keys and values to a `Layout`."""

from functools import cached_property
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from covey.kernels import kernels_for
from covey.kernels.interface import Recurrence, Scan, ScanRun, Scoring
from covey.model.families import family_of
from covey.model.prefix_tree import PrefixTree

IMPLEMENTATION = "covey"


class Layout(Protocol):
    """Says which tokens of a flat row see which: a prefix tree in learning, and the paged cache in sampling."""

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        """All are [T, heads, D]."""

    def convolve(self, layer: int, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """See `Scan.convolve`."""

    def recur(self, layer: int, inputs: Recurrence) -> Tensor:
        """See `Scan.recur`."""


class TreeLayout:
    """Each token sees its segment's earlier tokens and all its ancestors."""

    def __init__(self, tree: PrefixTree, device: torch.device) -> None:
        self._segments, self._device = tree.segments, device
        self._attend = kernels_for(device).tree_attention(tree.segments, torch.tensor(tree.positions, device=device))

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        return self._attend(query, key, value, scoring)

    def convolve(self, layer: int, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return self._scan.convolve(x, weight, bias)

    def recur(self, layer: int, inputs: Recurrence) -> Tensor:
        return self._scan.recur(inputs)

    @cached_property
    def _scan(self) -> Scan:
        runs, ancestors = [], list[int]()
        for index, segment in enumerate(self._segments):
            while ancestors and self._segments[ancestors[-1]].end <= segment.start:
                ancestors.pop()
            runs.append(ScanRun(start=segment.start, stop=segment.stop, parent=ancestors[-1] if ancestors else None))
            ancestors.append(index)
        return kernels_for(self._device).scan(runs, self._device)


def use_layouts(body: Any) -> None:
    """Make a text model's attention go through the `Layout` that each pass is given."""
    body.set_attn_implementation(IMPLEMENTATION)
    if (key_layer := family_of(body.config).key_layer) is not None:
        # A layer that reuses another's keys hands them over again, so it can share that layer's pages.
        for index, layer in enumerate(body.layers):
            layer.self_attn.key_layer = key_layer(body.config, index)


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    layout: Layout,
    scaling: float | None = None,
    softcap: float | None = None,
    sliding_window: int | None = None,
    s_aux: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    scoring = Scoring(scale=scale, softcap=softcap, window=sliding_window, sinks=s_aux)
    layer: Any = getattr(module, "key_layer", module.layer_idx)
    query, key, value = (each.squeeze(0).transpose(0, 1) for each in (query, key, value))
    return layout.attend(layer, query, key, value, scoring)[None], None


AttentionInterface.register(IMPLEMENTATION, _attention)
