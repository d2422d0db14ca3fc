"""The optimiser, guarded so that nothing that is not finite reaches the weights."""

import math
from collections.abc import Iterable

import torch
from torch import nn

from covey.learner.config import TrainConfig
from covey.learner.fsdp import local
from covey.utils.distributed import SINGLE_PROCESS, Ranks


class Optimizer:
    """Of sharded weights it steps this rank's rows, as plain tensors."""

    def __init__(self, weights: Iterable[nn.Parameter], config: TrainConfig, ranks: Ranks = SINGLE_PROCESS) -> None:
        self._weights, self._config, self._ranks = list(weights), config, ranks
        self._rows = self._weights if ranks.size == 1 else [nn.Parameter(local(weight)) for weight in self._weights]
        self._buffers: list[torch.Tensor] = []
        # As in transformers' Trainer, biases and norms are not decayed.
        groups = [
            {"params": [w for w in self._rows if w.dim() > 1], "weight_decay": config.weight_decay},
            {"params": [w for w in self._rows if w.dim() <= 1], "weight_decay": 0.0},
        ]
        self._optimizer: torch.optim.Optimizer
        if config.optimizer == "adamw":
            self._optimizer = torch.optim.AdamW(groups, betas=config.adam_betas, eps=config.adam_eps, fused=True)
        else:
            self._optimizer = torch.optim.SGD(groups, lr=config.learning_rate)

    def prepare(self, micro_batches: int) -> None:
        """Gradients that are added up over several passes get buffers that last from step to step.

        Made afresh, they would land among the first pass's activations and splinter the memory of the next.
        With one pass they do take the activations' place, as those are freed.
        """
        if micro_batches <= 1 or self._ranks.size > 1:
            self._buffers = []
            return
        self._buffers = self._buffers or [torch.empty_like(weight) for weight in self._weights]
        for weight, buffer in zip(self._weights, self._buffers, strict=True):
            weight.grad = buffer.zero_()

    def zero_grad(self) -> None:
        """Throw away a gradient that was left unfinished."""
        for weight in (*self._weights, *self._rows):
            weight.grad = None

    def step(self, step: int, loss: float) -> float | None:
        """Use up the gradient, and return its norm before clipping. None if it or the loss is not finite."""
        try:
            return self._step(step) if math.isfinite(loss) else None
        finally:
            self.zero_grad()

    def _step(self, step: int) -> float | None:
        for weight, rows in zip(self._weights, self._rows, strict=True):
            rows.data = local(weight)  # FSDP2 may move a shard in its first pass
            # Zeros, not None: a weight that was skipped still follows its momentum, as if it had not been.
            rows.grad = torch.zeros_like(rows) if weight.grad is None else local(weight.grad).to_dense()
        total = nn.utils.get_total_norm([rows.grad for rows in self._rows if rows.grad is not None])
        if self._ranks.size > 1:
            total = self._ranks.all_reduce(total.square()).sqrt()
        if not math.isfinite(norm := total.item()):
            return None
        if 0 < self._config.max_grad_norm < norm:
            nn.utils.clip_grads_with_norm_(self._rows, self._config.max_grad_norm, total)
        for group in self._optimizer.param_groups:
            group["lr"] = self._config.learning_rate_at(step)
        self._optimizer.step()
        return norm

    def states(self) -> list[dict[str, torch.Tensor]]:
        """What is kept for each weight, in the order in which they were given."""
        return [self._optimizer.state.get(rows, {}) for rows in self._rows]

    def restore(self, states: Iterable[dict[str, torch.Tensor]]) -> None:
        by_rows = dict(zip(self._rows, states, strict=True))
        grouped = (by_rows[rows] for group in self._optimizer.param_groups for rows in group["params"])
        state = {place: own for place, own in enumerate(grouped) if own}
        self._optimizer.load_state_dict(self._optimizer.state_dict() | {"state": state})
