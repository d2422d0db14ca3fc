"""Sizing micro-batches to the memory there is."""

from bisect import bisect_right
from collections.abc import Sequence

import torch

from covey.errors import RunError
from covey.learner.config import TrainConfig
from covey.learner.packing import MicrobatchSize
from covey.model.critic import Critic
from covey.model.footprint import ModelFootprint
from covey.ranks import Ranks

# On a CPU, matrix products are at full speed well below this size, and more tokens only take more memory.
_FASTEST_TOKENS = {"cpu": 1152, "other": 16384}
_FEWEST_TOKENS = 128  # below this a pass is slow, and small beside the weights
_MOST_TOKENS = 2**20
_SHARE_OF_ROOM = 0.8  # the rest is for the estimate's error, and for other processes
GAPS = 0.3
"""What the allocator loses between blocks that come and go, as a share of them."""

SMALLER_STATE = 'set model.lora_rank or train.optimizer = "sgd"'


def persistent_memory(footprint: ModelFootprint, config: TrainConfig, reference: bool) -> dict[str, int]:
    """What a learner holds beside the weights, whatever the size of a pass."""
    trained = footprint.trained
    return {
        "gradients": trained,
        "optimiser": 2 * trained if config.optimizer == "adamw" else 0,
        "reference": trained if reference else 0,
    }


def critic_memory(critic: Critic, config: TrainConfig) -> dict[str, int]:
    """Its passes come after the policy's and have no logits, so they need no room of their own."""
    trained = sum(map(critic.placement.bytes_of, critic.trained().values()))
    return {"critic": critic.own_bytes + trained * (3 if config.optimizer == "adamw" else 1)}


def memory_for_microbatch(
    free: int, lasting: dict[str, int], footprint: ModelFootprint, device: torch.device, ranks: Ranks
) -> int:
    """The least on any rank. Ranks share what lasts, and those on one node share a CPU's memory."""
    if ranks.size == 1:
        return free - sum(lasting.values())
    own = free // ranks.on_this_node if device.type == "cpu" else free
    return min(ranks.gather(own - footprint.gathered - (sum(lasting.values()) + footprint.weights) // ranks.size))


def microbatch_memory(footprint: ModelFootprint, tokens: int, recomputing: bool = False) -> dict[str, int]:
    return {"activations": footprint.pass_activations(tokens, recomputing), "logits": footprint.pass_logits(tokens)}


class MemoryBudget:
    """The size of a run's micro-batches. `room` is the bytes that are left for a pass.

    Under "auto" the size only ever falls, so a run that has met its limit does not keep running into it.
    """

    def __init__(self, footprint: ModelFootprint, config: TrainConfig, device: torch.device, room: int) -> None:
        self._footprint, self._room, self._setting = footprint, room, config.micro_batch_tokens
        self._fastest = _FASTEST_TOKENS.get(device.type, _FASTEST_TOKENS["other"])
        self._checkpointing = config.activation_checkpointing
        self._ceiling = self._tokens_in(_SHARE_OF_ROOM * room)

    @property
    def size(self) -> MicrobatchSize:
        if self._setting == "auto":
            return MicrobatchSize(tokens=min(self._fastest, self._ceiling), ceiling=self._ceiling)
        return MicrobatchSize(tokens=self._setting, ceiling=self._setting)

    @property
    def lowered(self) -> bool:
        return self._setting == "auto" and self._ceiling < self._fastest

    def recomputes(self, tokens: int) -> bool:
        """Under "auto", only for a pass that would not fit otherwise: smaller passes cost less than a second one."""
        return tokens > self._ceiling if self._checkpointing == "auto" else self._checkpointing

    def back_off(self, failed: Sequence[tuple[int, int]]) -> None:
        """Memory ran out in one of these micro-batches, each given as its responses and tokens."""
        divisible = [tokens for responses, tokens in failed if responses > 1]
        longest = max((tokens for _, tokens in failed), default=0)
        kept_whole = [tokens for _, tokens in failed if not self.recomputes(tokens)]
        if not divisible and kept_whole and self._checkpointing == "auto":
            self._ceiling = max(kept_whole) // 2
            return
        if not divisible:
            raise RunError(
                f"out of memory while learning from one response at a time, the longest of {longest:,} tokens with "
                f"its prompt; lower rollout.max_new_tokens or rollout.max_prompt_tokens, or {SMALLER_STATE}"
            )
        if self._setting != "auto":
            raise RunError(
                f"out of memory while learning from {max(divisible):,} tokens at a time; "
                f'lower train.micro_batch_tokens from {self._setting}, or set it to "auto"'
            )
        self._ceiling = max(divisible) // 2

    def saved(self) -> int | None:
        return self._ceiling if self._setting == "auto" else None

    def restore(self, saved: int | None) -> None:
        """Go on at the saved size, so as to round alike, unless it would no longer fit at all."""
        if saved is not None and saved <= self._tokens_in(self._room):
            self._ceiling = saved

    def _tokens_in(self, room: float) -> int:
        def needed(tokens: int) -> float:
            return (1 + GAPS) * sum(microbatch_memory(self._footprint, tokens, self._checkpointing is True).values())

        return max(_FEWEST_TOKENS, bisect_right(range(1, _MOST_TOKENS + 1), room, key=needed))
