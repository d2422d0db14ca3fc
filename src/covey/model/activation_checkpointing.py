"""Activation checkpointing. transformers' own works only in training mode, which would turn dropout on."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

from torch import nn
from torch.utils.checkpoint import checkpoint

from covey.model.layers import without_recipes
from covey.model.vision.processors import vision_modules


def repeated_layers(model: nn.Module) -> list[nn.Module]:
    """The blocks that a model is a stack of. Not a vision tower's, which a pass runs any number of times."""
    towers = (tower for module in model.modules() for tower in vision_modules(module).values())
    seeing = {module for tower in towers for module in tower.modules()}
    names = {name for module in model.modules() for name in getattr(module, "_no_split_modules", None) or ()}
    blocks = (module for module in model.modules() if names & {kind.__name__ for kind in type(module).__mro__})
    return [block for block in blocks if block not in seeing]


def recomputing(model: nn.Module) -> AbstractContextManager[None]:
    return recomputing_layers(repeated_layers(model))


@contextmanager
def recomputing_layers(layers: list[nn.Module]) -> Iterator[None]:
    """In a pass made here a layer keeps only its input, and the backward pass runs it again."""
    own = [vars(layer).get("forward") for layer in layers]
    for layer in layers:
        layer.forward = partial(_checkpointed, layer.forward)
    try:
        yield
    finally:
        for layer, forward in zip(layers, own, strict=True):
            del layer.forward
            if forward is not None:
                layer.forward = forward


def _checkpointed(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return checkpoint(
        without_recipes()(partial(forward, **kwargs)), *args, use_reentrant=False, preserve_rng_state=False
    )
