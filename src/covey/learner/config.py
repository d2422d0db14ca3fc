"""The `[train]` and `[critic]` config sections."""

import math
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from covey.utils.settings import AbsolutePath, Section

Decay = Annotated[float, Field(ge=0, lt=1)]
OptimizerName = Literal["adamw", "adamw-8bit", "sgd"]

WEIGHTS, CRITIC = "weights", "critic"  # the stems of the policy's and the critic's files in a checkpoint
SCORER = "scorer"  # that of a learned scorer's weights
CRITIC_HEAD = f"{CRITIC}.head"  # that of a critic's least-squares head, which is not sharded


def tensor_files(checkpoint: Path, stem: str) -> list[Path]:
    """Return a checkpoint's safetensors files with this stem: a single file, or one per rank in rank order."""
    return sorted(checkpoint.glob(f"{stem}.safetensors")) or sorted(
        checkpoint.glob(f"{stem}.?????-of-?????.safetensors")
    )


class TrainConfig(Section):
    steps: PositiveInt = 100
    """The number of training steps. Each step samples one batch."""
    updates: PositiveInt = 1
    """Optimiser steps per pass over a batch. The batch's groups are divided among them."""
    epochs: PositiveInt = 1
    """Passes over each batch."""

    learning_rate: NonNegativeFloat = 1e-5
    """The peak learning rate. The default suits small models; papers on larger ones use about 1e-6."""
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    """The learning rate schedule after warm-up. Linear and cosine decay towards 0."""
    warmup_steps: NonNegativeInt = 0
    """Steps over which the learning rate rises linearly to `learning_rate`."""

    optimizer: OptimizerName = "adamw"
    """AdamW, AdamW with 8-bit moments (from bitsandbytes), or SGD without momentum."""
    adam_betas: tuple[Decay, Decay] = (0.9, 0.999)
    """AdamW's β₁ and β₂."""
    adam_eps: PositiveFloat = 1e-8
    """AdamW's ε."""
    weight_decay: NonNegativeFloat = 0.0
    """Weight decay. It does not apply to biases or norms."""
    max_grad_norm: NonNegativeFloat = 1.0
    """The gradient is clipped to this norm. 0 disables clipping."""

    micro_batch_tokens: Literal["auto"] | PositiveInt = "auto"
    """Tokens per forward pass. It affects memory and speed; the gradient changes only by rounding. Auto fits the
    available memory, and shrinks after an out-of-memory error. A response is never split."""
    activation_checkpointing: Literal["auto"] | bool = "auto"
    """Save memory by recomputing each layer in the backward pass (gradient checkpointing). Auto does this only for a
    response that would not fit otherwise, because smaller micro-batches are cheaper."""
    save_every: NonNegativeInt = 20
    """Steps between checkpoints. The last step is always saved; 0 saves only that one."""
    keep_checkpoints: NonNegativeInt = 2
    """The number of newest checkpoints to keep, besides the best. 0 keeps one while the run trains, and only `model/`
    after its last step, so that training further restarts the optimiser."""
    keep_best: bool | None = None
    """Evaluate on the validation set too, and keep the best checkpoint on it as `RUN@best`. Without such a set, one is
    held out of the training rows. By default it is on if `patience` or `task.validation` is set."""
    patience: NonNegativeInt = 0
    """Stop after this many evaluations in a row with no gain on the validation set. 0 never stops early."""

    def learning_rate_at(self, step: int) -> float:
        """Return the learning rate at `step`, counted from 1. Neither warm-up nor decay reaches 0 on any step."""
        if step <= self.warmup_steps:
            return self.learning_rate * step / self.warmup_steps
        done = (step - 1 - self.warmup_steps) / (self.steps - self.warmup_steps)
        factors = {"constant": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
        return self.learning_rate * factors[self.schedule]


class CriticConfig(Section):
    head: Literal["least-squares", "gradient"] = "least-squares"
    """How values are read from the critic's hidden states. `least-squares` also reads the state at the start of the
    reply, and is refitted by ridge regression after each step. `gradient` is the usual linear head of PPO, which the
    optimiser trains and which learns far more slowly."""
    learning_rate: NonNegativeFloat | None = None
    """Defaults to the policy's. The critic always uses the policy's schedule, clipping, weight decay, `updates` and
    `epochs`. 0 freezes the critic, including its head."""
    optimizer: OptimizerName | None = None
    """Defaults to the policy's."""
    lora_rank: NonNegativeInt | None = None
    """Defaults to the policy's rank and adapter settings. 0 trains all weights. Any other rank adapts all linear
    layers, with alpha twice the rank. If the ranks differ, set `learning_rate` too."""
    value_clip: PositiveFloat | None = None
    """PPO's value clipping range; verl uses 0.5. Each token takes the larger of ½·(V − target)² and the same loss with
    V clamped to this distance from its old value. It has no effect on a batch's first update."""
    warmup_steps: NonNegativeInt = 0
    """Initial steps in which only the critic trains. They count towards `train.steps` and the schedule."""
    start: AbsolutePath | None = None
    """A checkpoint, or a run folder for its latest checkpoint, to initialise the critic from. The optimiser starts
    fresh. Head, rank and shapes must match. A LoRA critic has no base of its own, so use the same base model."""

    noise: NonNegativeFloat = 0.0
    """The standard deviation of Gaussian noise added to the values used by the gate, the advantages and the logs. The
    critic's own training does not see it. It is determined by `seed` and the step."""
    noise_from_step: PositiveInt = 1
    """The first step with noise."""

    def training(self, train: TrainConfig) -> TrainConfig:
        """Return `train` with the critic's learning rate and optimiser, where they are set."""
        return train.model_copy(update=self.model_dump(include={"learning_rate", "optimizer"}, exclude_none=True))
