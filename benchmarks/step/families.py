"""Time a GRPO step of a random model of about 150M weights on the fast path and on the plain one.

    python benchmarks/step/families.py --toolrl rlla_4k/test.parquet [--model hybrid]

Each path runs in a process of its own, on the `tool` workload. The first step warms up, and is not counted.
"""

import argparse
import statistics
import tempfile
from pathlib import Path

from turn_taking import Arm, run_alone
from workloads import MAX_NEW_TOKENS, MODEL, load_prompts

SHAPES = {
    "experts": {
        "model_type": "qwen3_moe",
        "hidden_size": 512,
        "num_attention_heads": 8,
        "num_experts": 32,
        "num_experts_per_tok": 4,
        "moe_intermediate_size": 192,
        "norm_topk_prob": True,
    },
    "hybrid": {
        "model_type": "qwen3_5_text",
        "hidden_size": 768,
        "num_attention_heads": 12,
        "intermediate_size": 2816,
        "layer_types": ["linear_attention", "linear_attention", "linear_attention", "full_attention"] * 3,
        "linear_num_key_heads": 12,
        "linear_num_value_heads": 12,
        "linear_key_head_dim": 64,
        "linear_value_head_dim": 64,
    },
}
COMMON = {"num_hidden_layers": 12, "num_key_value_heads": 2, "head_dim": 64, "tie_word_embeddings": True}


def save_random_model(shape: str, folder: Path) -> int:
    """Save a random model with the default model's tokenizer, and return how many weights it has."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    tokens = {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id}
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**SHAPES[shape], **COMMON, **tokens))
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return model.num_parameters()


def median_seconds(job: dict) -> dict[str, float]:
    """Run a job, and return the median seconds of its warm steps: in all, sampling and learning."""
    steps = run_alone(Arm("run_covey.py", job), job["steps"])["steps"][1:]
    return {part: statistics.median(step[part] for step in steps) for part in ("step", "sample", "learn")}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--toolrl", type=Path, required=True, help="ToolRL's rlla_4k/test.parquet")
    parser.add_argument("--model", choices=SHAPES, default="experts")
    parser.add_argument("--prompts", type=int, default=1, help="prompts per step, with 8 responses each")
    parser.add_argument("--steps", type=int, default=3, help="warm steps")
    parser.add_argument("--lora-rank", type=int, default=0)
    args = parser.parse_args()

    seconds = {}
    with tempfile.TemporaryDirectory() as folder:
        weights = save_random_model(args.model, Path(folder, "model"))
        for path in ("fast", "plain"):
            job = {
                "model": str(Path(folder, "model")),
                "prompts": load_prompts("tool", args.toolrl, (1 + args.steps) * args.prompts),
                "prompts_per_step": args.prompts,
                "max_new_tokens": MAX_NEW_TOKENS["tool"],
                "steps": 1 + args.steps,
                "covey": {"model": {"fast_path": path == "fast", "lora_rank": args.lora_rank}},
            }
            seconds[path] = median_seconds(job)
    print(f"\n{args.model}, {weights / 1e6:.0f}M weights, {args.prompts} × 8 responses; median of {args.steps} steps")
    for part, fast in seconds["fast"].items():
        plain = seconds["plain"][part]
        print(f"{part:>7}: fast {fast:6.2f} s, plain {plain:6.2f} s, {plain / fast:.1f}×")


if __name__ == "__main__":
    main()
