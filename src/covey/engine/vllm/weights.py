"""Exports a policy's weights in the formats that vLLM loads.

The iterators gather sharded weights, so every rank must consume them to the end.
"""

import json
import re
from collections.abc import Iterable, Iterator
from itertools import chain, groupby
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from covey.model.policy import Policy

NamedWeights = Iterator[tuple[str, Tensor]]

SHARD_BYTES = 2**30  # the most held in memory while writing, unless a single weight is larger


def has_adapter(policy: Policy) -> bool:
    return policy.causal_lm is not policy.model


def adapts_fused_experts(policy: Policy) -> bool:
    return has_adapter(policy) and bool(getattr(policy.model.peft_config["default"], "target_parameters", None))


def full_weights(policy: Policy, dtype: torch.dtype) -> NamedWeights:
    """Yield the non-adapter weights with their checkpoint names and layout, holding one layer at a time."""
    from transformers.core_model_loading import revert_weight_conversion

    model = policy.causal_lm
    weights = chain(() if has_adapter(policy) else policy.whole_weights(), _untrained(model))
    for _, layer in groupby(weights, lambda named: _layer_of(named[0])):
        cast = {name: _cast(weight, dtype) for name, weight in layer}
        yield from revert_weight_conversion(model, cast).items()


def adapter_weights(policy: Policy, dtype: torch.dtype) -> NamedWeights:
    """Yield the adapter's weights with the names that PEFT saves."""
    return ((name.replace(".default", ""), _cast(weight, dtype)) for name, weight in policy.whole_weights())


def drain(weights: Iterable[object]) -> None:
    """Consume the rest of an iterator, so that this rank takes part in every gather."""
    for _ in weights:
        pass


def write_full(weights: NamedWeights, folder: Path) -> None:
    """Write weights as a sharded safetensors checkpoint."""
    folder.mkdir()
    files: dict[str, str] = {}
    for number, shard in enumerate(_shards(weights)):
        _save(shard, file := folder / f"model-{number:05}.safetensors")
        files |= dict.fromkeys(shard, file.name)
        shard.clear()
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))


def write_adapter(weights: NamedWeights, policy: Policy, folder: Path) -> None:
    """Write adapter weights as a PEFT adapter folder."""
    gathered = {name: weight.cpu().contiguous() for name, weight in weights}
    folder.mkdir()
    _save(gathered, folder / "adapter_model.safetensors")
    policy.model.peft_config["default"].save_pretrained(folder)


def _untrained(model: Any) -> NamedWeights:
    """Yield the frozen weights (tied ones once) and the persistent buffers."""
    saved = model.state_dict().keys()
    for name, tensor in chain(model.named_parameters(), model.named_buffers()):
        if name in saved and not tensor.requires_grad:
            yield name.replace(".base_layer", ""), tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def _layer_of(name: str) -> str:
    """Return a weight's numbered layer. Weights that a checkpoint fuses or splits always share one."""
    return match[0] if (match := re.match(r".*?\.\d+\.", name)) else name


def _cast(weight: Tensor, dtype: torch.dtype) -> Tensor:
    return weight.detach().to(dtype if weight.is_floating_point() else weight.dtype)


def _shards(weights: NamedWeights) -> Iterator[dict[str, Tensor]]:
    shard: dict[str, Tensor] = {}
    size = 0
    for name, weight in weights:
        if shard and size + weight.nbytes > SHARD_BYTES:
            yield shard
            shard, size = {}, 0
        # A copy, since safetensors refuses the views that splitting a weight gives.
        shard[name] = weight.to("cpu", memory_format=torch.contiguous_format, copy=True).contiguous()
        size += weight.nbytes
    yield shard


def _save(tensors: dict[str, Tensor], file: Path) -> None:
    try:
        save_file(tensors, file, {"format": "pt"})
    except SafetensorError as error:  # as it reports a full disk
        raise OSError(str(error)) from None
    file.chmod(file.parent.stat().st_mode & 0o666)  # safetensors writes 0600; the server may run as another user
