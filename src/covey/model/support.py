"""Decides whether a model can use the fast path, and builds its policy."""

from collections.abc import Callable
from typing import Any

import torch

from covey.model.carried import stored_types
from covey.model.config import ModelConfig
from covey.model.coverage import why_not_fast
from covey.model.info import ModelInfo
from covey.model.loading import load_model
from covey.model.placement import Placement, placement_for
from covey.model.policy import FastPolicy, Policy
from covey.model.vision.processors import Processor

Objection = Callable[[Policy], str | None]
"""Given a plain policy, which it must not change, returns the reason to keep it off the fast path, or None."""


def as_policy(
    model: Any, fast_path: bool, placement: Placement | None = None, processor: Processor | None = None
) -> tuple[Policy, str | None]:
    """Wrap a model as a policy. Also returns the reason for using the plain path, if the fast one was requested."""
    plain = Policy(model, placement, processor)
    reason = why_not_fast(plain) if fast_path else None
    return (FastPolicy(model, placement, processor) if fast_path and reason is None else plain), reason


def open_policy(
    config: ModelConfig,
    model_info: ModelInfo,
    seed: int,
    trained: bool = True,
    staged: bool = False,
    objection: Objection = why_not_fast,
) -> tuple[Policy, str | None]:
    """Load a model and wrap it as `as_policy` does.

    A `staged` one stays on the CPU until FSDP shards it. It keeps its checkpoint's type until then, so that the ranks
    of a node share one memory-mapped copy.
    """
    placement = placement_for(config, model_info.architecture)
    if placement.device.type == "cuda":
        torch.cuda.set_device(placement.device)
    model = load_model(config, model_info, seed, as_stored=placement.low_precision or staged)
    if staged and not placement.low_precision and not _widens_exactly(model, model_info):
        model = load_model(config, model_info, seed)
    if not trained:
        model.requires_grad_(False)
    if not staged:
        placement.move_to_device(model)
    policy = Policy(model, placement, model_info.processor)
    policy.staged = staged
    reason = objection(policy) if config.fast_path else None
    if config.fast_path and reason is None:
        policy = FastPolicy(model, placement, model_info.processor)
        policy.staged = staged
    if config.lora_targets == "all-linear":  # as in every run of format 1, whose critics must resume
        policy.default_targets = "all-linear"
    return policy, reason


def _widens_exactly(model: Any, model_info: ModelInfo) -> bool:
    """Return whether casting a model that was loaded as stored gives what loading it in float32 would."""
    if model.dtype == torch.float32:
        return True
    rounded = any(buffer.is_floating_point() and buffer.itemsize < 4 for buffer in model.buffers())
    return not rounded and model_info.adapter is None and stored_types(model_info) == {model.dtype}
