"""Print the table of GPU memory in docs/scaling.md, from the formulas that a dry run uses. It needs no GPU.

.venv/bin/python benchmarks/gpu/memory.py
"""

import sys
from pathlib import Path
from unittest import mock

import torch

from covey import kernels
from covey.engine.config import EngineConfig
from covey.engine.footprint import sampling_memory
from covey.kernels.gpu import GpuKernels
from covey.kernels.gpu.card import Card
from covey.learner.budget import FRAGMENTATION, MemoryBudget, microbatch_memory, persistent_memory
from covey.learner.config import TrainConfig
from covey.model.adapters import add_adapter
from covey.model.config import ModelConfig
from covey.model.footprint import ModelFootprint
from covey.model.placement import Placement
from covey.model.policy import FastPolicy
from covey.model.quantization import count_weights, quantize_base

sys.path.append(str(Path(__file__).resolve().parents[2] / "tests"))
import real_sizes

GIB = 2**30
CUDA = torch.device("cuda")
USABLE = {16: 14, 24: 22.5, 80: 78}  # GiB, less CUDA's own
PROMPT, LORA_RANK = 512, 16
FULL, FULL_8_BIT, LORA, QLORA = "All weights", "All weights, 8-bit AdamW", "LoRA", "QLoRA"
CASES = [  # cards, GB per card, model, method, new tokens, responses at once (0 for vLLM servers)
    (1, 16, "0.5B", FULL, 2048, 64),
    (1, 16, "1.5B", LORA, 2048, 64),
    (1, 16, "7B", QLORA, 1024, 32),
    (1, 24, "1.5B", FULL_8_BIT, 512, 32),
    (1, 24, "7B", LORA, 1024, 32),
    (1, 24, "7B", QLORA, 4096, 32),
    (1, 80, "1.5B", FULL, 4096, 256),
    (1, 80, "7B", LORA, 8192, 64),
    (1, 80, "32B", LORA, 1024, 16),
    (1, 80, "32B", QLORA, 4096, 32),
    (8, 80, "7B", FULL, 16384, 32),
    (16, 80, "32B", FULL, 16384, 0),
]


def peak(cards: int, usable: float, size: str, method: str, response: int, responses: int) -> float:
    """Return the estimated peak bytes on each card. float16 and bfloat16 take the same room."""
    model = real_sizes.model(size, "meta")
    if method in (LORA, QLORA):
        with torch.device("meta"):
            model = add_adapter(model, ModelConfig(lora_rank=LORA_RANK))
    if method == QLORA:
        quantize_base(model, torch.device("meta"))
    policy = FastPolicy(model, Placement(CUDA, torch.bfloat16))
    train = TrainConfig(optimizer="adamw-8bit" if method == FULL_8_BIT else "adamw")
    footprint = ModelFootprint.of(policy)
    state = (footprint.weights + sum(persistent_memory(footprint, train, reference=False).values())) / cards
    copy = sampling = 0
    if responses:
        parts = sampling_memory(policy, CUDA, EngineConfig(max_responses=responses), 512, 8, PROMPT, response)
        if cards > 1:  # each rank then keeps a whole copy all the time
            copy, parts["packed weights"] = 2 * count_weights(policy), 0
        sampling = (1 + FRAGMENTATION) * sum(parts.values())
    gathered = footprint.gathered if cards > 1 else 0
    budget = MemoryBudget(footprint, train, CUDA, int(usable - state - copy - gathered))
    tokens = budget.size.largest(PROMPT, response, 8, 64, True)
    one_pass = sum(microbatch_memory(footprint, tokens, budget.recomputes(tokens)).values())
    return state + copy + max(sampling, gathered + (1 + FRAGMENTATION) * one_pass)


if __name__ == "__main__":
    for cards, card, size, method, response, responses in CASES:
        usable = USABLE[card] * GIB
        with mock.patch.object(kernels, "_choose", return_value=GpuKernels(Card(memory=int(usable)))):
            needed = peak(cards, usable, size, method, response, responses)
        figure = f"{needed / GIB:.1f}" + ", which does not fit" * (needed > usable)
        row = f"{cards} × {card} GB", size, method, f"{response:,}", responses or "vLLM servers", figure
        print("|", " | ".join(map(str, row)), "|", flush=True)
