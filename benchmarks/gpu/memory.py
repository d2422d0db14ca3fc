"""Print the table of GPU memory in docs/scaling.md, from the formulas that a dry run uses. It needs no GPU.

.venv/bin/python benchmarks/gpu/memory.py
"""

import sys
from pathlib import Path

import torch

from covey.engine.config import EngineConfig
from covey.engine.footprint import sampling_memory
from covey.learner.budget import FRAGMENTATION, MemoryBudget, microbatch_memory, persistent_memory
from covey.learner.config import TrainConfig
from covey.model.adapters import add_adapter
from covey.model.config import ModelConfig
from covey.model.footprint import ModelFootprint
from covey.model.placement import Placement
from covey.model.support import as_policy

sys.path.append(str(Path(__file__).resolve().parents[2] / "tests"))
import real_sizes

GIB = 2**30
CUDA = torch.device("cuda")
USABLE = {24: 22.5, 80: 78}  # GiB, less CUDA's own
PROMPT = 512
CASES = [  # model, card, cards, LoRA rank, new tokens, responses at once (0 for vLLM servers)
    ("1.5B", 24, 1, 16, 4096, 64),
    ("1.5B", 24, 2, 0, 1024, 64),
    ("1.5B", 80, 1, 0, 4096, 256),
    ("7B", 24, 1, 16, 1024, 32),
    ("7B", 24, 4, 16, 8192, 0),
    ("7B", 80, 1, 16, 8192, 64),
    ("7B", 80, 4, 0, 4096, 64),
    ("7B", 80, 8, 0, 16384, 32),
    ("32B", 24, 8, 16, 4096, 0),
    ("32B", 80, 1, 16, 1024, 16),
    ("32B", 80, 8, 16, 16384, 0),
    ("32B", 80, 16, 0, 16384, 0),
]


def row(size: str, card: int, cards: int, rank: int, response: int, responses: int) -> list[object]:
    model = real_sizes.model(size, "meta")
    with torch.device("meta"):
        model = add_adapter(model, ModelConfig(lora_rank=rank)) if rank else model
    policy, _ = as_policy(model, True, Placement(CUDA, torch.bfloat16))
    footprint, usable = ModelFootprint.of(policy), USABLE[card] * GIB
    state = (footprint.weights + sum(persistent_memory(footprint, TrainConfig(), reference=False).values())) / cards
    copy = sampling = 0
    if responses:
        parts = sampling_memory(policy, CUDA, EngineConfig(max_responses=responses), 512, 8, PROMPT, response)
        if cards > 1:  # each rank then keeps a whole copy all the time
            copy, parts["packed weights"] = 2 * sum(weight.numel() for weight in policy.parameters()), 0
        sampling = (1 + FRAGMENTATION) * sum(parts.values())
    gathered = footprint.gathered if cards > 1 else 0
    fit = MemoryBudget(footprint, TrainConfig(), CUDA, int(usable - state - copy - gathered))
    tokens = fit.size.largest(PROMPT, response, 8, 64, True)
    learning = gathered + (1 + FRAGMENTATION) * sum(
        microbatch_memory(footprint, tokens, fit.recomputes(tokens)).values()
    )
    figures = [state, copy, sampling, learning, state + copy + max(sampling, learning)]
    if figures[-1] > usable:
        print("This does not fit:", file=sys.stderr)
    return [
        size,
        f"{cards} × {card} GB",
        rank or "0",
        f"{response:,}",
        responses or "vLLM servers",
        *(f"{figure / GIB:.1f}" if figure else "" for figure in figures),
        "yes" if fit.recomputes(PROMPT + response) else "",
    ]


if __name__ == "__main__":
    for case in CASES:
        print("|", " | ".join(map(str, row(*case))), "|", flush=True)
