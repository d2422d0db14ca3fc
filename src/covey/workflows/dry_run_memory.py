"""A run's peak memory, from the model's architecture and the data's lengths, before any weights load."""

from collections.abc import Iterable, Mapping
from itertools import islice

import torch

from covey.config import Config
from covey.engine.footprint import sampling_memory
from covey.engine.protocol import token_limit
from covey.learner.fitting import GAPS, MemoryBudget, critic_memory, microbatch_memory, persistent_memory
from covey.model.capacity import free_memory, held_memory
from covey.model.critic import Critic
from covey.model.footprint import ModelFootprint
from covey.model.loading import empty_model
from covey.model.placement import placement_for
from covey.model.policy import Policy
from covey.model.support import as_policy
from covey.model.tower import KEPT_BYTES
from covey.run.forecast import MemoryEstimate
from covey.types import Problem
from covey.workflows.setup import Setup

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
    return parts | {"gaps in the heap": round(GAPS * _total(parts))}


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
