"""Replaying a run's first update in plain transformers, one unpadded call at a time."""

from itertools import islice

import runs
import tiny
import torch
from transformers import AutoModelForCausalLM

ONE_STEP = {"steps": 1, "learning_rate": 1.0, "adam_eps": 1.0, "max_grad_norm": 0.0}
"""`[train]` for a run to replay. Adam's first step is then −g / (|g| + 1), which keeps the gradient's size."""


def pieces_of(turn):
    """The context and the sampled tokens of each piece of a logged turn. One that did not fork is a single piece."""
    ids, pieces = iter(turn["response_ids"]), turn.get("pieces", [{"after": [], "tokens": len(turn["response_ids"])}])
    return [([*turn["prompt_ids"], *piece["after"]], list(islice(ids, piece["tokens"]))) for piece in pieces]


def assert_update_matches(run, model_path):
    """Check a run of `ONE_STEP`, with an advantage per episode and no KL, against the textbook policy gradient."""
    assert ONE_STEP.items() <= run.config["train"].items()
    model = AutoModelForCausalLM.from_pretrained(model_path, dtype=torch.float32).eval()
    rollout, episodes = run.config["rollout"], [e for e in run.episodes if e["turns"][0]["response_ids"]]
    assert any(episode["advantage"] for episode in episodes), "nothing was learnt, so nothing would be checked"
    sums, lengths = [], []
    for episode in episodes:
        pieces = [piece for turn in episode["turns"] for piece in pieces_of(turn)]
        scored = [tiny.logprobs(model, *piece, rollout["temperature"])[0] for piece in pieces]
        sums.append(-episode["advantage"] * torch.cat(scored).sum())
        lengths.append(sum(map(len, scored)))
    sums, lengths = torch.stack(sums), torch.tensor(lengths)
    {
        "token-mean": sums.sum() / lengths.sum(),
        "sequence-mean": (sums / lengths).mean(),
        "sequence-sum": sums.mean(),
        "constant-length": sums.mean() / rollout["max_new_tokens"],
    }[run.config["algorithm"]["objective"]["aggregation"]].backward()

    trained = runs.weights(run.model_path)
    for name, weight in model.named_parameters():
        expected = -weight.grad / (weight.grad.abs() + 1)
        torch.testing.assert_close(trained[name] - weight.detach(), expected, atol=2e-5, rtol=1e-3)
    # The learner gives each token the probability that it was drawn with, so it has the context that it was drawn in.
    assert run.metrics[0]["sampler_gap"] < 1e-4
