"""What a card can do at best, as measured, and how much of that a step of a Qwen2-shaped model needs."""

import time
from collections.abc import Callable

import torch

BYTES = 2  # per weight, key and value


def measure_card(device: torch.device) -> dict:
    """Return the memory bandwidth of a copy, counting bytes read and written, and the rate of a bfloat16 product."""
    on_gpu = device.type == "cuda"
    size, side = (2**30, 8192) if on_gpu else (2**22, 128)
    source, target = torch.zeros(2, size, dtype=torch.uint8, device=device)
    left, right = torch.randn(2, side, side, dtype=torch.bfloat16, device=device)  # zeros would multiply faster
    return {
        "name": torch.cuda.get_device_name(device) if on_gpu else "CPU",
        "memory_gib": torch.cuda.get_device_properties(device).total_memory / 2**30 if on_gpu else 0,
        "bytes_per_second": 2 * size / _seconds(lambda: target.copy_(source), device),
        "flops_per_second": 2 * side**3 / _seconds(lambda: left @ right.T, device),
    }


def _seconds(work: Callable[[], object], device: torch.device, repeats: int = 30) -> float:
    for _ in range(2):  # the first round warms up
        started = time.perf_counter()
        for _ in range(repeats):
            work()
        getattr(torch, device.type).synchronize()
    return (time.perf_counter() - started) / repeats


def _weights(shape: tuple[int, ...], vocabulary: int) -> tuple[int, int]:
    """Return the number of weights in the layers' products, and in the head."""
    hidden, inner, layers, heads, key_heads = shape
    return layers * hidden * (2 * hidden + 2 * key_heads * (hidden // heads) + 3 * inner), hidden * vocabulary


def _lengths(groups: list[dict]) -> list[tuple[int, list[int]]]:
    return [(len(group["prompt"]), [len(response) for response in group["responses"]]) for group in groups]


def sampling_bytes(shape: tuple[int, ...], vocabulary: int, groups: list[dict]) -> int:
    """Return the fewest bytes that decoding reads. A pass reads the weights, each prompt once, and each row's keys."""
    hidden, _, layers, heads, key_heads = shape
    lengths = _lengths(groups)
    keys = sum(prompt * max(own) + sum(n * (n - 1) // 2 for n in own) for prompt, own in lengths)
    passes = max(max(own) for _, own in lengths)
    return BYTES * (passes * sum(_weights(shape, vocabulary)) + keys * layers * 2 * key_heads * (hidden // heads))


def learning_flops(shape: tuple[int, ...], vocabulary: int, groups: list[dict]) -> int:
    """Return the operations of a forward and a backward pass, with each prompt once and nothing computed twice."""
    (hidden, _, layers, *_), (body, head), lengths = shape, _weights(shape, vocabulary), _lengths(groups)
    prompts, responses = sum(prompt for prompt, _ in lengths), sum(sum(own) for _, own in lengths)
    pairs = sum(prompt**2 // 2 + sum(n * prompt + n**2 // 2 for n in own) for prompt, own in lengths)
    return 6 * ((prompts + responses) * body + responses * head) + 12 * layers * hidden * pairs
