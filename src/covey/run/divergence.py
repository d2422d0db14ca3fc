"""The held-out KL to the teacher, as `evals.jsonl` has it under `teacher_kl`.

It is KL(student ‖ teacher) in nats per token, estimated on the student's own samples as the sum of log p_student −
log p_teacher over all tokens, divided by their number. A mean of each problem's own ratio would be biased, because a
response's length depends on its tokens. So each problem's score is its term in the linearised ratio (the delta method).
The scores average to the estimate, and give it an interval over problems.
"""

import math
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

from covey.run.statistics import mean_interval

TEACHER_KL = "teacher_kl"
"""The key in `evals.jsonl`, and in `metrics.jsonl` for each step's batch."""
NEGATIVE_KL = "−KL to the teacher"
"""What stands in a success rule for a set with no reward. It is negated so that a higher score is always better."""

_UNBOUNDED = (-math.inf, math.inf)  # an estimate of a KL near 0 may be negative


def estimate_kl(log_ratios: Sequence[float], tokens: Sequence[int]) -> dict[str, Any]:
    """Return `avg`, `interval` and `scores`, from each problem's summed log-ratio and number of tokens."""
    kl, mean_tokens = sum(log_ratios) / sum(tokens), fmean(tokens)
    scores = [kl + (total - kl * count) / mean_tokens for total, count in zip(log_ratios, tokens, strict=True)]
    return {"avg": kl, "interval": mean_interval(scores, _UNBOUNDED), "scores": scores}


def kl_change(before: Mapping[str, Any], after: Mapping[str, Any]) -> dict[str, Any]:
    """Return `avg` and `interval` of the change between two results of `estimate_kl`, paired by problem."""
    differences = [new - old for old, new in zip(before["scores"], after["scores"], strict=True)]
    return {"avg": fmean(differences), "interval": mean_interval(differences, _UNBOUNDED)}


def negated(estimate: Mapping[str, Any]) -> dict[str, Any]:
    """Return a KL, or a change in one, with the sign for which higher is better."""
    interval = estimate["interval"]
    return {"avg": -estimate["avg"], "interval": interval and (-interval[1], -interval[0])}


def as_score(kl: Mapping[str, Any]) -> dict[str, Any]:
    """Return the keys of `evals.jsonl` that make the KL the score of a set with no reward."""
    no_outcomes = {"pass_at": None, "pass_at_interval": None, "worst_score": None, "ungraded": 0}
    rule = {"reward": NEGATIVE_KL, "at_least": 1.0, "mean": True}
    return {**negated(kl), "scores": [-score for score in kl["scores"]], "rule": rule, **no_outcomes}


def is_judged_by_kl(line: Mapping[str, Any]) -> bool:
    """Whether an evaluation's set has no reward, so that its score is the negated KL."""
    return bool(line.get("rule", {}).get("reward") == NEGATIVE_KL)
