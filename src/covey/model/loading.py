"""Loads and saves transformers models."""

import copy
import pickle
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from covey.errors import InputError
from covey.model.adapters import add_adapter, continue_adapter
from covey.model.config import ModelConfig
from covey.model.info import ModelInfo
from covey.model.vision.encoder import trained_vision_parameters
from covey.model.vision.processors import vision_modules


def load_model(config: ModelConfig, model_info: ModelInfo, seed: int, as_stored: bool = False) -> Any:
    """Load a model on the CPU, wrapped in a PEFT model if `lora_rank` is set.

    Weights are float32. With `as_stored` they keep their saved type and are memory-mapped, so that the processes on a
    node share them.
    """
    merging = model_info.adapter is not None and not config.lora_rank
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        model = load_full_weights(model_info, as_stored and not merging)
        if model_info.adapter is not None:
            model = continue_adapter(model, config, model_info)
        elif config.lora_rank:
            model = add_adapter(model, config, model_info.revision)
    return _apply_train_vision(model, config)


def load_full_weights(model_info: ModelInfo, as_stored: bool = False) -> Any:
    """Load the base model on the CPU, without any adapter."""
    # Of transformers' kernels, only the eager one applies an attention soft cap.
    capped = getattr(model_info.architecture.get_text_config(), "attn_logit_softcapping", None)
    try:
        return _auto_class(model_info).from_pretrained(
            model_info.base,
            revision=model_info.revision,
            dtype="auto" if as_stored else torch.float32,
            attn_implementation="eager" if capped else None,
            trust_remote_code=False,
        )
    except (OSError, ValueError, ImportError, RuntimeError, SafetensorError) as error:
        raise _unloadable(model_info, error) from None
    except pickle.UnpicklingError:
        raise _unloadable(model_info, ValueError("its weights are a pickle that holds more than tensors")) from None


def empty_model(config: ModelConfig, model_info: ModelInfo) -> Any:
    """Build the model on the meta device, without reading weights. A saved adapter is modelled as a new one."""
    with torch.device("meta"):
        try:
            model = _auto_class(model_info).from_config(
                copy.deepcopy(model_info.architecture), dtype=torch.float32, trust_remote_code=False
            )
        except (ValueError, ImportError, RuntimeError) as error:
            raise _unloadable(model_info, error) from None
        return _apply_train_vision(
            add_adapter(model, config, model_info.revision) if config.lora_rank else model, config
        )


def save_model(model: Any, model_info: ModelInfo, folder: Path) -> None:
    """Save the full weights, or only the adapter of a PEFT model, with the tokenizer and image processor."""
    settings = getattr(model, "generation_config", None)
    if settings is not None and not settings.do_sample:
        try:
            settings.validate(strict=True)
        except ValueError:  # transformers loads, but will not save, sampling settings without `do_sample`
            settings.do_sample = True
    model.save_pretrained(folder)
    model_info.save(folder)


def _apply_train_vision(model: Any, config: ModelConfig) -> Any:
    """Freeze the vision encoder or, with `train_vision`, check that it has trainable weights."""
    causal_lm = model.get_base_model() if hasattr(model, "peft_config") else model
    if not config.train_vision:
        for module in vision_modules(causal_lm).values():
            module.requires_grad_(False)
    elif not trained_vision_parameters(causal_lm):
        raise InputError(
            "model.train_vision: the adapter has no layer in the vision encoder; name some in model.lora_targets, "
            "or, to continue from a saved adapter, set model.lora_rank = 0"
        )
    return model


def _auto_class(model_info: ModelInfo) -> Any:
    return AutoModelForCausalLM if model_info.processor is None else AutoModelForImageTextToText


def _unloadable(model_info: ModelInfo, error: Exception) -> InputError:
    cause = str(error).strip().splitlines()[0]
    return InputError(f"{model_info.key}: {model_info.base} cannot be loaded as a causal language model: {cause}")
