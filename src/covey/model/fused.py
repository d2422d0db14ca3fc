"""The layers of a model shaped like Llama, written out on the kernels for sampling.

A decoding pass's time goes by how many operators it has, and this form has half as many as transformers' own.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from covey.kernels.interface import Kernels, Scoring
from covey.model.attention import Layout
from covey.model.families import family_of

_WINDOWED = ("mistral", "mixtral")  # their attention reads its window from the config


def is_llama_shaped(body: Any, can_pack: Callable[[Any], bool]) -> bool:
    if not family_of(body.config).fused or body.config.hidden_act != "silu":
        return False
    modules = dict(body.named_modules())
    wrapped = any(hasattr(module, "modules_to_save") for module in modules.values())
    return not wrapped and all(can_pack(module) for name, module in modules.items() if name.endswith("_proj"))


@dataclass(frozen=True, kw_only=True)
class _Layer:
    """The norms are the model's own modules, and the rest are projections."""

    attention_norm: Any
    qkv: Any
    qk_norms: tuple[Any, Any] | None
    scoring: Scoring
    output: Any
    mlp_norm: Any
    gate_up: Any = None
    down: Any = None
    experts: Any = None
    """A mixture of experts, in place of `gate_up` and `down`."""


class FusedBody:
    """Stands in for a text body. `project` joins linear layers into one, whose `packed` is a `PackedLinear`.

    `pack` copies any other module, with projections in place of its linear layers and experts.
    """

    def __init__(self, body: Any, kernels: Kernels, project: Callable[..., Any], pack: Callable[[Any], Any]) -> None:
        self._body, self._kernels = body, kernels
        self._heads, self._key_heads = body.config.num_attention_heads, body.config.num_key_value_heads
        self._layers = [_fuse(layer, body.config, project, pack) for layer in body.layers]

    def __call__(
        self, layout: Layout, position_ids: Tensor, input_ids: Tensor | None = None, inputs_embeds: Tensor | None = None
    ) -> Tensor:
        kernels, norm, heads, key_heads = self._kernels, self._norm, self._heads, self._key_heads
        x = (self._body.embed_tokens(input_ids) if inputs_embeds is None else inputs_embeds)[0]
        cos, sin = (each[0, :, None] for each in self._body.rotary_emb(x, position_ids))
        size = cos.shape[-1]
        sin = torch.cat([-sin[..., : size // 2], sin[..., size // 2 :]], -1)
        for index, layer in enumerate(self._layers):
            qkv = layer.qkv.packed(norm(x, layer.attention_norm)).view(len(x), -1, size)
            qk, value = qkv.split_with_sizes((heads + key_heads, key_heads), 1)
            if layer.qk_norms is not None:
                qk = torch.cat([norm(qk[:, :heads], layer.qk_norms[0]), norm(qk[:, heads:], layer.qk_norms[1])], 1)
            query, key = kernels.rotary(qk, cos, sin).split_with_sizes((heads, key_heads), 1)
            x = layer.output.packed(layout.attend(index, query, key, value, layer.scoring).flatten(1), x)
            if layer.experts is not None:
                x = x + layer.experts(norm(x, layer.mlp_norm)[None])[0]
                continue
            x = layer.down.packed(kernels.gate(layer.gate_up.packed(norm(x, layer.mlp_norm))), x)
        return norm(x, self._body.norm)

    def _norm(self, x: Tensor, module: Any) -> Tensor:
        return self._kernels.rms_norm(x, module.weight, module.variance_epsilon)


def _fuse(layer: Any, config: Any, project: Callable[..., Any], pack: Callable[[Any], Any]) -> _Layer:
    attention, mlp = layer.self_attn, layer.mlp
    window = getattr(attention, "sliding_window", config.sliding_window if config.model_type in _WINDOWED else None)
    if hasattr(mlp, "experts"):
        feed_forward = {"experts": pack(mlp)}
    else:
        feed_forward = {"gate_up": project(mlp.gate_proj, mlp.up_proj), "down": project(mlp.down_proj)}
    return _Layer(
        attention_norm=layer.input_layernorm,
        qkv=project(attention.q_proj, attention.k_proj, attention.v_proj),
        qk_norms=(attention.q_norm, attention.k_norm) if hasattr(attention, "q_norm") else None,
        scoring=Scoring(scale=attention.scaling, window=window),
        output=project(attention.o_proj),
        mlp_norm=layer.post_attention_layernorm,
        **feed_forward,
    )
