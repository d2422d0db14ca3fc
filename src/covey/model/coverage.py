"""Decides from a model's structure whether the fast path can compute it exactly.

A listed family is tested against plain transformers. Any other model must be dense, and use only what the fast path
knows. These rules look for what comparing the two paths on a short text would miss.
"""

import copy
import re
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers import AttentionInterface

from covey.model.experts import has_grouped_experts, is_experts, is_router
from covey.model.families import UNLISTED, family_of
from covey.model.policy import Policy
from covey.model.recurrent import has_adapted_convolution
from covey.model.rope import rope_settings
from covey.model.vision.towers import text_body

_TRACING = "covey-tracing"
_SHORT = 8  # a setting up to this is either no length, or one that a short text passes
_LENGTH = re.compile(r"window|chunk|block|sparse|top_?k|local|segment")
_NOT_A_LENGTH = re.compile(
    r".*(_size|_dim|_id|_heads|_layers?|_rank|_theta)|(n|d)_(embd|head|inner|layer|model|positions)"
    r"|max_position_embeddings"
)
_KNOWN_WINDOWS = ("sliding_window", "max_window_layers")
_ROPE_TYPES = ("default", "linear", "dynamic", "yarn", "longrope", "llama3", "proportional")
_ATTENTION_ARGUMENTS = ("scaling", "dropout", "softcap", "sliding_window", "s_aux", "position_ids", "logits_to_keep")


def why_not_fast(plain: Policy) -> str | None:
    """Return the reason that the fast path would not be exact for this model, or None."""
    causal_lm = plain.causal_lm
    config, family, body = causal_lm.config.get_text_config(), family_of(causal_lm.config), text_body(causal_lm)
    if tuple(map(int, transformers.__version__.split(".")[:2])) < family.since_transformers:
        return "for this model it needs transformers {}.{} or later".format(*family.since_transformers)
    # Gemma 4's "vision" concerns only the tokens of an image.
    both_ways = getattr(config, "use_bidirectional_attention", None) not in (None, False, "vision")
    if both_ways or not getattr(config, "is_causal", True):
        return "this model's attention is not causal"
    if plain.vision_encoder is not None and plain.vision_encoder.bidirectional:
        return "the tokens of this model's images attend to each other in both directions"
    if type(causal_lm.get_output_embeddings()) is not nn.Linear:
        return "the output layer is adapted or quantised"
    if has_adapted_convolution(body):
        return "a convolution is adapted"
    if unknown := sorted(set(getattr(config, "layer_types", None) or ()) - set(family.layer_types)):
        return f"it does not cover the {unknown[0]} layers of the {config.model_type} architecture"
    if family is UNLISTED and (feature := _unknown_feature(body)):
        return f"it does not cover the {config.model_type} architecture, which has {feature}"
    return None if has_grouped_experts(body) else "this model's experts are quantised"


def _unknown_feature(body: Any) -> str | None:
    """Describe something in an unlisted model that the fast path may get wrong, or return None."""
    if any(is_experts(module) or is_router(module) for module in body.modules()):
        return "routed experts"
    if getattr(body, "_is_stateful", False) or any(isinstance(module, nn.Conv1d) for module in body.modules()):
        return "recurrent layers"
    if not getattr(body, "_supports_attention_backend", False):
        return "attention of its own"
    for rope in rope_settings(body.config):
        if rope.get("rope_type", "default") not in _ROPE_TYPES or "llama_4_scaling_beta" in rope:
            return "rotary embeddings of its own"
    for name, value in body.config.to_dict().items():
        if _may_be_a_length(name, value):
            return f"a setting, {name}, that may change long texts"
    return _unknown_attention(body)


def _may_be_a_length(name: str, value: Any) -> bool:
    if type(value) is not int or value <= _SHORT or name in _KNOWN_WINDOWS:
        return False
    return bool(_LENGTH.search(name)) or not _NOT_A_LENGTH.fullmatch(name)


def _unknown_attention(body: Any) -> str | None:
    """Run a copy that has no weights, and check what each layer asks of attention."""
    calls: list[dict[str, Any]] = []
    config = copy.deepcopy(body.config)
    try:
        with torch.device("meta"), torch.no_grad():
            twin = type(body)._from_config(config, attn_implementation=_TRACING).eval()
            ids = torch.zeros(1, 2, dtype=torch.long)
            twin(input_ids=ids, position_ids=ids, use_cache=False, layout=calls)
    except Exception:  # it reads values on the host, or does not hand our argument down to its layers
        return "layers that cannot run on a flat row of tokens"
    if [call.pop("layer") for call in calls] != list(range(config.num_hidden_layers)):
        return "layers that do not call attention exactly once"
    window, kinds = getattr(config, "sliding_window", None), getattr(config, "layer_types", None)
    for layer, call in enumerate(calls):
        slides = kinds is None or kinds[layer] == "sliding_attention"
        if call.get("sliding_window") != (window if slides else None):
            return "a sliding window that only its mask applies"
        for name, value in call.items():
            if name not in _ATTENTION_ARGUMENTS and (isinstance(value, Tensor) or type(value) in (int, float)):
                return f"attention that takes {name.replace('_', ' ')}"
    return None


def _trace(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, *, layout: list[Any], **arguments: Any
) -> tuple[Tensor, None]:
    unequal = value.shape[-1] if value.shape != key.shape else None
    layout.append({"layer": module.layer_idx, "a mask": attention_mask, "values of another size": unequal, **arguments})
    return value.new_empty(1, query.shape[2], query.shape[1], value.shape[-1]), None


AttentionInterface.register(_TRACING, _trace)
