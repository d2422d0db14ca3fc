"""The `[train]` and `[critic]` sections."""

import math
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from covey.utils.settings import AbsolutePath, Section

Decay = Annotated[float, Field(ge=0, lt=1)]
OptimizerName = Literal["adamw", "sgd"]

WEIGHTS, CRITIC = "weights", "critic"  # the stems of the policy's and the critic's files in a checkpoint


def tensor_files(checkpoint: Path, stem: str) -> list[Path]:
    """One file, or one for each rank that wrote the checkpoint, in order."""
    return sorted(checkpoint.glob(f"{stem}.safetensors")) or sorted(
        checkpoint.glob(f"{stem}.?????-of-?????.safetensors")
    )


class TrainConfig(Section):
    steps: PositiveInt = 100
    """Sampled batches."""
    updates: PositiveInt = 1
    """A batch's groups are shared among this many optimiser steps."""
    epochs: PositiveInt = 1
    """Passes over each batch."""

    learning_rate: NonNegativeFloat = 1e-5
    """The default suits a small model. Papers on larger ones use about 1e-6."""
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    """Linear and cosine fall towards 0."""
    warmup_steps: NonNegativeInt = 0
    """Over these first steps the rate rises to `learning_rate`."""

    optimizer: OptimizerName = "adamw"
    """SGD has no momentum."""
    adam_betas: tuple[Decay, Decay] = (0.9, 0.999)
    """AdamW's two decay rates."""
    adam_eps: PositiveFloat = 1e-8
    """Added to AdamW's divisor."""
    weight_decay: NonNegativeFloat = 0.0
    """Biases and norms are not decayed."""
    max_grad_norm: NonNegativeFloat = 1.0
    """0 turns clipping off."""

    micro_batch_tokens: Literal["auto"] | PositiveInt = "auto"
    """Tokens in one forward pass. It changes memory and speed, and the gradient only by rounding. Auto fits the memory
    there is, and backs off if that runs out. One response is never split."""
    activation_checkpointing: Literal["auto"] | bool = "auto"
    """Keep only each layer's input, and compute the layer again for its gradient. Auto does so only for a response that
    would not fit otherwise, as smaller passes are cheaper."""
    save_every: NonNegativeInt = 20
    """Steps between checkpoints. The last step is always saved, and 0 saves no others."""
    keep_checkpoints: PositiveInt = 2
    """Older ones are deleted."""

    def learning_rate_at(self, step: int) -> float:
        """Steps count from 1. None has a rate of 0: warm-up starts above it, and decay would reach it a step late."""
        if step <= self.warmup_steps:
            return self.learning_rate * step / self.warmup_steps
        done = (step - 1 - self.warmup_steps) / (self.steps - self.warmup_steps)
        factors = {"constant": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
        return self.learning_rate * factors[self.schedule]


class CriticConfig(Section):
    learning_rate: NonNegativeFloat | None = None
    """By default the policy's. The schedule, clipping, weight decay, `updates` and `epochs` are always the policy's."""
    optimizer: OptimizerName | None = None
    """By default the policy's."""
    lora_rank: NonNegativeInt | None = None
    """By default the policy's, which gives the critic an adapter like the policy's. 0 trains every weight. Another rank
    adapts all linear layers, with an alpha of twice the rank. If the ranks differ, set `learning_rate` too."""
    value_clip: PositiveFloat | None = None
    """The loss is the token-mean of ½·(V − target)². With this, each token's is the larger of that and the same for V
    held this near its old value. verl uses 0.5. It acts only from a batch's second update on."""
    warmup_steps: NonNegativeInt = 0
    """In these first steps only the critic trains. They count in `train.steps` and in the schedule."""
    start: AbsolutePath | None = None
    """A run folder, for its newest checkpoint, or a checkpoint. The critic begins with its weights and a new optimiser.
    Rank and shapes must match. Of a LoRA critic only the adapter and head are saved, so give it the same base model."""

    noise: NonNegativeFloat = 0.0
    """σ of Gaussian noise on each value, for the gate, the advantages and the logs. The critic's own training never
    sees it. It follows from `seed` and the step."""
    noise_from_step: PositiveInt = 1
    """The first step with noise."""

    def training(self, train: TrainConfig) -> TrainConfig:
        return train.model_copy(update=self.model_dump(include={"learning_rate", "optimizer"}, exclude_none=True))
