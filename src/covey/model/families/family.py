"""What a model family declares about itself. Everything else is read from transformers' config and modules."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, kw_only=True)
class Family:
    """Architectures that Covey treats alike. The defaults describe a dense model that no file lists."""

    name: str
    model_types: tuple[str, ...] = ()
    """transformers' names for the architectures. A multimodal model has one, and its text model another."""

    since_transformers: tuple[int, int] = (0, 0)
    """The first version of transformers, as (major, minor), with which the family can use the fast path."""
    layer_types: tuple[str, ...] = ("full_attention", "sliding_attention")
    """The entries of the config's `layer_types` that the fast path computes exactly."""
    recurrent: tuple[tuple[str, str], ...] = ()
    """The names of the recurrent layers' classes, each with the name of its forward pass in `model.recurrent`."""
    fused: bool = False
    """Whether the layers are shaped like Llama's, so that `FusedBody` can sample from them."""
    key_layer: Callable[[Any, int], int] | None = None
    """Maps a config and a layer's index to the layer whose keys and values it reads, if that may be another."""
    norms: tuple[str, ...] = ()
    """The names of the classes that compute x·weight / rms(x). These and the next two get leaner forward passes."""
    offset_norms: tuple[str, ...] = ()
    """The names of the classes that compute x·(1 + weight) / rms(x)."""
    gated_mlps: tuple[str, ...] = ()
    """The names of the classes that compute down_proj(act_fn(gate_proj(x))·up_proj(x))."""
    numbered_mlps: tuple[str, ...] = ()
    """The names of the classes that compute w2(silu(w1(x))·w3(x))."""
    joined_mlps: tuple[str, ...] = ()
    """The names of the gated MLPs whose `input_linear` gives both halves, followed by an `output_linear`."""
