"""The layers of a model shaped like Llama, written out on the kernels for sampling.

A decoding pass's time goes by how many operators it has, and this form has half as many as transformers' own. A back
end may join them all into one call.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from covey.kernels.interface import DecoderLayer, Kernels, LayerStack, Norm, PagedPass, Scoring
from covey.model.attention import Layout
from covey.model.families import family_of

_WINDOWED = ("mistral", "mixtral")  # their attention reads its window from the config


def is_llama_shaped(body: Any, can_pack: Callable[[Any], bool]) -> bool:
    if not family_of(body.config).fused or body.config.hidden_act != "silu":
        return False
    modules = dict(body.named_modules())
    wrapped = any(hasattr(module, "modules_to_save") for module in modules.values())
    return not wrapped and all(can_pack(module) for name, module in modules.items() if name.endswith("_proj"))


class _PagedLayout(Layout, PagedPass, Protocol):
    """What the engine gives a pass."""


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

    def loaded(self) -> DecoderLayer:
        """Return the present weights of a layer that has no experts."""
        query_norm, key_norm = (None, None) if self.qk_norms is None else map(_norm_of, self.qk_norms)
        return DecoderLayer(
            attention_norm=_norm_of(self.attention_norm),
            qkv=self.qkv.packed,
            query_norm=query_norm,
            key_norm=key_norm,
            scoring=self.scoring,
            output=self.output.packed,
            mlp_norm=_norm_of(self.mlp_norm),
            gate_up=self.gate_up.packed,
            down=self.down.packed,
        )


class FusedBody:
    """Stands in for a text body. `project` joins linear layers into one, whose `packed` is a `PackedLinear`.

    `pack` copies any other module, with projections in place of its linear layers and experts.
    """

    def __init__(self, body: Any, kernels: Kernels, project: Callable[..., Any], pack: Callable[[Any], Any]) -> None:
        self._body, self._kernels = body, kernels
        self._heads, self._key_heads = body.config.num_attention_heads, body.config.num_key_value_heads
        self._layers = [_fuse(layer, body.config, project, pack) for layer in body.layers]
        self._stack: LayerStack | None = None

    def load(self) -> None:
        """Hand the back end the layers' weights, once the projections have been loaded."""
        if all(layer.experts is None for layer in self._layers):
            size = self._body.layers[0].self_attn.head_dim
            self._stack = self._kernels.stack([layer.loaded() for layer in self._layers], size)

    def free(self) -> None:
        self._stack = None

    def __call__(
        self,
        layout: _PagedLayout,
        position_ids: Tensor,
        input_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
    ) -> Tensor:
        kernels, norm, heads, key_heads = self._kernels, self._norm, self._heads, self._key_heads
        x = (self._body.embed_tokens(input_ids) if inputs_embeds is None else inputs_embeds)[0]
        cos, sin = (each[0, :, None] for each in self._body.rotary_emb(x, position_ids))
        size = cos.shape[-1]
        sin = torch.cat([-sin[..., : size // 2], sin[..., size // 2 :]], -1)
        if self._stack is not None:
            return norm(self._stack(x, cos, sin, layout), self._body.norm).to(x.dtype)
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
        return self._kernels.rms_norm(x, *_norm_of(module))


def _norm_of(module: Any) -> Norm:
    return Norm(module.weight, module.variance_epsilon)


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
