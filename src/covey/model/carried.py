"""Carries a checkpoint's unused weights past training and into the saved model.

These are the towers of a multimodal model that gets only text, and the weights that transformers skips on loading, such
as Qwen3.5's multi-token prediction layers. They lie outside the model's modules, so no device, optimiser or copy of the
model holds them. Where possible they are memory-mapped from the checkpoint, and are not read until they are saved.
"""

import json
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, Self

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, cached_file

from covey.model.info import ModelInfo

STALE_BUFFERS = re.compile(r"(attn|attention)\.(bias|masked_bias|causal_mask)$|inv_freq$")
"""Masks and frequencies that older versions of transformers saved, and that it now computes."""


class _Carried(dict[str, Tensor]):
    """Tensors by their keys in the checkpoint. Copies of a model share them."""

    def __deepcopy__(self, _: Any) -> Self:
        return self


def carry_skipped(causal_lm: Any, model_info: ModelInfo) -> None:
    """Carry the checkpoint's weights that the model's class is declared to skip."""
    patterns = {
        each for part in causal_lm.modules() for each in getattr(part, "_keys_to_ignore_on_load_unexpected", None) or ()
    }
    if patterns:
        skipped = re.compile("|".join(patterns))
        _carried(causal_lm).update(
            _stored(model_info, lambda key: bool(skipped.search(key)) and not STALE_BUFFERS.search(key))
        )


def set_aside(causal_lm: Any, names: Iterable[str], unchanged_from: ModelInfo | None) -> None:
    """Take these modules out of the model, and carry their weights.

    If the weights are `unchanged_from` a checkpoint, its files stand in for them and their memory is freed.
    """
    from transformers.core_model_loading import revert_weight_conversion

    for name in names:
        weights = revert_weight_conversion(causal_lm, causal_lm.get_submodule(name).state_dict(prefix=f"{name}."))
        stored = _stored(unchanged_from, weights.__contains__) if unchanged_from else {}
        _carried(causal_lm).update(weights | stored)
        owner, _, attribute = name.rpartition(".")
        setattr(causal_lm.get_submodule(owner), attribute, None)


def save_carried(causal_lm: Any, folder: Path) -> None:
    """Add the carried weights, as one more shard, to the model that `save_pretrained` wrote to `folder`."""
    if not _carried(causal_lm):
        return
    single, index_file = folder / SAFE_WEIGHTS_NAME, folder / SAFE_WEIGHTS_INDEX_NAME
    if single.exists():
        with safe_open(single, "pt") as file:
            index: dict[str, Any] = {
                "metadata": {},
                "weight_map": dict.fromkeys(file.keys(), "model-00001.safetensors"),
            }
    else:
        index = json.loads(index_file.read_text(encoding="utf-8"))
    # A checkpoint may have left out the prefix that `save_pretrained` writes.
    written = {form for key in index["weight_map"] for form in (key, key.partition(".")[2])}
    rest = {key: tensor.contiguous() for key, tensor in _carried(causal_lm).items() if key not in written}
    if not rest:
        return
    if single.exists():  # transformers would read it and ignore the index
        single.rename(folder / "model-00001.safetensors")
    save_file(rest, shard := folder / "model-carried.safetensors", {"format": "pt"})
    index["weight_map"] |= dict.fromkeys(rest, shard.name)
    index["metadata"]["total_size"] = sum((folder / name).stat().st_size for name in set(index["weight_map"].values()))
    index_file.write_text(json.dumps(index, indent=2, sort_keys=True) + "\n", encoding="utf-8")


def stored_types(model_info: ModelInfo) -> set[torch.dtype]:
    """Return the floating-point types in a checkpoint's files, without reading its weights."""
    return {tensor.dtype for tensor in _stored(model_info, lambda _: True).values() if tensor.is_floating_point()}


def _carried(causal_lm: Any) -> _Carried:
    return vars(causal_lm).setdefault("_carried", _Carried())


def _stored(model_info: ModelInfo, wanted: Callable[[str], bool]) -> dict[str, Tensor]:
    """Memory-map the wanted keys of a checkpoint. One that is not in safetensors gives none."""

    def path_of(name: str) -> Any:
        return cached_file(
            model_info.base,
            name,
            revision=model_info.revision,
            local_files_only=True,
            _raise_exceptions_for_missing_entries=False,
            _raise_exceptions_for_connection_errors=False,
        )

    names = {SAFE_WEIGHTS_NAME}
    if not path_of(SAFE_WEIGHTS_NAME) and (index := path_of(SAFE_WEIGHTS_INDEX_NAME)):
        names = set(json.loads(Path(index).read_text(encoding="utf-8"))["weight_map"].values())
    found: dict[str, Tensor] = {}
    for path in filter(None, map(path_of, sorted(names))):
        with safe_open(path, "pt") as file:
            found |= {key: file.get_tensor(key) for key in filter(wanted, file.keys())}
    return found
