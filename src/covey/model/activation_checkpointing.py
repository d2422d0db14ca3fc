"""Activation checkpointing in eval mode. transformers' version needs training mode, which would enable dropout."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import copy_context
from functools import partial
from typing import Any

from torch import nn
from torch.utils.checkpoint import checkpoint

from covey.model.layers import without_recipes
from covey.model.vision.towers import towers


def repeated_layers(model: nn.Module) -> list[nn.Module]:
    """Return the model's transformer blocks, except a vision encoder's, which run once per image."""
    encoders = (encoder for module in model.modules() for encoder in towers(module).values())
    vision = {module for encoder in encoders for module in encoder.modules()}
    names = {name for module in model.modules() for name in getattr(module, "_no_split_modules", None) or ()}
    blocks = (module for module in model.modules() if names & {kind.__name__ for kind in type(module).__mro__})
    return [block for block in blocks if block not in vision]


def recomputing(model: nn.Module) -> AbstractContextManager[None]:
    """Return a context in which the model's transformer blocks use activation checkpointing."""
    return recomputing_layers(repeated_layers(model))


@contextmanager
def recomputing_layers(layers: list[nn.Module]) -> Iterator[None]:
    """Checkpoint these layers within the block: each keeps only its input, and reruns in the backward pass."""
    overrides = [vars(layer).get("forward") for layer in layers]
    for layer in layers:
        layer.forward = partial(_checkpointed, layer.forward)
    try:
        yield
    finally:
        for layer, forward in zip(layers, overrides, strict=True):
            del layer.forward
            if forward is not None:
                layer.forward = forward


def _checkpointed(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    # The backward pass reruns the layer in the same context, so that it replays the same routing.
    rerun = partial(copy_context().run, without_recipes()(forward), **kwargs)
    return checkpoint(rerun, *args, use_reentrant=False, preserve_rng_state=False)
