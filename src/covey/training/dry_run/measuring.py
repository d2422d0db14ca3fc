"""Estimating a run's peak memory, and timing a trial step on weights that are then discarded."""

import random
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from statistics import fmean
from typing import Any

import torch

from covey.config.schema import Config
from covey.engine.footprint import sampling_memory
from covey.engine.protocol import token_limit
from covey.learner.budget import FRAGMENTATION, MemoryBudget, critic_memory, microbatch_memory, persistent_memory
from covey.learner.checkpoint import warm_start_critic
from covey.learner.learner import Learner
from covey.model.critic import Critic
from covey.model.footprint import ModelFootprint
from covey.model.loading import empty_model
from covey.model.memory import free_memory, held_memory, peak_memory
from covey.model.placement import placement_for
from covey.model.policy import Policy
from covey.model.support import as_policy
from covey.model.vision.encoder import KEPT_BYTES
from covey.rollout.collector import Collector, sampling_for
from covey.rollout.worker import RolloutWorker
from covey.training.destination import saved_critic
from covey.training.dry_run.forecast import MemoryEstimate, TrialStep, is_constant
from covey.training.evaluator import report_failures
from covey.training.setup import Setup
from covey.types import Group, Problem
from covey.utils.malloc import reusing_memory
from covey.utils.seeds import derive_seeds

_PROMPTS_MEASURED = 256  # of the training stream, and of each test set
_OBSERVATION = 128  # tokens, a guess
_KERNELS = 2**27  # bytes of code and workspace that the first step brings in
_WORTH_NAMING = 0.05  # of the peak


def estimate_memory(setup: Setup) -> MemoryEstimate:
    config = setup.config
    model = empty_model(config.model, setup.source)
    policy, _ = as_policy(model, config.model.fast_path, placement_for(config.model), setup.source.processor)
    device = policy.device
    footprint, held = ModelFootprint.of(policy), held_memory(device)
    available = held + free_memory(device)
    always = {
        "process and reward workers": held + _KERNELS,
        "weights": footprint.weights,
        **persistent_memory(footprint, config.train, config.algorithm.needs("ref_logprobs")),
    }
    if policy.tower is not None and policy.tower.frozen and device.type == "cpu":
        always["pictures' embeddings"] = KEPT_BYTES
    if config.algorithm.needs("values"):
        with torch.device("meta"):
            always |= critic_memory(Critic(policy, config.critic.lora_rank), config.critic.training(config.train))
    rollout = config.rollout
    drawn = setup.data.take(0, min(config.train.steps * rollout.prompts, _PROMPTS_MEASURED))
    lengths = _lengths(setup, drawn, rollout.max_new_tokens)
    sampling = _with_gaps(_busiest_sampling(setup, policy, device, lengths))
    if setup.vllm is not None:  # a server's memory is not ours, and in this process vLLM takes its share at once
        sampling = {} if config.engine.servers else {"vLLM": round(config.engine.memory_share * available)}
    elif rollout.max_staleness and not policy.placement.rounds:
        sampling["sampler's weights"] = footprint.trained
    if rollout.max_staleness:  # the two no longer take turns
        always, sampling = always | sampling, {}
    fit = MemoryBudget(footprint, config.train, device, available - sum(always.values()))
    groups = -(-rollout.prompts // config.train.updates)
    tokens = fit.size.largest(*lengths, rollout.group_size, groups, policy.shares_prefixes)
    learning = _with_gaps(microbatch_memory(footprint, tokens, fit.recomputes(tokens)))
    return MemoryEstimate(
        device=str(device),
        available=available,
        always=always,
        sampling=sampling,
        learning=learning,
        micro_batch_tokens=tokens,
        lowered=fit.lowered,
        advice=_advice(config, always | max(sampling, learning, key=_total), available),
    )


def _lengths(setup: Setup, problems: Iterable[Problem], max_new_tokens: int) -> tuple[int, int]:
    """Of the longest prompt, and of the most that may follow it."""
    measured = list(islice(problems, _PROMPTS_MEASURED))
    prompt = max(len(setup.renderer.encode(problem)) for problem in measured)
    if not (turns := [setup.worlds[p.source].max_turns for p in measured if p.source in setup.worlds]):
        return prompt, token_limit(prompt, max_new_tokens, setup.source.context)
    most = setup.config.rollout.max_episode_tokens or max(turns) * (max_new_tokens + _OBSERVATION)
    return prompt, max(1, token_limit(prompt, most, setup.episode_context))


def _busiest_sampling(setup: Setup, policy: Policy, device: torch.device, lengths: tuple[int, int]) -> dict[str, int]:
    """A training batch's, or an evaluation's."""
    config = setup.config
    calls = [(config.rollout.prompts, config.rollout.group_size, *lengths)]
    limit = config.eval.max_new_tokens or config.rollout.max_new_tokens
    calls += [(len(test), config.eval.samples, *_lengths(setup, test, limit)) for test in setup.data.tests.values()]
    return max((sampling_memory(policy, device, config.engine, *call) for call in calls), key=_total)


def _with_gaps(parts: dict[str, int]) -> dict[str, int]:
    return parts | {"gaps in the heap": round(FRAGMENTATION * _total(parts))}


def _total(parts: Mapping[str, int]) -> int:
    return sum(parts.values())


def _advice(config: Config, parts: Mapping[str, int], available: int) -> tuple[str, ...]:
    smaller_model = "choose a smaller model.name"
    if parts["weights"] + parts["process and reward workers"] > available:
        return (smaller_model,)
    lora = "lower model.lora_rank" if config.model.lora_rank else "set model.lora_rank (16, say)"
    smaller_critic = "lower critic.lora_rank" if config.critic.lora_rank else "set critic.lora_rank (16, say)"
    shorter = "lower rollout.max_new_tokens or rollout.max_prompt_tokens"
    smaller_pass = [] if config.train.micro_batch_tokens == "auto" else ['set train.micro_batch_tokens = "auto"']
    by_part = {
        "weights": [smaller_model],
        "gradients": [lora],
        "optimiser": [lora, 'set train.optimizer = "sgd"'],
        "reference": [lora, 'set algorithm.kl = "none"'],
        "critic": [lora if config.critic.lora_rank is None else smaller_critic, 'set critic.optimizer = "sgd"'],
        "activations": [*smaller_pass, shorter],
        "logits": [*smaller_pass, shorter],
        "vLLM": ["lower engine.memory_share"],
        "KV cache": ["lower engine.max_responses", shorter],
        "prefill and logits": ["lower engine.max_responses"],
    }
    large = [name for name in by_part if parts.get(name, 0) >= _WORTH_NAMING * _total(parts)]
    large.sort(key=lambda name: (name == "weights", -parts[name]))  # another model is the last resort
    return tuple(dict.fromkeys(advice for name in large for advice in by_part[name])) or (smaller_model,)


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
            warm_start_critic(self._learner, start)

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
