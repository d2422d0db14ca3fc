"""Rotary embeddings that depend on a row's own length, and never on the other rows of its batch.

transformers picks LongRoPE's factors, and dynamic scaling's base, from the longest row in the batch. Here each token is
predicted as it would be from its own context alone, which is also what `generate` does with a single row.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

_LENGTHS: ContextVar[Tensor | None] = ContextVar("lengths", default=None)


def rope_settings(config: Any) -> list[dict[str, Any]]:
    """Return a model's RoPE parameters. Some models have one table per type of layer."""
    rope = getattr(config.get_text_config(), "rope_parameters", None) or {}
    return [each for each in rope.values() if isinstance(each, dict)] or [rope]


def rope_switch(config: Any) -> int | None:
    """Return the longest context that LongRoPE gives its short factors, or None for any other model.

    A longer context has other keys from its first token on, so it shares no prefix with a shorter one.
    """
    long = (each for each in rope_settings(config) if each.get("rope_type") == "longrope")
    return min((each["original_max_position_embeddings"] for each in long), default=None)


def is_shifted_by_padding(config: Any) -> bool:
    """Return whether the model scales attention by a token's index in the padded row, as Llama 4 does."""
    return bool(getattr(config.get_text_config(), "attn_temperature_tuning", False))


@contextmanager
def context_lengths(lengths: Tensor | None) -> Iterator[None]:
    """Say how long the context of each token is, for the passes within the block. It broadcasts to `position_ids`."""
    token = _LENGTHS.set(lengths)
    try:
        yield
    finally:
        _LENGTHS.reset(token)


def use_rowwise_rope(model: Any) -> None:
    """Make the model's rotary embeddings follow `context_lengths`."""
    switch = rope_switch(model.config)
    for module in model.modules():
        kind = getattr(module, "rope_type", None)
        if kind is None:
            continue
        module.rope_type = {key: _fixed(each) for key, each in kind.items()} if isinstance(kind, dict) else _fixed(kind)
        if switch is not None:
            module.forward = partial(_short_or_long, module, switch)


def _fixed(rope_type: str) -> str:
    """Dynamic scaling starts only past the context length, which no row reaches. Until then it is the default kind."""
    return "default" if rope_type == "dynamic" else rope_type


def _short_or_long(
    module: nn.Module, switch: int, x: Tensor, position_ids: Tensor, *args: Any, **kwargs: Any
) -> tuple[Tensor, ...]:
    forward: Callable[..., tuple[Tensor, ...]] = partial(type(module).forward, module, x)
    if (lengths := _LENGTHS.get()) is None:
        return forward(position_ids, *args, **kwargs)
    # The module goes by the largest position, so it is shown none past the switch, and then one more that is.
    short = forward(position_ids.clamp(max=switch - 1), *args, **kwargs)
    long = forward(nn.functional.pad(position_ids, (0, 1), value=switch), *args, **kwargs)
    is_long = (lengths > switch)[..., None]
    return tuple(torch.where(is_long, far[:, :-1], near) for far, near in zip(long, short, strict=True))
