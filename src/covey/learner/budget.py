"""Estimates the learner's memory use and chooses a micro-batch size that fits."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from covey.errors import RunError
from covey.kernels import kernels_for
from covey.learner.config import TrainConfig
from covey.model.critic import Backbone
from covey.model.footprint import ModelFootprint, trained_embeddings
from covey.utils.distributed import Ranks

# Splitting a group recomputes its prompt, so a micro-batch may exceed its target by this factor to keep one whole.
_GROUP_OVERSHOOT = 2
# On a CPU, matrix products are at full speed well below this size, and more tokens only take more memory.
_FASTEST_TOKENS = {"cpu": 1152, "other": 16384}
_AMPLE_TOKENS = 8192  # the engine may keep memory between steps only if a micro-batch of this size still fits
_MIN_TOKENS = 128  # below this a pass is slow, and small beside the weights
_MAX_TOKENS = 2**20
_USABLE_FRACTION = 0.8  # of free memory; the rest covers estimation error and other processes
_8_BIT_FRACTION = (1 + 4 / 256) / 4  # of float32: a byte per value, and a scale per 256
FRAGMENTATION = 0.3
"""The allocator's overhead on short-lived tensors, as a fraction of their size."""

REDUCE_STATE_ADVICE = 'set model.lora_rank or train.optimizer = "sgd"'


@dataclass(frozen=True, kw_only=True)
class MicrobatchSize:
    """Limits on the number of tokens in a micro-batch."""

    tokens: int
    """The target size. Groups are packed together up to this many tokens."""
    ceiling: int
    """The hard limit. Only a micro-batch of a single response may exceed it."""

    def group_limit(self, one_response: int, shares_prefixes: bool) -> int:
        """Return the most tokens that a group may have without being split, given the tokens of one response."""
        return min(_GROUP_OVERSHOOT * max(self.tokens, one_response), self.ceiling) if shares_prefixes else self.tokens

    def largest(self, prompt: int, response: int, group_size: int, groups: int, shares_prefixes: bool) -> int:
        """Return an upper bound on a micro-batch's tokens, given the longest prompt and response."""
        one = prompt + response
        group = prompt + group_size * response if shares_prefixes else group_size * one
        return max(one, min(group, self.group_limit(one, shares_prefixes)), min(groups * group, self.tokens))


def persistent_memory(footprint: ModelFootprint, config: TrainConfig, reference: bool) -> dict[str, int]:
    """Return the bytes, by purpose, that the learner holds besides the weights, whatever the micro-batch size."""
    trained = footprint.trained
    return {
        "gradients": trained,
        "optimiser": _optimizer_bytes(config, trained, footprint.trained_embeddings),
        "reference": trained if reference else 0,
    }


def backbone_memory(model: Backbone, config: TrainConfig) -> int:
    """Return a critic's or a scorer's persistent bytes. Its passes reuse the memory of the policy's larger ones."""
    trained = sum(map(model.placement.bytes_of, model.trained().values()))
    embeddings = sum(map(model.placement.bytes_of, trained_embeddings(model)))
    return model.own_bytes + trained + _optimizer_bytes(config, trained, embeddings)


def _optimizer_bytes(config: TrainConfig, trained: int, embeddings: int) -> int:
    """Return the size of the optimiser's state, given the bytes of the trained weights and of their embeddings."""
    if config.optimizer == "adamw-8bit":
        return 2 * (embeddings + round(_8_BIT_FRACTION * (trained - embeddings)))
    return 2 * trained if config.optimizer == "adamw" else 0


def memory_for_microbatch(
    free: int, persistent: dict[str, int], footprint: ModelFootprint, device: torch.device, ranks: Ranks
) -> int:
    """Return the bytes left for a micro-batch on the rank that has the least.

    Persistent state is sharded across ranks. On CPU, the ranks of a node share its memory.
    """
    if ranks.size == 1:
        return free - sum(persistent.values())
    free_per_rank = free // ranks.local_size if device.type == "cpu" else free
    return min(
        ranks.gather(free_per_rank - footprint.gathered - (sum(persistent.values()) + footprint.weights) // ranks.size)
    )


def microbatch_memory(footprint: ModelFootprint, tokens: int, recomputing: bool = False) -> dict[str, int]:
    """Return the bytes, by purpose, of a forward and backward pass over this many tokens."""
    return {"activations": footprint.pass_activations(tokens, recomputing), "logits": footprint.pass_logits(tokens)}


class MemoryBudget:
    """Chooses the micro-batch size for a run, given the bytes `available` for one pass.

    With "auto" the size only decreases, so a run does not hit the same memory limit repeatedly. The models in
    `scoring`, such as a teacher, take turns with the policy on micro-batches of the same size.
    """

    def __init__(
        self,
        footprint: ModelFootprint,
        config: TrainConfig,
        device: torch.device,
        available: int,
        scoring: Sequence[ModelFootprint] = (),
    ) -> None:
        self._footprint, self._scoring, self._setting = footprint, scoring, config.micro_batch_tokens
        self._fastest = _FASTEST_TOKENS.get(device.type, _FASTEST_TOKENS["other"])
        self._checkpointing = config.activation_checkpointing
        spare = available - self._needed(_AMPLE_TOKENS if self._setting == "auto" else self._setting) / _USABLE_FRACTION
        self.for_sampling = int(max(0, min(kernels_for(device).kept_fraction * available, spare)))
        """The bytes set aside for what the engine keeps between steps: its weights, its cache and its graphs."""
        self._available = available - self.for_sampling
        self._ceiling = self._tokens_that_fit(_USABLE_FRACTION * self._available)

    @property
    def size(self) -> MicrobatchSize:
        if self._setting == "auto":
            return MicrobatchSize(tokens=min(self._fastest, self._ceiling), ceiling=self._ceiling)
        return MicrobatchSize(tokens=self._setting, ceiling=self._setting)

    @property
    def lowered(self) -> bool:
        """Whether memory, not speed, limits the automatic size."""
        return self._setting == "auto" and self._ceiling < self._fastest

    def recomputes(self, tokens: int) -> bool:
        """Return whether a micro-batch of this many tokens uses activation checkpointing.

        With "auto", only if it would not fit otherwise, because smaller micro-batches are cheaper than recomputation.
        """
        return tokens > self._ceiling if self._checkpointing == "auto" else self._checkpointing

    def back_off(self, failed: Sequence[tuple[int, int]]) -> None:
        """Halve the size after running out of memory, or raise `RunError` if that cannot help.

        `failed` holds (responses, tokens) for each micro-batch of the failed attempt.
        """
        divisible = [tokens for responses, tokens in failed if responses > 1]
        longest = max((tokens for _, tokens in failed), default=0)
        not_checkpointed = [tokens for _, tokens in failed if not self.recomputes(tokens)]
        if not divisible and not_checkpointed and self._checkpointing == "auto":
            self._ceiling = max(not_checkpointed) // 2
            return
        if not divisible:
            raise RunError(
                f"out of memory while learning from one response at a time, the longest of {longest:,} tokens with "
                f"its prompt; lower rollout.max_new_tokens or rollout.max_prompt_tokens, or {REDUCE_STATE_ADVICE}"
            )
        if self._setting != "auto":
            raise RunError(
                f"out of memory while learning from {max(divisible):,} tokens at a time; "
                f'lower train.micro_batch_tokens from {self._setting}, or set it to "auto"'
            )
        self._ceiling = max(divisible) // 2

    def saved(self) -> int | None:
        """Return the automatic ceiling, to store in a checkpoint."""
        return self._ceiling if self._setting == "auto" else None

    def restore(self, saved: int | None) -> None:
        """Resume with the saved ceiling, so that rounding is reproduced, unless it no longer fits in memory."""
        if saved is not None and saved <= self._tokens_that_fit(self._available):
            self._ceiling = saved

    def _tokens_that_fit(self, available: float) -> int:
        return max(_MIN_TOKENS, bisect_right(range(1, _MAX_TOKENS + 1), available, key=self._needed))

    def _needed(self, tokens: int) -> float:
        parts = microbatch_memory(self._footprint, tokens, self._checkpointing is True)
        passes = [sum(parts.values()), *(model.pass_without_gradients(tokens) for model in self._scoring)]
        return (1 + FRAGMENTATION) * max(passes)
