"""Timing a step and an evaluation, on weights that are then thrown away."""

import random
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any

from covey.learner.checkpoint import start_critic
from covey.learner.learner import Learner
from covey.model.capacity import peak_memory
from covey.model.memory import reusing_memory
from covey.model.policy import Policy
from covey.rollout.collector import Collector, sampling_for
from covey.rollout.sampler import RolloutWorker
from covey.rollout.seeds import derive_seeds
from covey.run.forecast import TrialStep, is_constant
from covey.types import Group
from covey.workflows.assessment import report_failures
from covey.workflows.critic_start import saved_critic
from covey.workflows.setup import Setup

_FULL_BATCHES = 2  # of the engine; past that, a step's time goes with its size


def run_trial(setup: Setup) -> TrialStep:
    """The first step pays for page faults, kernels and the optimiser's state, so it is the second that is timed."""
    started = time.perf_counter()
    policy, sampler = setup.load()
    loading = time.perf_counter() - started
    steps = _Steps(setup, policy, sampler)
    with reusing_memory():
        first, _ = steps.sample(1)
        steps.learn(_all_with_gradients(first), 1)
        second, sampling = steps.sample(2)
        full_learning = learning = steps.learn(_all_with_gradients(second), 2)
        groups, rounds = first + second, 1.0
        if (keep := steps.algorithm.filter) is not None:
            share, wanted = fmean(map(keep, groups)), setup.config.rollout.prompts
            rounds = expected_rounds(share, wanted, keep.max_rounds)
            learning *= min(1.0, share * keep.max_rounds)
        elif any(map(is_constant, second)) or steps.algorithm.mask_truncated:
            learning = min(learning, steps.learn(second, 2))
        evaluation = sum(_evaluation_seconds(setup, sampler, name) for name in setup.data.tests)
    return TrialStep(
        group=steps.unedited[0],
        groups=len(groups),
        constant_groups=sum(map(is_constant, groups)),
        truncated=fmean(episode.truncated for group in groups for episode in group.episodes),
        rounds=rounds,
        loading=loading,
        sampling=sampling * rounds,
        learning=learning,
        full_learning=full_learning,
        evaluation=evaluation,
        peak_memory=peak_memory(policy.device),
    )


def expected_rounds(share: float, prompts: int, max_rounds: int) -> float:
    """Another round follows whenever those so far have kept fewer than `prompts` groups."""
    from scipy.stats import binom

    return float(binom.cdf(prompts - 1, [done * prompts for done in range(max_rounds)], share).sum())


class _Steps:
    """Steps with no filter and a learning rate of 0. A large batch is cut down, and its seconds are scaled up."""

    def __init__(self, setup: Setup, policy: Policy, sampler: RolloutWorker) -> None:
        config, self._progress, self._engine = setup.config, setup.progress, sampler.engine
        rollout = config.rollout
        prompts = min(rollout.prompts, -(-_FULL_BATCHES * sampler.engine.max_responses // rollout.group_size))
        self._scale = rollout.prompts / prompts
        self.algorithm = config.algorithm.model_copy(deep=True)  # its parts keep state
        sampling = sampling_for(rollout, setup.source.stop_ids)
        smaller = rollout.model_copy(update={"prompts": prompts})
        unfiltered = self.algorithm.model_copy(update={"filter": None})
        self._collector = Collector(sampler, setup.data, smaller, sampling, unfiltered, setup.editor, config.seed)
        self.unedited: list[Group] = []
        updates = max(1, round(config.train.updates / self._scale))
        train = config.train.model_copy(update={"learning_rate": 0.0, "updates": updates})
        critic = config.critic.model_copy(update={"learning_rate": 0.0, "warmup_steps": 0})
        self._learner = Learner(
            policy,
            self.algorithm,
            train,
            sampling.temperature,
            config.rollout.max_new_tokens,
            critic,
            config.seed,
            exact=sampler.engine.exact,
        )
        if start := saved_critic(config):
            start_critic(self._learner, start)

    def sample(self, step: int) -> tuple[list[Group], float]:
        self._progress.say(f"trial step {step} of 2: sampling")
        (groups, rollout), seconds = _timed(self._collector.collect, step)
        self._engine.rest()
        self.unedited += rollout.groups
        report_failures(self._progress, rollout.failures)
        return groups, self._scale * seconds

    def learn(self, groups: Sequence[Group], step: int) -> float:
        self._progress.say(f"trial step {step} of 2: learning")
        learned, seconds = _timed(self._learner.learn, groups, step)
        for warning in learned.warnings:
            self._progress.warn(warning)
        return self._scale * seconds


def _evaluation_seconds(setup: Setup, sampler: RolloutWorker, name: str) -> float:
    """From one full batch of problems, spread over the set."""
    config, problems = setup.config, setup.data.tests[name]
    setup.progress.say(f"timing an evaluation on {name}")
    count = min(len(problems), max(1, sampler.engine.max_responses // config.eval.samples))
    some = [problems[len(problems) * i // count] for i in range(count)]
    seeds = [derive_seeds(config.eval.samples, config.seed, "eval", problem.id) for problem in some]
    sampling = sampling_for(config.rollout, setup.source.stop_ids, config.eval)
    rollout, seconds = _timed(sampler.sample, some, seeds, sampling)
    report_failures(setup.progress, rollout.failures)
    return seconds * len(problems) / count


def _all_with_gradients(groups: Sequence[Group]) -> list[Group]:
    """The same tokens with rewards that all differ, so that the learner skips none."""
    rng = random.Random(0)
    return [
        replace(
            group,
            episodes=tuple(
                replace(
                    episode,
                    turns=tuple(replace(turn, truncated=False) for turn in episode.turns),
                    rewards={name: rng.random() for name in group.reward_weights},
                    failed=frozenset(),
                )
                for episode in group.episodes
            ),
            outcomes=tuple(float(k % 2) for k in range(len(group.episodes))),
        )
        for group in groups
    ]


def _timed(function: Callable[..., Any], *arguments: Any) -> tuple[Any, float]:

    started = time.perf_counter()
    result = function(*arguments)
    return result, time.perf_counter() - started
