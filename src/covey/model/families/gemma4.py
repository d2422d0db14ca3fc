"""Gemma 4, whose heads differ per layer, and whose last layers reuse the keys of earlier ones."""

from typing import Any

from covey.model.families.family import Family


def _key_layer(config: Any, layer: int) -> int:
    """A layer with no keys of its own reads those of the last layer of its type that has some."""
    own = (index for index in range(layer + 1) if config.kv_sharing_modes[index] != "reuse")
    return max(index for index in own if config.layer_types[index] == config.layer_types[layer])


FAMILY = Family(
    name="Gemma 4",
    model_types=("gemma4", "gemma4_text"),
    since_transformers=(5, 23),  # before, its config had no `kv_sharing_modes`
    key_layer=_key_layer,
    norms=("Gemma4RMSNorm",),
    gated_mlps=("Gemma4TextMLP",),
)
