"""A response as two models see it. Its fields are the keys of a line of `tokens.jsonl`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

Author = Literal["base", "tuned", "given"]
Alternative = tuple[int, str, float]
"""A token's id, its text and its probability."""

MEASURES = {
    "delta_logp": "Δlog p",
    "base_entropy": "base entropy",
    "tuned_entropy": "tuned entropy",
    "kl_tuned_base": "KL(tuned ‖ base)",
    "kl_base_tuned": "KL(base ‖ tuned)",
}


@dataclass(frozen=True, kw_only=True)
class DiffText:
    problem_id: str
    author: Author
    turn: int = 0
    outcome: float | None = None
    failed: bool = False
    """Whether a reward or the environment raised an error or timed out on its episode."""
    truncated: bool = False
    prompt: str
    response: str
    prompt_ids: tuple[int, ...]
    response_ids: tuple[int, ...]


@dataclass(frozen=True, kw_only=True)
class ScoredText(DiffText):
    """Each of these has an entry for every token of the response."""

    tokens: Sequence[str]
    """A character of several tokens is given with the last of them."""
    delta_logp: Sequence[float]
    base_logp: Sequence[float]
    tuned_logp: Sequence[float]
    base_entropy: Sequence[float]
    tuned_entropy: Sequence[float]
    kl_tuned_base: Sequence[float]
    kl_base_tuned: Sequence[float]
    base_top: Sequence[Sequence[Alternative]]
    tuned_top: Sequence[Sequence[Alternative]]
