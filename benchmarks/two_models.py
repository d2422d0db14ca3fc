"""What decoding with a base and a tuned model costs beside decoding with the tuned one alone.

The tuned model is the base with noise in its weights, or with a random LoRA adapter. No response stops early, so
every arm writes as many tokens. The arms take turns, so that a change in the machine's speed falls on all of them.
"""

import argparse
import tempfile
import time
from statistics import fmean, median

import torch
from peft import LoraConfig, get_peft_model

from covey.chat_format.renderer import ChatRenderer
from covey.engine.build import build_engine, build_guided_engine
from covey.engine.config import EngineConfig, GuideConfig
from covey.engine.protocol import Request, Sampling
from covey.model.config import ModelConfig
from covey.model.info import ModelInfo, read_model_info
from covey.model.loading import load_full_weights, save_model
from covey.model.pair import load_pair
from covey.types import Problem
from covey.utils.malloc import reusing_memory

GUIDES = {
    "Δlog p gate": GuideConfig(),
    "KL gate": GuideConfig(gate="kl", tau=0.1),
    "always fires": GuideConfig(gate="random", tau=1),
}


def save_tuned(base: ModelInfo, folder: str, lora: bool) -> ModelInfo:
    torch.manual_seed(0)
    model = load_full_weights(base)
    if lora:
        model = get_peft_model(model, LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"))
    for name, weight in model.named_parameters():
        if "lora_B" in name or not lora:
            weight.data += torch.randn_like(weight) * 0.01
    save_model(model, base, folder)
    return read_model_info(ModelConfig(name=folder))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--prompts", type=int, default=4)
    parser.add_argument("--samples", type=int, default=8)
    parser.add_argument("--tokens", type=int, default=32)
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()

    config = ModelConfig(name=args.model)
    base = read_model_info(config)
    renderer, sampling = ChatRenderer(config, base), Sampling(max_new_tokens=args.tokens, stop_ids=frozenset())
    prompts = [renderer.encode(Problem(id="", prompt=f"What is {47 + n} + 38?")) for n in range(args.prompts)]
    requests = [
        Request(prompt_ids=ids, seeds=tuple(range(n, n + 100 * args.samples, 100))) for n, ids in enumerate(prompts)
    ]

    def timed(engine):
        started = time.perf_counter()
        groups = engine.generate(requests, sampling)
        return time.perf_counter() - started, fmean(len(c.fired) / args.tokens for group in groups for c in group)

    print("| tuned model | decoding | fired | seconds | against one model (range) |\n|---|---|---|---|---|")
    for kind, guides in (("full", GUIDES), ("LoRA", dict(list(GUIDES.items())[:1]))):
        with tempfile.TemporaryDirectory() as folder, reusing_memory():
            pair, _ = load_pair(config, base, save_tuned(base, folder, kind == "LoRA"))
            engines = {"one model": build_engine(pair.tuned, EngineConfig(), None)}
            engines |= {name: build_guided_engine(pair, guide, EngineConfig(), None) for name, guide in guides.items()}
            timed(engines["Δlog p gate"])  # a warm-up
            repeats = [{name: timed(engine) for name, engine in engines.items()} for _ in range(args.repeats)]
        for name in engines:
            ratios = [each[name][0] / each["one model"][0] for each in repeats]
            seconds, fired = median(each[name][0] for each in repeats), repeats[0][name][1]
            against = f"{median(ratios):.2f}× ({min(ratios):.2f} to {max(ratios):.2f})" if name in guides else ""
            print(f"| {kind} | {name} | {fired:.0%} | {seconds:.1f} | {against} |", flush=True)


if __name__ == "__main__":
    main()
