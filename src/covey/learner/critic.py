"""Reading a critic's values, and training it."""

import random
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from statistics import fmean

import torch
from torch import Tensor

from covey.algorithm.inputs import Batch
from covey.algorithm.loss import ValueLoss
from covey.learner.config import CriticConfig, TrainConfig
from covey.learner.fsdp import local, sharded_copy
from covey.learner.microbatch import MicrobatchRunner
from covey.learner.optimizer import Optimizer
from covey.model.critic import Critic
from covey.model.memory import explaining_out_of_memory
from covey.model.policy import Policy
from covey.utils.distributed import Ranks

_NO_ROOM = 'out of memory for the critic; set critic.lora_rank or critic.optimizer = "sgd"'


class CriticLearner:
    def __init__(self, policy: Policy, config: CriticConfig, train: TrainConfig, seed: int, ranks: Ranks) -> None:
        self.config, self._seed, self._ranks = config, seed, ranks
        with explaining_out_of_memory(_NO_ROOM):
            self.model = sharded_copy(Critic(policy, config.lora_rank, seed), ranks)
        self.optimizer = Optimizer(self.model.trained().values(), config.training(train), ranks)
        self._seconds = 0.0

    def take_seconds(self) -> float:
        """Spent on values and updates since this was last asked."""
        seconds, self._seconds = self._seconds, 0.0
        return seconds

    def is_warming_up(self, step: int) -> bool:
        return step <= self.config.warmup_steps

    def values(self, passes: MicrobatchRunner, batch: Batch) -> Tensor:
        """[G, K, T], and 0 where a token is not scored."""
        with self._timed():
            return passes.retry_on_oom(partial(passes.tabulate, partial(self._values, passes), batch.scored))

    def with_noise(self, values: Tensor, scored: Tensor, step: int) -> Tensor:
        """The noise is a function of the seed and the step, so a checkpoint needs no generator's state."""
        if not self.config.noise or step < self.config.noise_from_step:
            return values
        generator = torch.Generator().manual_seed(random.Random(f"value noise {self._seed} {step}").getrandbits(63))
        noise = torch.randn(values.shape, generator=generator, dtype=values.dtype)
        return values + self.config.noise * noise.where(scored, 0.0)

    def learn(
        self, passes: MicrobatchRunner, batch: Batch, targets: Tensor, updates: Iterable[range], step: int
    ) -> tuple[dict[str, float | None], int]:
        """Returns the mean loss and gradient norm, and how many updates were refused."""
        figures: dict[str, list[float]] = {"loss": [], "grad_norm": []}
        refused = 0
        with self._timed():
            self._centre_if_new(targets[batch.scored])
            for members in updates:
                loss = ValueLoss(batch, targets, members, self.config.value_clip)
                if not loss.rows():
                    continue
                value = passes.retry_on_oom(partial(self._backward, passes, loss), self.optimizer.zero_grad)
                with explaining_out_of_memory(_NO_ROOM):
                    norm = self.optimizer.step(step, value)
                if norm is None:
                    refused += 1
                else:
                    figures["loss"].append(value)
                    figures["grad_norm"].append(norm)
        return {name: fmean(each) if each else None for name, each in figures.items()}, refused

    def _centre_if_new(self, targets: Tensor) -> None:
        """Start from the best constant. A critic that has to learn the mean first explains less of the variance."""
        if targets.numel() and not any(self._ranks.gather(bool(local(self.model.weight).any()))):
            local(self.model.bias).fill_(targets.mean().item())

    def _backward(self, passes: MicrobatchRunner, loss: ValueLoss) -> float:
        parts = passes.split(loss.rows())
        self.optimizer.prepare(len(parts))
        return passes.add_gradients(self.model, parts, lambda rows: (self._values(passes, rows),), loss.microbatch_loss)

    def _values(self, passes: MicrobatchRunner, rows: list[int]) -> Tensor:
        return passes.padded(self.model(passes.turns(rows)), rows)

    @contextmanager
    def _timed(self) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self._seconds += time.perf_counter() - started
