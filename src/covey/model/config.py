"""The `[model]` section."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveFloat

from covey.utils.settings import AbsolutePath, Section, absolute_if_present

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class ModelConfig(Section):
    name: Annotated[str, BeforeValidator(absolute_if_present), Field(min_length=1)] = DEFAULT_MODEL
    """A hub name or folder, of a model or a LoRA adapter. No code is run from it."""
    revision: str | None = None
    """A branch or commit on the hub."""
    device: Annotated[str, Field(pattern=r"^(auto|cpu|mps|cuda(:\d+)?)$")] = "auto"
    """`"cpu"`, `"cuda"`, `"cuda:1"` or `"mps"`. Auto takes CUDA, else MPS, else the CPU."""
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    """Auto is bfloat16 on an Ampere GPU or later, and float32 elsewhere. Frozen weights are held in this type. Trained
    weights, their gradients and the optimiser are always float32, and log-probs are normalised in it."""
    fast_path: bool = True
    """False takes the plain path: padded batches through transformers' own code."""

    lora_rank: NonNegativeInt = 0
    """0 trains every weight. If `name` is an adapter, its own rank trains it further, and 0 merges it."""
    lora_alpha: PositiveFloat | None = None
    """By default twice the rank."""
    lora_targets: Literal["all-linear"] | tuple[str, ...] = "all-linear"
    """The layers that get an adapter, such as `["q_proj", "v_proj"]`."""

    train_vision: bool = False
    """Train a vision-language model's tower and its projection too. Under LoRA they then get adapters."""
    image_processor: dict[str, Any] = Field(default_factory=dict)
    """Settings of its image processor. SmolVLM: `do_image_splitting`, `size`, `max_image_size`. Qwen2.5-VL:
    `min_pixels`, `max_pixels`."""

    chat: Literal["auto"] | bool = "auto"
    """Whether a prompt of plain text goes through the chat template. Under auto it does, unless it starts with a
    special token."""
    chat_template: AbsolutePath | None = None
    """A Jinja file, in place of the model's template."""
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    """Arguments of the template, such as `{ enable_thinking = false }`."""
