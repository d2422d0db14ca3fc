"""One step of learning: advantages, then the micro-batches of each update, then the optimiser."""

import copy
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from covey.algorithm.config import AlgorithmConfig
from covey.algorithm.critic_metrics import critic_metric_names, critic_metrics
from covey.algorithm.gae import Evpo
from covey.algorithm.inputs import Batch
from covey.algorithm.loss import UpdateLoss, estimate_advantages, returns_and_targets, token_advantages, with_shaping
from covey.learner.budget import (
    REDUCE_STATE_ADVICE,
    MemoryBudget,
    critic_memory,
    memory_for_microbatch,
    persistent_memory,
)
from covey.learner.config import CriticConfig, TrainConfig
from covey.learner.critic import CriticLearner
from covey.learner.fsdp import sharded_copy
from covey.learner.microbatch import MicrobatchRunner
from covey.learner.optimizer import Optimizer
from covey.learner.scorers import ReferenceModel, as_batch
from covey.model.footprint import ModelFootprint
from covey.model.memory import explaining_out_of_memory, free_memory_after_loading
from covey.model.policy import Policy
from covey.types import Group
from covey.utils.distributed import SINGLE_PROCESS, Ranks


class MetricMeans:
    """The mean of everything logged under each name. The names given are always reported.

    What is logged of the whole batch is the same on every rank, so only the first counts it.
    """

    def __init__(self, ranks: Ranks, *names: str) -> None:
        self._ranks, self._counting = ranks, ranks.is_main
        self.sums: dict[str, float] = defaultdict(float, dict.fromkeys(names, 0.0))
        self.counts: Counter[str] = Counter()

    def add(self, name: str, values: Tensor | float) -> None:
        if self._counting:
            tensor = torch.as_tensor(values, dtype=None if isinstance(values, Tensor) else torch.float64).detach()
            self.sums[name] += tensor.sum().item()
            self.counts[name] += tensor.numel()

    @contextmanager
    def of_own_share(self) -> Iterator[None]:
        self._counting = True
        try:
            yield
        finally:
            self._counting = self._ranks.is_main

    def result(self) -> dict[str, float | None]:
        every = self._ranks.gather((self.sums, self.counts))
        counts = {name: sum(counts[name] for _, counts in every) for sums, _ in every for name in sums}
        return {
            name: sum(sums.get(name, 0.0) for sums, _ in every) / count if count else None
            for name, count in counts.items()
        }


_NO_ROOM_FOR_STATE = f"out of memory for the gradients, the optimiser or the reference model; {REDUCE_STATE_ADVICE}"


ByTurn = list[list[float]]


@dataclass(frozen=True, kw_only=True)
class StepResult:
    advantages: list[list[float | ByTurn]]
    """For each episode of each group: a number or, from a per-token estimator, a list for each turn."""
    metrics: dict[str, float | None]
    warnings: tuple[str, ...] = ()
    values: list[list[ByTurn | None]] | None = None
    """The critic's, as the estimator saw them. None for an episode that the critic leaves out."""
    gates: list[bool] | None = None
    """Under EVPO, whether each group used the critic."""


class Learner:
    """With several ranks its `policy` is a sharded copy of the one that it was given.

    Every rank is given the whole batch, so advantages and denominators are what one process would compute.
    Unless the sampler is `exact`, its log-probs are taken only as those of the distribution that it drew from.
    """

    def __init__(
        self,
        policy: Policy,
        algorithm: AlgorithmConfig,
        config: TrainConfig,
        temperature: float,
        max_length: int,
        critic: CriticConfig | None = None,
        seed: int = 0,
        ranks: Ranks = SINGLE_PROCESS,
        exact: bool = True,
    ) -> None:
        self._whole, self.algorithm, self.ranks, self._exact = policy, algorithm, ranks, exact
        self._config, self._temperature, self._max_length = config, temperature, max_length
        self.last_changed_in: int | None = None
        """The latest step in which an update of the policy or the critic was begun."""
        footprint, needs_reference = ModelFootprint.of(policy), algorithm.needs("ref_logprobs")
        free, lasting = (
            free_memory_after_loading(footprint.weights, policy.device),
            persistent_memory(footprint, config, needs_reference),
        )
        self.critic: CriticLearner | None = None
        if algorithm.needs("values"):
            self.critic = CriticLearner(policy, critic or CriticConfig(), config, seed, ranks)
            lasting |= critic_memory(self.critic.model, self.critic.config.training(config))
        self.fit = MemoryBudget(
            footprint, config, policy.device, memory_for_microbatch(free, lasting, footprint, policy.device, ranks)
        )
        with explaining_out_of_memory(_NO_ROOM_FOR_STATE):
            self.policy: Policy = sharded_copy(policy, ranks)
            self.optimizer = Optimizer(self.policy.trained().values(), config, ranks)
            self._reference = ReferenceModel(self.policy.trained().values()) if needs_reference else None

    def result(self) -> Policy:
        """The trained policy, whole. Every rank has to ask, and only rank 0's is up to date, on the CPU."""
        if self.policy is not self._whole:
            own = self._whole.trained()
            for name, weight in self.policy.whole_weights():
                if self.ranks.is_main:
                    own[name].data = weight.cpu()
        return self._whole

    def snapshot_parts(self) -> Callable[[], None]:
        """Return a function that puts the states of the algorithm's parts back as they are now."""
        return _snapshot([part.state for _, part in self.algorithm.parts()])

    def learn(self, groups: Sequence[Group], step: int) -> StepResult:
        algorithm, critic = self.algorithm, self.critic
        means = MetricMeans(
            self.ranks, "grad_norm", "loss", "sampler_gap", *([] if self._exact else ["sampler_capped"]), "clipped"
        )
        if not groups:
            return StepResult(advantages=[], metrics=means.result() | self._critic_metrics({}, step))
        passes = MicrobatchRunner(self.policy, groups, self.fit, self._temperature, self.ranks)
        batch = as_batch(groups, self._max_length, algorithm.mask_truncated, means.add, algorithm.needs("old_entropy"))
        batch = self._with_own_scores(passes, batch)
        if self._reference is not None:
            with self._reference.in_place_of_policy():
                batch = replace(batch, ref_logprobs=passes.retry_on_oom(partial(passes.logprobs, batch)))
        if critic is not None:
            values = critic.values(passes, batch)
            batch = replace(batch, values=critic.with_noise(values, batch.scored, step))
        shaped = with_shaping(algorithm, batch)
        advantages = estimate_advantages(algorithm, shaped)

        warming_up = critic is not None and critic.is_warming_up(step)
        refused = 0 if warming_up else self._train_policy(passes, batch, advantages, means, step)
        figures: dict[str, float | None] = {}
        if critic is not None:
            noiseless = replace(shaped, values=values)
            returns, targets = returns_and_targets(algorithm, noiseless)
            self.last_changed_in = step
            figures, dropped = critic.learn(passes, noiseless, targets, self._updates(len(groups)), step)
            figures |= critic_metrics(algorithm.advantage, shaped, returns)
            refused += dropped
        size, rate = self.fit.size.tokens, 0.0 if warming_up else self._config.learning_rate_at(step)
        metrics = means.result() | {"learning_rate": rate, "refused_updates": refused, "micro_batch_tokens": size}
        warning = f"memory ran out in step {step}, which was redone; micro-batches now have at most "
        return StepResult(
            advantages=_as_lists(advantages, groups),
            metrics=metrics | self._critic_metrics(figures, step),
            warnings=(f"{warning}{self.fit.size.ceiling:,} tokens",) if passes.backed_off else (),
            values=None if batch.values is None else _as_lists(batch.values, groups, batch.scored.any(-1)),
            gates=algorithm.advantage.gates(shaped).tolist() if isinstance(algorithm.advantage, Evpo) else None,
        )

    def _with_own_scores(self, passes: MicrobatchRunner, batch: Batch) -> Batch:
        """One more pass, only where the sampler's figures will not do. A first update scores its tokens anyway."""
        needs, later_updates = self.algorithm.needs, self._config.updates * self._config.epochs > 1
        recorded = (table for table in (batch.old_logprobs, batch.old_entropy) if table is not None)
        missing = any(table.isnan().any() for table in recorded)
        if not (missing or needs("old_square_sums") or (later_updates and not self._exact)):
            return batch
        logprobs, entropy, square_sums = passes.retry_on_oom(partial(passes.token_statistics, batch))
        return replace(
            batch,
            old_logprobs=logprobs,
            old_entropy=entropy if needs("old_entropy") else None,
            old_square_sums=square_sums if needs("old_square_sums") else None,
        )

    def _train_policy(
        self, passes: MicrobatchRunner, batch: Batch, advantages: Tensor, means: MetricMeans, step: int
    ) -> int:
        """Returns how many updates were refused."""
        weighted, refused = token_advantages(self.algorithm, batch, advantages), 0
        for number, members in enumerate(self._updates(len(batch.mask))):
            new_loss = partial(
                UpdateLoss, self.algorithm, batch, advantages, weighted, members, number == 0, self._exact
            )
            value = passes.retry_on_oom(partial(self._backward, passes, new_loss, means), self._way_back(means))
            self.last_changed_in = step
            with explaining_out_of_memory(_NO_ROOM_FOR_STATE):
                norm = self.optimizer.step(step, value)
            if norm is None:
                refused += 1
            else:
                means.add("loss", value)
                means.add("grad_norm", norm)
        return refused

    def _critic_metrics(self, figures: dict[str, float | None], step: int) -> dict[str, float | None]:
        """Every step has the same names."""
        if self.critic is None:
            return {}
        names = (*critic_metric_names(self.algorithm.advantage), "loss", "grad_norm")
        metrics = {f"critic/{name}": figures.get(name) for name in names}
        return metrics | {"critic/warmup": int(self.critic.is_warming_up(step))}

    def _backward(self, passes: MicrobatchRunner, new_loss: Callable[[], UpdateLoss], means: MetricMeans) -> float:
        loss = new_loss()  # a listwise loss remembers scores, so each attempt has its own
        parts = passes.split(loss.rows())
        self.optimizer.prepare(len(parts))
        with means.of_own_share():
            return passes.backward(loss, parts, entropy=self.algorithm.needs("entropy"))

    def _way_back(self, means: MetricMeans) -> Callable[[], None]:
        """A function that undoes all that an unfinished update does from now on."""
        parts = filter(None, (self.algorithm.objective, self.algorithm.kl))
        tables: list[dict[str, Any]] = [means.sums, means.counts, *(part.state for part in parts)]
        restore = _snapshot(tables)

        def undo() -> None:
            self.optimizer.zero_grad()
            restore()

        return undo

    def _updates(self, groups: int) -> Iterator[range]:
        """The groups of each optimiser step. A filter may leave fewer groups than updates."""
        count = min(self._config.updates, groups)
        for _ in range(self._config.epochs):
            yield from (range(groups * i // count, groups * (i + 1) // count) for i in range(count))


def _snapshot(tables: list[dict[str, Any]]) -> Callable[[], None]:
    """Return a function that puts the tables back as they are now."""
    saved = _copied(tables)

    def restore() -> None:
        for table, before in zip(tables, _copied(saved), strict=True):
            table.clear()
            table.update(before)

    return restore


def _copied(value: Any) -> Any:
    """`deepcopy` would refuse a tensor that is part of a graph."""
    if isinstance(value, Tensor):
        return value.detach().clone()
    if isinstance(value, dict):
        return {key: _copied(item) for key, item in value.items()}
    return type(value)(map(_copied, value)) if type(value) in (list, tuple) else copy.copy(value)


def _as_lists(table: Tensor, groups: Sequence[Group], known: Tensor | None = None) -> list[list[Any]]:
    """For each episode a number, or a list for each turn. None where it is not `known`, [G, K]."""
    if table.dim() == 2:
        return table.tolist()

    def by_turn(g: int, k: int) -> ByTurn:
        episode = groups[g].episodes[k]
        parts = table[g, k, : episode.length].split([len(turn.response_ids) for turn in episode.turns])
        return [part.tolist() for part in parts]

    return [
        [by_turn(g, k) if known is None or known[g, k] else None for k in range(len(group.episodes))]
        for g, group in enumerate(groups)
    ]
