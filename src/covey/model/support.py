"""Decides whether a model can use the fast path, and builds its policy."""

from typing import Any

import torch
from torch import nn

from covey.model.config import ModelConfig
from covey.model.families import UNLISTED, family_of
from covey.model.info import ModelInfo
from covey.model.loading import load_model
from covey.model.placement import Placement, placement_for
from covey.model.policy import FastPolicy, Policy
from covey.model.vision.processors import Processor


def why_not_fast(plain: Policy) -> str | None:
    """Return the reason that the fast path would not be exact for this model, or None."""
    causal_lm = plain.causal_lm
    config, family = causal_lm.config.get_text_config(), family_of(causal_lm.config)
    if family is UNLISTED or not family.fast:
        return f"it does not cover the {config.model_type} architecture"
    rope = getattr(config, "rope_parameters", None) or {}
    ropes = [rope, *(value for value in rope.values() if isinstance(value, dict))]
    if any(each.get("rope_type") in ("dynamic", "longrope") for each in ropes):
        return "this model's rotary embeddings change with the length of the batch"
    if getattr(config, "use_bidirectional_attention", False) or not getattr(config, "is_causal", True):
        return "this model's attention is not causal"
    if plain.vision_encoder is not None and plain.vision_encoder.bidirectional:
        return "the tokens of this model's images attend to each other in both directions"
    if type(causal_lm.get_output_embeddings()) is not nn.Linear:
        return "the output layer is adapted or quantised"
    return None


def as_policy(
    model: Any, fast_path: bool, placement: Placement | None = None, processor: Processor | None = None
) -> tuple[Policy, str | None]:
    """Wrap a model as a policy. Also returns the reason for using the plain path, if the fast one was requested."""
    plain = Policy(model, placement, processor)
    reason = why_not_fast(plain) if fast_path else None
    return (FastPolicy(model, placement, processor) if fast_path and reason is None else plain), reason


def open_policy(
    config: ModelConfig, model_info: ModelInfo, seed: int, trained: bool = True, staged: bool = False
) -> tuple[Policy, str | None]:
    """Load a model and wrap it with `as_policy`. A `staged` one stays on the CPU until FSDP shards it."""
    placement = placement_for(config)
    if placement.device.type == "cuda":
        torch.cuda.set_device(placement.device)
    model = load_model(config, model_info, seed, as_stored=placement.low_precision)
    if not trained:
        model.requires_grad_(False)
    if not staged:
        placement.move_to_device(model)
    policy, reason = as_policy(model, config.fast_path, placement, model_info.processor)
    policy.staged = staged
    return policy, reason
