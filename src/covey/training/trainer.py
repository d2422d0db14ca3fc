"""A step of reinforcement learning."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from covey.learner.checkpoint import warm_start_critic
from covey.learner.learner import Learner
from covey.model.policy import Policy
from covey.rollout.collector import Collector, sampling_for
from covey.rollout.metrics import rollout_metrics
from covey.rollout.queue import RolloutQueue
from covey.rollout.worker import RolloutWorker
from covey.run.writer import RunWriter
from covey.training.destination import saved_critic
from covey.training.episode_log import log_episodes
from covey.training.evaluator import Evaluator, report_failures
from covey.training.health import Health
from covey.training.loop import Loop
from covey.training.setup import Setup


class Trainer(Loop):
    def __init__(self, setup: Setup, policy: Policy, sampler: RolloutWorker, writer: RunWriter) -> None:
        config = setup.config
        algorithm = config.algorithm.model_copy(deep=True)  # its parts keep state
        sampling = sampling_for(config.rollout, setup.source.stop_ids)
        learner = Learner(
            policy,
            algorithm,
            config.train,
            sampling.temperature,
            config.rollout.max_new_tokens,
            config.critic,
            config.seed,
            setup.ranks,
            exact=sampler.engine.exact and not config.rollout.max_staleness,
        )
        if not writer.run.checkpoints and (start := saved_critic(config)):
            warm_start_critic(learner, start)
        super().__init__(
            config=config,
            progress=setup.progress,
            writer=writer,
            learner=learner,
            source=setup.source,
            health=Health(setup.grader, setup.progress, writer.run),
            examiner=Evaluator(setup, sampler),
        )
        self._setup = setup
        collector = Collector(sampler, setup.data, config.rollout, sampling, algorithm, setup.editor, config.seed)
        refresh = partial(sampler.use, learner.policy)
        self._feed = RolloutQueue(collector, sampler.engine, refresh, config.rollout.max_staleness, config.train.steps)
        setup.closing.callback(self._feed.close)

    def plan(self) -> dict[str, str]:
        config, data = self._config, self._setup.data
        parts = ", ".join(f"{kind} {part.name}" for kind, part in config.algorithm.parts())
        rules = {source: self._setup.judge.describe(source) for source in (*data.train_sources, *data.tests)}
        batch = f"{config.rollout.prompts} prompts × {config.rollout.group_size} responses"
        alike = len(set(rules.values())) == 1
        return {
            "algorithm": f"{config.algorithm.preset} ({parts})",
            **self._critic_plan(),
            "steps": f"{config.train.steps} of {batch}, from {data.train_size:,} problems",
            "success": "; ".join(set(rules.values()) if alike else (f"{k}: {rule}" for k, rule in rules.items())),
        }

    def _critic_plan(self) -> dict[str, str]:
        if (critic := self._learner.critic) is None:
            return {}
        weights, warmup = sum(weight.numel() for weight in critic.model.trained().values()), critic.config.warmup_steps
        rate = critic.config.training(self._config.train).learning_rate
        alone = f", alone up to step {warmup}" if warmup else ""
        return {"critic": f"training {weights:,} weights at a rate of {rate:g}{alone}"}

    def step(self, step: int) -> dict[str, Any]:
        started = time.perf_counter()
        self._progress.doing("sampling")
        with self._saving_last_step_on_fault(step):
            groups, rollout, staleness = self._feed.batch(step)
            sampled = time.perf_counter()
            report_failures(self._progress, rollout.failures)
            figures = rollout_metrics(rollout, self._setup.judge, self._setup.data.train_sources)
            learned = self.learn(groups, step)
        finished = time.perf_counter()
        line = {
            "step": step,
            **figures,
            "groups/trained": len(groups),
            "time/step": finished - started,
            "time/sample": max(0.0, sampled - started - rollout.grading_seconds),
            "time/grade": rollout.grading_seconds,
            "time/learn": finished - sampled,
        }
        if self._config.rollout.max_staleness:
            line["staleness"] = staleness
        if self._learner.critic is not None:
            line["time/critic"] = self._learner.critic.take_seconds()
        # A name that a user's part or reward logs never replaces one of ours.
        for logged in (learned.metrics, rollout.logged):
            line |= {f"logged/{name}" if name in line else name: value for name, value in logged.items()}
        log_episodes(self._writer, step, groups, learned, self._config.log.episodes)
        return line

    @contextmanager
    def _saving_last_step_on_fault(self, step: int) -> Iterator[None]:
        """Save the step before this one if an error comes before any weight has changed."""
        learner = self._learner
        position, restore_parts = self._feed.state, learner.snapshot_parts()
        try:
            yield
        except Exception:
            if learner.last_changed_in == step:
                raise
            self._feed.state = position
            restore_parts()
            with self.saving_on_fault(step - 1):
                raise

    def state(self) -> dict[str, Any]:
        """The collector's parts may keep tensors, so their states go to the learner's copies, and are saved there."""
        state = dict(self._feed.state)
        self._learner.algorithm.restore(state.pop("parts"))
        return state

    def restore(self, state: dict[str, Any]) -> None:
        self._feed.restore(state | {"parts": self._learner.algorithm.states()})

    def _evaluate(self, step: int) -> None:
        self._feed.free_engine()
        super()._evaluate(step)
