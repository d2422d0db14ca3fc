"""Creates, loads and merges LoRA adapters with PEFT."""

import re
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from covey.errors import InputError, unknown
from covey.model.config import ModelConfig
from covey.model.info import ModelInfo
from covey.model.vision.processors import vision_modules


def add_adapter(model: Any, config: ModelConfig, revision: str | None = None) -> Any:
    """Wrap the model in a new LoRA adapter. `revision` is the base model's, and is saved with the adapter."""
    from peft import LoraConfig, get_peft_model

    alpha: Any = config.lora_alpha or 2 * config.lora_rank
    vision = vision_modules(model)
    frozen = "|".join(rf"{re.escape(name)}\..*" for name in vision) if vision and not config.train_vision else None
    lora = LoraConfig(
        task_type=None if vision else "CAUSAL_LM",  # with none, PEFT records the model's class and loads that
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


def load_adapter(model: Any, model_info: ModelInfo, trainable: bool = False) -> Any:
    """Wrap the model in the saved adapter that `model_info` names, if there is one."""
    if model_info.adapter is None:
        return model
    from peft import PeftModel

    return PeftModel.from_pretrained(
        model, model_info.adapter, revision=model_info.adapter_revision, is_trainable=trainable
    )


def continue_adapter(model: Any, config: ModelConfig, model_info: ModelInfo) -> Any:
    """Load a saved adapter to train it further or, if `lora_rank` is 0, merge it and train all weights."""
    adapted = load_adapter(model, model_info, trainable=True)
    if not config.lora_rank:
        return merge_adapter(adapted).requires_grad_(True)
    rank = getattr(adapted.peft_config["default"], "r", None)
    if rank != config.lora_rank:
        raise InputError(
            f"model.lora_rank: {model_info.adapter} is an adapter of rank {rank}; set that rank to train it further, "
            f"or 0 to merge it and train every weight"
        )
    return adapted


def merge_adapter(adapted: Any) -> Any:
    """Merge the adapter into the base weights, and return the plain transformers model."""
    model = adapted.get_base_model()
    io_layers = model.get_input_embeddings(), model.get_output_embeddings()
    embedding, head = (getattr(layer, "base_layer", layer) for layer in io_layers)
    if (embedding, head) != io_layers and embedding.weight is head.weight:
        # The adapter changes one use of a tied weight, and merging would change both.
        head.weight = torch.nn.Parameter(head.weight.detach().clone())
        model.config.tie_word_embeddings = False
    return adapted.merge_and_unload()
