"""Loading weights, adding LoRA, and saving the result."""

import copy
import pickle
import re
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.pytorch_utils import Conv1D

from covey.errors import InputError, unknown
from covey.model.config import ModelConfig
from covey.model.info import ModelInfo
from covey.model.vision.encoder import trained_vision_parameters
from covey.model.vision.processors import vision_modules


def load_model(config: ModelConfig, source: ModelInfo, seed: int, as_stored: bool = False) -> Any:
    """A transformers model on the CPU, inside a PEFT model if `lora_rank` is set.

    Its weights are float32, or `as_stored`: they are then mapped from their files, which a node's processes share.
    """
    merging = source.adapter is not None and not config.lora_rank
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        model = load_full_weights(source, as_stored and not merging)
        if source.adapter is not None:
            model = _continue_adapter(model, config, source)
        elif config.lora_rank:
            model = add_adapter(model, config, source.revision)
    return _with_tower_as_set(model, config)


def _with_tower_as_set(model: Any, config: ModelConfig) -> Any:
    causal_lm = model.get_base_model() if hasattr(model, "peft_config") else model
    if not config.train_vision:
        for module in vision_modules(causal_lm).values():
            module.requires_grad_(False)
    elif not trained_vision_parameters(causal_lm):
        raise InputError(
            "model.train_vision: the adapter has no layer in the vision tower; name some in model.lora_targets, "
            "or, to go on from a saved adapter, set model.lora_rank = 0"
        )
    return model


def _kind(source: ModelInfo) -> Any:
    return AutoModelForCausalLM if source.processor is None else AutoModelForImageTextToText


def load_full_weights(source: ModelInfo, as_stored: bool = False) -> Any:
    """Without the source's adapter, on the CPU."""
    # Of transformers' kernels, only the eager one applies an attention soft cap.
    capped = getattr(source.architecture.get_text_config(), "attn_logit_softcapping", None)
    try:
        return _kind(source).from_pretrained(
            source.base,
            revision=source.revision,
            dtype="auto" if as_stored else torch.float32,
            attn_implementation="eager" if capped else None,
            trust_remote_code=False,
        )
    except (OSError, ValueError, ImportError, RuntimeError, SafetensorError) as error:
        raise _unloadable(source, error) from None
    except pickle.UnpicklingError:
        raise _unloadable(source, ValueError("its weights are a pickle that holds more than tensors")) from None


def load_adapter(model: Any, source: ModelInfo, trainable: bool = False) -> Any:
    if source.adapter is None:
        return model
    from peft import PeftModel

    return PeftModel.from_pretrained(model, source.adapter, revision=source.adapter_revision, is_trainable=trainable)


def empty_model(config: ModelConfig, source: ModelInfo) -> Any:
    """The model's shapes, on the meta device. No weights are read. A saved adapter is taken to be like a new one."""
    with torch.device("meta"):
        try:
            model = _kind(source).from_config(
                copy.deepcopy(source.architecture), dtype=torch.float32, trust_remote_code=False
            )
        except (ValueError, ImportError, RuntimeError) as error:
            raise _unloadable(source, error) from None
        return _with_tower_as_set(add_adapter(model, config, source.revision) if config.lora_rank else model, config)


def _unloadable(source: ModelInfo, error: Exception) -> InputError:
    cause = str(error).strip().splitlines()[0]
    return InputError(f"{source.key}: {source.base} cannot be loaded as a causal language model: {cause}")


def save_model(model: Any, source: ModelInfo, folder: Path) -> None:
    """Full weights, or only the adapter of a PEFT model."""
    settings = getattr(model, "generation_config", None)
    if settings is not None and not settings.do_sample:
        try:
            settings.validate(strict=True)
        except ValueError:  # transformers loads, but will not save, sampling settings without `do_sample`
            settings.do_sample = True
    model.save_pretrained(folder)
    source.save(folder)


def merge_adapter(adapted: Any) -> Any:
    """The transformers model, with the adapter added to its weights."""
    model = adapted.get_base_model()
    ends = model.get_input_embeddings(), model.get_output_embeddings()
    embedding, head = (getattr(layer, "base_layer", layer) for layer in ends)
    if (embedding, head) != ends and embedding.weight is head.weight:
        # The adapter changes one use of a tied weight, and merging would change both.
        head.weight = torch.nn.Parameter(head.weight.detach().clone())
        model.config.tie_word_embeddings = False
    return adapted.merge_and_unload()


def add_adapter(model: Any, config: ModelConfig, revision: str | None = None) -> Any:
    from peft import LoraConfig, get_peft_model

    alpha: Any = config.lora_alpha or 2 * config.lora_rank
    tower = vision_modules(model)
    frozen = "|".join(rf"{re.escape(name)}\..*" for name in tower) if tower and not config.train_vision else None
    lora = LoraConfig(
        task_type=None if tower else "CAUSAL_LM",  # with none, PEFT records the model's class and loads that
        exclude_modules=frozen,
        r=config.lora_rank,
        lora_alpha=alpha,
        target_modules=config.lora_targets if config.lora_targets == "all-linear" else list(config.lora_targets),
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in model.modules()),
    )
    kinds = torch.nn.Linear | torch.nn.Embedding | Conv1D
    layers = [name for name, module in model.named_modules() if isinstance(module, kinds)]
    layers = [name for name in layers if not (frozen and re.fullmatch(frozen, name))]
    for target in () if config.lora_targets == "all-linear" else config.lora_targets:
        if not any(f".{name}".endswith(f".{target}") for name in layers):
            known = {name.split(".")[-1] for name in layers}
            raise InputError(f"model.lora_targets: {unknown('linear or embedding layer', target, known)}")
    return get_peft_model(model, lora, revision=revision)


def _continue_adapter(model: Any, config: ModelConfig, source: ModelInfo) -> Any:
    """With `lora_rank` set the adapter itself is trained further. Without, it is merged and every weight is."""
    adapted = load_adapter(model, source, trainable=True)
    if not config.lora_rank:
        return merge_adapter(adapted).requires_grad_(True)
    rank = getattr(adapted.peft_config["default"], "r", None)
    if rank != config.lora_rank:
        raise InputError(
            f"model.lora_rank: {source.adapter} is an adapter of rank {rank}; set that rank to train it further, "
            f"or 0 to merge it and train every weight"
        )
    return adapted
