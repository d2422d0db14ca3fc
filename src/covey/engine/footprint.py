"""What the engines take in memory beside the weights."""

import torch

from covey.engine.cache import FIRST_CAPACITY
from covey.engine.config import EngineConfig
from covey.engine.local import WORTH_PACKING, prompt_slots
from covey.engine.prefill import PREFILL_TOKENS
from covey.engine.static.engine import suits_static
from covey.engine.static.session import capacity_for
from covey.model.footprint import ModelFootprint
from covey.model.fused import can_fuse
from covey.model.policy import FastPolicy, Policy


def sampling_memory(
    policy: Policy, device: torch.device, config: EngineConfig, prompts: int, samples: int, prompt: int, response: int
) -> dict[str, int]:
    """Bytes, for `samples` responses to each of `prompts` prompts, if all have the lengths given."""
    footprint = ModelFootprint.of(policy)
    rows = min(config.max_responses, prompts * samples)
    prefilled = min(min(prompts, -(-rows // samples)) * prompt, PREFILL_TOKENS + prompt)
    if not isinstance(policy, FastPolicy):
        prefilled, cached, packed = rows * prompt, rows * (prompt + response), 0
    elif suits_static(policy):
        cached = prefilled + rows * capacity_for(prompt + response)
        packed = footprint.trained // 2 if policy.placement.rounds else 0
    else:
        outgrown = response // 2 if response > FIRST_CAPACITY else 0  # a cache that doubles is copied
        cached = prompt_slots(prompts, rows, samples) * prompt + prefilled + rows * (response + outgrown)
        packed = footprint.weights if response >= WORTH_PACKING and can_fuse(policy, device) else 0
    return {
        "KV cache": cached * footprint.keys_and_values,
        "packed weights": packed,
        "prefill and logits": prefilled * footprint.scratch + 3 * rows * footprint.logits,
    }
