"""How much the responses of a group differ: in their answers, in each reward, and in their advantages."""

import re
import sys
from collections.abc import Sequence
from statistics import fmean

import numpy as np

from covey.rewards.markup import answer_tags, boxes, without_thinking
from covey.run.estimates import mean
from covey.types import Group, weighted_sum

_NUMBER = re.compile(r"-?\d++(?:[.,/]\d++)*+")


def final_answer(text: str) -> str:
    """A rough reading, good only for counting: the last marked answer, else tool calls, else the last number."""
    visible = without_thinking(text)
    if marks := answer_tags(visible) or boxes(visible):
        visible = marks[-1].content
    elif "<tool_call>" not in visible and "```" not in visible and (numbers := _NUMBER.findall(visible)):
        visible = numbers[-1]
    return "".join(visible.split())


def distinct_answers(groups: Sequence[Group]) -> float:
    """The mean over groups of distinct answers / K. With several turns, the answer is that of each."""
    answers = ([tuple(final_answer(turn.text) for turn in e.turns) for e in group.episodes] for group in groups)
    return fmean(len(set(own)) / len(own) for own in answers)


def reward_variety(groups: Sequence[Group]) -> dict[str, float | None]:
    """For the groups with several weighted rewards, whichever estimator the run uses."""
    figures: dict[str, list[float]] = {}
    for group in groups:
        weights = {name: weight for name, weight in group.reward_weights.items() if weight}
        graded = [group.counted_rewards(e) for e in group.episodes if group.total(e) is not None]
        if len(weights) < 2 or len(graded) < 2:
            continue
        table = np.array([[rewards.get(name) for name in weights] for rewards in graded], dtype=float)
        spreads, scores = zip(*map(_spread_and_z_scores, table.T), strict=True)
        totals = np.array([weighted_sum(weights, rewards) for rewards in graded], dtype=float)
        factors = np.array(list(weights.values()))
        own = {f"reward_spread/{name}": spread for name, spread in zip(weights, spreads, strict=True)}
        own |= {f"reward_varies/{name}": float(spread > 0) for name, spread in zip(weights, spreads, strict=True)}
        own["advantages/summed"] = _distinct(_spread_and_z_scores(totals)[1])
        own["advantages/decoupled"] = _distinct(factors @ np.array(scores))
        for name, value in own.items():
            figures.setdefault(name, []).append(value)
    return {name: mean(values) for name, values in figures.items()}


def _spread_and_z_scores(values: np.ndarray) -> tuple[float, np.ndarray]:
    """A missing value, NaN, is left out and scores 0."""
    size = float(np.abs(np.nan_to_num(values)).max()) or 1.0
    scaled = values / size  # the square of a huge reward would overflow
    present = scaled[~np.isnan(scaled)]
    if len(present) < 2 or np.ptp(present) <= 1e-12:
        return 0.0, np.zeros_like(values)
    spread = float(present.std(ddof=1))
    return min(spread * size, sys.float_info.max), np.nan_to_num((scaled - present.mean()) / spread)


def _distinct(advantages: np.ndarray) -> int:
    return 1 + int((np.diff(np.sort(advantages)) > 1e-6).sum())
