"""Runs an algorithm's scorer, and trains its model if it has one."""

from collections.abc import Set
from dataclasses import fields, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from covey.algorithm.inputs import Batch
from covey.algorithm.loss import process_reward_fields, rows_like
from covey.algorithm.scorers import LearnedScorer, TokenScorer
from covey.errors import InputError, short_repr
from covey.learner.config import TrainConfig
from covey.learner.fsdp import sharded_copy
from covey.learner.microbatch import MicrobatchRunner
from covey.learner.optimizer import Optimizer
from covey.learner.scorers import as_batch
from covey.model.critic import ScorerModel
from covey.model.memory import explaining_out_of_memory
from covey.model.policy import Policy
from covey.types import Group
from covey.utils.distributed import Ranks

_OUT_OF_MEMORY = 'out of memory for the scorer; set model.lora_rank or train.optimizer = "sgd"'


def score_on_main(part: TokenScorer, runner: MicrobatchRunner, batch: Batch) -> dict[str, Any]:
    """Call a scorer that has no model. It may ask a judge, whose answers to several ranks could differ."""
    return process_reward_fields(part, batch, runner.ranks.run_on_main(lambda: part(batch)))


class ScorerLearner:
    """A learned scorer's model with its optimiser. Calling it scores a batch, and `backward` learns from one."""

    def __init__(
        self,
        part: LearnedScorer,
        policy: Policy,
        train: TrainConfig,
        seed: int,
        ranks: Ranks,
        replicated: Set[Tensor] = frozenset(),
    ) -> None:
        self._part = part
        config = train.model_copy(update=part.model_dump(include={"learning_rate"}, exclude_none=True))
        with explaining_out_of_memory(_OUT_OF_MEMORY):
            self.model = sharded_copy(ScorerModel(policy, part.head, seed), ranks, replicated)
        self.optimizer = Optimizer(self.model, config, ranks)

    def __call__(self, runner: MicrobatchRunner, batch: Batch) -> dict[str, Any]:
        return process_reward_fields(self._part, batch, self._part.rewards(batch, self._outputs(runner, batch)))

    def backward(self, runner: MicrobatchRunner, batch: Batch, mask_truncated: bool) -> float | None:
        """Accumulate the gradient of the part's loss and return that loss, or None if it has none for this batch.

        A loss may couple any responses, yet they need not fit in one pass. So it is differentiated with respect to a
        table of all the outputs, and a second pass carries that gradient on to the weights.
        """
        part = self._part
        if "demonstration" in part.inputs():
            batch = _with_demonstrations(batch, mask_truncated)
            runner = runner.on(batch.groups)
        outputs = self._outputs(runner, batch).requires_grad_()
        if (loss := part.loss(batch, outputs)) is None:
            return None
        if not isinstance(loss, Tensor) or loss.dim() or not loss.requires_grad:
            raise InputError(f"algorithm: the loss of {part.name} is {short_repr(loss)}, not a scalar with a gradient")
        slopes = torch.autograd.grad(loss, outputs)[0].where(batch.mask, 0.0)

        def attempt(scale: float) -> float:
            microbatches = runner.split(slopes.any(-1).flatten().nonzero()[:, 0].tolist())
            self.optimizer.prepare(len(microbatches))
            return runner.add_gradients(
                self.model,
                microbatches,
                lambda rows: (self._forward(runner, rows),),
                lambda rows, own: (own * rows_like(own, rows, slopes)).sum(),
                scale,
            )

        undo = self.optimizer.zero_grad
        self.optimizer.retry_on_overflow(lambda scale: runner.retry_on_oom(partial(attempt, scale), undo), undo)
        return loss.item()

    def optimizer_step(self, batch: Batch, loss: float) -> None:
        """Clip and apply the gradient. The update is skipped, and counted, if the loss or gradient is not finite."""
        with explaining_out_of_memory(_OUT_OF_MEMORY):
            norm = self.optimizer.step(batch.step, loss)
        measured = {"refused_updates": 1.0} if norm is None else {"loss": loss, "grad_norm": norm}
        for name, value in measured.items():
            batch.log(f"scorer/{name}", torch.tensor(value, dtype=torch.float64))

    def _outputs(self, runner: MicrobatchRunner, batch: Batch) -> Tensor:
        return runner.retry_on_oom(partial(runner.tabulate, partial(self._forward, runner), batch.mask))

    def _forward(self, runner: MicrobatchRunner, rows: list[int]) -> Tensor:
        return runner.padded(self.model(runner.turns(rows)), rows)


def _with_demonstrations(batch: Batch, mask_truncated: bool) -> Batch:
    """Return the batch with one more response per group. What models have said of the others is NaN for it."""

    def extended(group: Group) -> Group:
        empty = replace(group.episodes[0], turns=(), rewards={}, failed=frozenset(), origin="padding")
        episode, outcome = (empty, None) if group.demonstration is None else (group.demonstration, 1.0)
        return replace(group, episodes=(*group.episodes, episode), outcomes=(*group.outcomes, outcome))

    groups = list(map(extended, batch.groups))
    wider = as_batch(groups, batch.max_length, mask_truncated, batch.log, with_entropy=False, version=batch.step - 1)
    padding = (0, wider.mask.shape[2] - batch.mask.shape[2], 0, 1)
    scored = ["old_logprobs", *(field.name for field in fields(wider) if getattr(wider, field.name) is None)]
    tables = {name: table for name in scored if (table := getattr(batch, name)) is not None}
    padded: dict[str, Any] = {name: torch.nn.functional.pad(t, padding, value=torch.nan) for name, t in tables.items()}
    return replace(wider, **padded)
