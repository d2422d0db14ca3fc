"""Steps on fixed episodes. Run by torchrun, each rank saves what it ends with; the test repeats them in one process."""

import random
import sys
import tempfile
from pathlib import Path
from unittest.mock import patch

import tiny
import tiny_vision
import torch
from episodes import group, turn

import covey
from covey.learner import fsdp
from covey.learner.config import CriticConfig, TrainConfig
from covey.learner.learner import Learner
from covey.model.adapters import add_adapter
from covey.model.config import ModelConfig
from covey.model.support import as_policy
from covey.training.loop import learn
from covey.utils.distributed import process_group

FITTED = {"head": "least-squares", "learning_rate": 0.1}
CASES = {
    f"{preset}-{'lora' if rank else 'full'}": {"preset": preset, "lora_rank": rank}
    for preset in ("grpo", "lpo-forward", "gdpo", "evpo")
    for rank in (0, 2)
} | {
    "later-updates": {"preset": "lpo-forward", "train": {"updates": 2, "epochs": 2}},
    "reference-and-clipping": {
        "parts": {"kl": 0.5, "entropy_bonus": 0.1},
        "train": {"epochs": 2, "max_grad_norm": 0.1},
    },
    "base-too-large": {"lora_rank": 2, "replicated_fraction": -1},
    "one-group": {"groups": 1},
    "nothing-to-learn": {"groups": 1, "equal_rewards": True},
    "plain-path": {"architecture": "granitemoe", "preset": "ppo"},
    "gpt2": {"architecture": "gpt2", "parts": {"objective": {"name": "gspo", "aggregation": "constant-length"}}},
    "gemma2": {"architecture": "gemma2", "parts": {"objective": {"name": "tpo", "score": "mean"}}},
    "experts": {"architecture": "gpt_oss"},
    "experts-lora": {"architecture": "qwen3_moe", "lora_rank": 2, "preset": "ppo"},
    "least-squares": {"preset": "ppo", "critic": FITTED, "steps": 3},
    "least-squares-lora": {"preset": "evpo", "critic": FITTED, "steps": 3, "lora_rank": 2},
    "trained-tower": {"pictures": True},
}


def groups(model, count, equal_rewards):
    """The first is far longer than the rest, and has two turns, so its rank has more passes. The last has no signal."""
    rng, made = random.Random(0), []
    for number in range(count):
        prompt, turns = [0, *rng.choices(range(4, 40), k=rng.randint(3, 9))], []
        for _ in range(4):
            response = rng.choices(range(4, 40), k=rng.randint(1, 4) if number else rng.randint(15, 30))
            asked = [(prompt, response)] if number else [(prompt, response), ([*prompt, *response, 7], [8, 9])]
            turns.append(tuple(turn(*each, tiny.logprobs(model, *each)[0].tolist()) for each in asked))
        flat = equal_rewards or number == 3
        rewards = {"right": [1, 0, 0, number % 2], "brief": [rng.random() for _ in range(4)]}
        made.append(group({name: [1] * 4 for name in rewards} if flat else rewards, turns, [1, 0.3]))
    return made


def with_text(case):
    model = tiny.model(case.get("architecture", "llama"))
    batch = groups(model, case.get("groups", 4), case.get("equal_rewards", False))
    if case.get("lora_rank"):
        model = add_adapter(model, ModelConfig(lora_rank=case["lora_rank"]))
    return as_policy(model, True)[0], batch


def with_pictures(ranks):
    """One rank has two pictures, and another none."""
    with tempfile.TemporaryDirectory() as own:
        folder = ranks.run_on_main(
            lambda: tiny_vision.save(own, "qwen2_5_vl")
        )  # transformers saves only on the first rank
        policy, renderer = tiny_vision.opened(folder, train_vision=True)
        ranks.gather("loaded")
    asked = tiny_vision.problem(tiny_vision.random_image(0), tiny_vision.random_image(1)), tiny_vision.problem("1+1=")
    turns = [[turn(renderer.encode(each), [5 + k, 9], ()) for k in range(4)] for each in asked]
    return policy, [group({"right": [1, 0, 0, 1]}, own, [1]) for own in turns]


def outcome(case, ranks):
    """How each weight of the policy and the critic has moved after a few steps, and the steps' metrics."""
    policy, batch = with_pictures(ranks) if case.get("pictures") else with_text(case)
    train = {"optimizer": "sgd", "learning_rate": 0.02, "max_grad_norm": 0, "micro_batch_tokens": 40}
    algorithm = covey.preset(case.get("preset", "grpo"), **case.get("parts", {}))
    config = TrainConfig(**train | case.get("train", {}))
    policy.staged = ranks.size > 1
    with patch.object(fsdp, "_REPLICATED_FRACTION", case.get("replicated_fraction", 0.5)):
        critic = CriticConfig(**case.get("critic", {"head": "gradient"}))
        learner = Learner(policy, algorithm, config, 1.0, 30, critic, ranks=ranks)

    def weights():
        critic = learner.critic.model.trained() if learner.critic else {}
        whole = {name: weight.full_tensor() if ranks.size > 1 else weight for name, weight in critic.items()}
        both = {"policy": dict(learner.policy.whole_weights()), "critic": whole}
        return {role: torch.cat([w.detach().flatten() for w in own.values()]) for role, own in both.items() if own}

    before = weights()
    metrics = [learn(learner, batch, step).metrics for step in range(1, case.get("steps", 2) + 1)]
    held = sum(fsdp.local(w).numel() for w in learner.policy.parameters())
    return {"moved": {role: now - before[role] for role, now in weights().items()}, "metrics": metrics, "held": held}


if __name__ == "__main__":
    with process_group("cpu") as ranks:
        torch.save({name: outcome(case, ranks) for name, case in CASES.items()}, Path(sys.argv[1]) / f"{ranks.rank}.pt")
