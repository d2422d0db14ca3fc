"""The optimiser, with gradient clipping, a learning rate schedule and a guard against non-finite updates."""

import math
from collections.abc import Iterable

import torch
from torch import nn

from covey.learner.config import TrainConfig
from covey.learner.fsdp import local
from covey.utils.distributed import SINGLE_PROCESS, Ranks


class Optimizer:
    """AdamW or SGD over the given weights. Sharded weights are updated through this rank's plain local tensors."""

    def __init__(self, weights: Iterable[nn.Parameter], config: TrainConfig, ranks: Ranks = SINGLE_PROCESS) -> None:
        self._weights, self._config, self._ranks = list(weights), config, ranks
        self._shards = self._weights if ranks.size == 1 else [nn.Parameter(local(weight)) for weight in self._weights]
        self._buffers: list[torch.Tensor] = []
        # As in transformers' Trainer, biases and norms are not decayed.
        groups = [
            {"params": [w for w in self._shards if w.dim() > 1], "weight_decay": config.weight_decay},
            {"params": [w for w in self._shards if w.dim() <= 1], "weight_decay": 0.0},
        ]
        self._optimizer: torch.optim.Optimizer
        if config.optimizer == "adamw":
            self._optimizer = torch.optim.AdamW(groups, betas=config.adam_betas, eps=config.adam_eps, fused=True)
        else:
            self._optimizer = torch.optim.SGD(groups, lr=config.learning_rate)

    def prepare(self, micro_batches: int) -> None:
        """Attach reusable, zeroed gradient buffers if gradients will accumulate over several micro-batches.

        Fresh gradients would be allocated among the first micro-batch's activations and fragment memory for the next.
        With one micro-batch, they simply reuse the memory of activations as those are freed.
        """
        if micro_batches <= 1 or self._ranks.size > 1:
            self._buffers = []
            return
        self._buffers = self._buffers or [torch.empty_like(weight) for weight in self._weights]
        for weight, buffer in zip(self._weights, self._buffers, strict=True):
            weight.grad = buffer.zero_()

    def zero_grad(self) -> None:
        """Discard any accumulated gradients."""
        for weight in (*self._weights, *self._shards):
            weight.grad = None

    def step(self, step: int, loss: float) -> float | None:
        """Apply and clear the gradients, and return their norm before clipping.

        If the loss or the norm is not finite, skip the update and return None.
        """
        try:
            return self._step(step) if math.isfinite(loss) else None
        finally:
            self.zero_grad()

    def _step(self, step: int) -> float | None:
        for weight, shard in zip(self._weights, self._shards, strict=True):
            shard.data = local(weight)  # FSDP2 may move a shard in its first pass
            # Use zeros, not None, so that momentum and weight decay still apply to a weight without a gradient.
            shard.grad = torch.zeros_like(shard) if weight.grad is None else local(weight.grad).to_dense()
        total = nn.utils.get_total_norm([shard.grad for shard in self._shards if shard.grad is not None])
        if self._ranks.size > 1:
            total = self._ranks.all_reduce(total.square()).sqrt()
        if not math.isfinite(norm := total.item()):
            return None
        if 0 < self._config.max_grad_norm < norm:
            nn.utils.clip_grads_with_norm_(self._shards, self._config.max_grad_norm, total)
        for group in self._optimizer.param_groups:
            group["lr"] = self._config.learning_rate_at(step)
        self._optimizer.step()
        return norm

    def states(self) -> list[dict[str, torch.Tensor]]:
        """Return the optimiser state of each weight, in the order in which the weights were given."""
        return [self._optimizer.state.get(shard, {}) for shard in self._shards]

    def restore(self, states: Iterable[dict[str, torch.Tensor]]) -> None:
        """Load per-weight states, in the same order as `states`."""
        by_shard = dict(zip(self._shards, states, strict=True))
        grouped = (by_shard[shard] for group in self._optimizer.param_groups for shard in group["params"])
        state = {index: weight_state for index, weight_state in enumerate(grouped) if weight_state}
        self._optimizer.load_state_dict(self._optimizer.state_dict() | {"state": state})
