"""Tiny random vision-language models, and what plain transformers makes of a prompt with pictures."""

import json
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from unittest import mock

import numpy as np
import tiny
import torch
import transformers
from peft import get_peft_model
from PIL import Image
from transformers.models.auto.processing_auto import PROCESSOR_MAPPING_NAMES

from covey import Problem
from covey.chat_format.renderer import ChatRenderer
from covey.data.images import EncodedImage
from covey.model.config import ModelConfig
from covey.model.info import read_model_info
from covey.model.support import open_policy

_TILED = ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"]
_GRIDDED = ["<|image_pad|>", "<|vision_start|>", "<|vision_end|>", "<|video_pad|>"]
_GEMMA = {"image_token": "<image_soft_token>", "boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"}
_AUDIO = ("audio_token", "boa_token", "eoa_token")
IMAGE = len(tiny.PIECES)

# Like SmolVLM's first one, it writes nothing of a message whose content is a string.
_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role[0] }}:{% for part in m.content %}"
    "{% if part.type == 'image' %}MARK{% elif part.type == 'text' %}{{ part.text }}{% endif %}"
    "{% endfor %}<end>{% endfor %}{% if add_generation_prompt %}a:{% endif %}"
)
_TEXT = tiny.FAST["llama"] | {"vocab_size": IMAGE + 4, "max_position_embeddings": 512, "tie_word_embeddings": False}
_TEXT |= {"bos_token_id": tiny.BOS, "eos_token_id": tiny.EOS, "pad_token_id": None}
_TOWER = {"hidden_size": 16, "intermediate_size": 24, "patch_size": 4, "initializer_range": 0.2}


def _qwen3(family):
    rope = {"rope_type": "default", "rope_theta": 30.0, "mrope_section": [2, 1, 1], "partial_rotary_factor": 1.0}
    text = _TEXT | {"rope_parameters": rope}
    tower = {"depth": 2, "num_heads": 2, "out_hidden_size": 32, "num_position_embeddings": 16}
    if family.startswith("qwen3_5"):
        text |= {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2}
        text |= {"linear_num_value_heads": 4, "linear_key_head_dim": 8, "linear_value_head_dim": 8}
    else:
        tower["deepstack_visual_indexes"] = [0, 1]
    if family.endswith("moe"):
        text |= {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 12}
    if family == "qwen3_5_moe":
        text["shared_expert_intermediate_size"] = 12
    ids = {"vision_start_token_id": IMAGE + 1, "vision_end_token_id": IMAGE + 2, "video_token_id": IMAGE + 3}
    return {"text_config": text, "vision_config": _TOWER | tower, **ids}


def _gemma(family):
    text = _TEXT | {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"], "pad_token_id": 3}
    tower = _TOWER | {"num_hidden_layers": 1, "num_attention_heads": 2}
    if family == "gemma3":
        ids = {"boi_token_index": IMAGE + 1, "eoi_token_index": IMAGE + 2, "mm_tokens_per_image": 4}
        return {"text_config": text, "vision_config": tower | {"image_size": 16}, **ids}
    text |= {"global_head_dim": 16, "hidden_size_per_layer_input": 4, "vocab_size_per_layer_input": IMAGE + 4}
    text |= {"use_bidirectional_attention": "vision"} if family == "gemma4_bidirectional" else {}
    tower |= {"num_key_value_heads": 2, "head_dim": 8, "pooling_kernel_size": 2, "position_embedding_size": 300}
    ids = {
        "boi_token_id": IMAGE + 1,
        "eoi_token_id": IMAGE + 2,
        "video_token_id": IMAGE + 3,
        "audio_token_id": IMAGE + 3,
    }
    return {"text_config": text, "vision_config": tower, **ids}


def _architecture(family):
    if family.startswith("qwen3"):
        parts = _qwen3(family)
    elif family.startswith("gemma"):
        family, parts = family.removesuffix("_bidirectional"), _gemma(family)
    elif family == "mistral3":
        tower = {"model_type": "pixtral", "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 16}
        parts = {"text_config": _TEXT | {"model_type": "mistral"}, "vision_config": _TOWER | tower}
    elif family == "qwen2_5_vl":
        rope = {"rope_type": "default", "rope_theta": 30.0, "mrope_section": [1, 2, 1]}
        # A window goes by a token's place, which after an image is not its rotary position.
        layers = {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}
        tower = {"depth": 2, "num_heads": 2, "out_hidden_size": 32, "window_size": 16, "fullatt_block_indexes": [1]}
        ids = {"vision_start_token_id": IMAGE + 1, "vision_end_token_id": IMAGE + 2, "video_token_id": IMAGE + 3}
        parts = {"text_config": _TEXT | layers | {"rope_parameters": rope}, "vision_config": _TOWER | tower, **ids}
    else:
        tower = {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 16}
        parts = {"text_config": _TEXT | {"model_type": "llama"}, "vision_config": _TOWER | tower, "scale_factor": 2}
        parts["pad_token_id"] = None
    return transformers.AutoConfig.for_model(family, image_token_id=IMAGE, **parts)


def save(folder, family):
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(_architecture(family))
    for weight in model.parameters():
        if weight.dim() == 1 or not weight.any():
            weight.data += 0.1 * torch.randn_like(weight)
    model.generation_config.update(eos_token_id=[tiny.EOS, tiny.END])
    model.save_pretrained(folder)
    tokenizer = tiny.tokenizer(chat=False)
    if family.startswith("gemma"):
        tokenizer.add_tokens([*_GEMMA.values(), "<|video|>"], special_tokens=True)
        tokenizer._set_model_specific_special_tokens(_GEMMA | dict.fromkeys(_AUDIO, "<|video|>"))
        if family == "gemma3":
            images, written = (
                transformers.Gemma3ImageProcessorPil(size={"height": 16, "width": 16}),
                _GEMMA["boi_token"],
            )
            Path(folder, "processor_config.json").write_text(json.dumps({"image_seq_length": 4}))
        else:
            images = transformers.Gemma4ImageProcessorPil(patch_size=4, pooling_kernel_size=2, max_soft_tokens=70)
            written = _GEMMA["image_token"]
    elif family.startswith("qwen"):
        tokenizer.add_tokens(_GRIDDED, special_tokens=True)
        images = transformers.Qwen2VLImageProcessorPil(patch_size=4, min_pixels=64, max_pixels=1024)
        written = "<|vision_start|><|image_pad|><|vision_end|>"
    else:
        tokenizer.add_tokens(_TILED, special_tokens=True)
        kind = transformers.SmolVLMImageProcessorPil if family == "smolvlm" else transformers.Idefics3ImageProcessorPil
        images, written = kind(size={"longest_edge": 32}, max_image_size={"longest_edge": 16}), "<image>"
        Path(folder, "processor_config.json").write_text(json.dumps({"image_seq_len": 4}))
    tokenizer.save_pretrained(folder)
    images.save_pretrained(folder)
    Path(folder, "chat_template.json").write_text(json.dumps({"chat_template": _TEMPLATE.replace("MARK", written)}))
    return str(folder)


def random_image(seed, width=24, height=16):
    return EncodedImage.of(Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)))


def problem(*content):
    """Of one message, from its texts and pictures."""
    parts = [{"type": "text", "text": each} if isinstance(each, str) else {"type": "image"} for each in content]
    images = tuple(each for each in content if not isinstance(each, str))
    return Problem(id="a problem", prompt=[{"role": "user", "content": parts}], images=images)


def problems():
    """The same ids with another image, one image after different texts, several images, and none."""
    first, second, tall = random_image(0), random_image(1), random_image(2, 16, 40)
    contents = [(first, "what is it"), (second, "what is it"), ("and", first), (first, tall, "or", first), ("1+1=",)]
    return [problem(*content) for content in contents]


def reader(folder, **settings):
    source = read_model_info(config := ModelConfig(name=folder, **settings))
    return source, ChatRenderer(config, source)


def opened(folder, **settings):
    """A policy and its renderer. An adapter is moved off zero."""
    source, renderer = reader(folder, **settings)
    policy, _ = open_policy(ModelConfig(name=folder, **settings), source, seed=0)
    generator = torch.Generator().manual_seed(0)
    for name, weight in policy.trained().items():
        if "lora_B" in name:
            weight.data.normal_(0, 0.1, generator=generator)
    return policy, renderer


@contextmanager
def counted_encodings():
    """A list that grows with each run of any vision tower."""
    runs = []

    def count(module, _):
        if type(module).__name__.endswith(("VisionTransformer", "VisionTransformerPretrainedModel")):
            runs.append(module)

    with torch.nn.modules.module.register_module_forward_pre_hook(count):
        yield runs


def twin_of(policy, folder):
    """In plain transformers and PEFT, training the same weights."""
    model = load(folder)
    if hasattr(policy.model, "peft_config"):
        model = get_peft_model(model, policy.model.peft_config["default"])
    model.load_state_dict(policy.model.state_dict())
    for name, weight in model.named_parameters():
        weight.requires_grad_(name in policy.trained())
    return model


def load(folder):
    return transformers.AutoModelForImageTextToText.from_pretrained(folder, attn_implementation="eager").eval()


@cache
def processor(folder, family=None):
    """Transformers' own. Most are made without their video processors, which need torchvision."""
    family = family or transformers.AutoConfig.from_pretrained(folder).model_type
    if family == "idefics3":
        return transformers.AutoProcessor.from_pretrained(folder)
    kind = getattr(transformers, PROCESSOR_MAPPING_NAMES[family])
    parts = {
        "image_processor": transformers.AutoImageProcessor.from_pretrained(folder, backend="pil"),
        "tokenizer": transformers.AutoTokenizer.from_pretrained(folder),
    }
    settings, _ = kind.get_processor_dict(folder)
    settings.pop("processor_class", None)
    with (
        mock.patch.object(kind, "check_argument_for_proper_class"),
        mock.patch("transformers.models.smolvlm.processing_smolvlm.num2words", str),
    ):
        unused = [name for name in ("video_processor", "feature_extractor") if name in kind.get_attributes()]
        return kind(**settings | parts, **dict.fromkeys(unused))


def inputs(processor, problem):
    text = processor.tokenizer.apply_chat_template(
        problem.prompt, chat_template=processor.chat_template, add_generation_prompt=True, tokenize=False
    )
    images = [[each.open() for each in problem.images]] if problem.images else None
    return dict(processor(text=[text], images=images, add_special_tokens=False, return_tensors="pt"))


def logprobs(model, inputs, response_ids, vocabulary=None):
    """The oracle: one sequence through the whole model's own forward."""
    response, whole = torch.tensor([response_ids]), dict(inputs)
    fed = response[:, :-1]
    more = {
        "input_ids": fed,
        "attention_mask": torch.ones_like(fed),
        "mm_token_type_ids": 0 * fed,
        "token_type_ids": 0 * fed,
    }
    whole |= {name: torch.cat([inputs[name], more[name]], 1) for name in more if name in inputs}
    logits = model(**whole).logits[0, inputs["input_ids"].shape[1] - 1 :, :vocabulary]
    return logits.log_softmax(-1).gather(1, response.T)[:, 0]
