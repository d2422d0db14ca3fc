"""Metrics of sampled groups: rewards, lengths, turns and diversity."""

import re
import sys
from collections import Counter
from collections.abc import Iterable, Sequence
from statistics import fmean

import numpy as np

from covey.rewards.markup import answer_tags, boxes, without_thinking
from covey.rewards.results import ENVIRONMENT
from covey.rewards.success import SuccessCriterion
from covey.rollout.worker import Rollout
from covey.run.statistics import mean
from covey.types import Episode, Group, Turn, weighted_sum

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


def reward_means(groups: Sequence[Group]) -> dict[str, float | None]:
    """Each reward's mean, counting a failure as its worst value. None for a reward that gave no value at all."""
    names = dict.fromkeys(name for group in groups for name in group.reward_weights)
    given = {name for g in groups for e in g.episodes for name, value in e.rewards.items() if value is not None}
    return {name: reward_mean(groups, name) if name in given else None for name in names}


def reward_mean(groups: Sequence[Group], name: str) -> float | None:
    return mean((g.worst_rewards if name in e.failed else e.rewards).get(name) for g in groups for e in g.episodes)


def rollout_metrics(rollout: Rollout, judge: SuccessCriterion, sources: Sequence[str]) -> dict[str, float | None]:
    """Over everything that was sampled, so that a filter does not flatter them."""
    groups = judge.judged(rollout.groups)  # a filter's rounds become one batch
    episodes = [episode for group in groups for episode in group.episodes]
    failures = Counter(failure.reward for failure in rollout.failures if failure.reward != ENVIRONMENT)
    figures = _reward_figures(groups, judge) | {
        "entropy": mean(value for episode in episodes for turn in episode.turns for value in _entropies(turn)),
        "length/mean": mean(episode.length for episode in episodes),
        "length/max": max(episode.length for episode in episodes),
        "truncated": mean(episode.truncated for episode in episodes),
        "tokens/sampled": sum(episode.length for episode in episodes),
        "groups/sampled": len(groups),
        "groups/constant": mean(len({group.total(e) for e in group.episodes} - {None}) < 2 for group in groups),
        "answers/distinct": distinct_answers(groups),
        **reward_variety(groups),
        **turn_metrics(episodes),
        "reward_failures": failures.total(),
        **{f"reward_failures/{name}": count for name, count in failures.items()},
    }
    for source in sources if len(sources) > 1 else ():
        own = [group for group in groups if group.problem.source == source]
        figures[f"source/{source}/groups"] = len(own)
        figures |= {f"source/{source}/{name}": value for name, value in _reward_figures(own, judge).items()}
    return figures


def turn_metrics(episodes: Sequence[Episode]) -> dict[str, float | None]:
    """Of the episodes that had an environment, if any had."""
    if not (played := [episode for episode in episodes if episode.ending is not None]):
        return {}
    whole = [episode for episode in played if episode.ending != "failed"]
    return {
        "turns/mean": mean(len(episode.turns) for episode in whole),
        "invalid": mean(turn.invalid for episode in whole for turn in episode.turns),
        "out_of_turns": mean(episode.ending == "turns" for episode in whole),
        "out_of_tokens": mean(episode.ending == "tokens" for episode in whole),
        "environment_failures": len(played) - len(whole),
    }


def _entropies(turn: Turn) -> Iterable[float]:
    """Where the engine gives none, −log π of the drawn tokens has the same mean."""
    return turn.entropies or (-logprob for logprob in turn.logprobs)


def _reward_figures(groups: Sequence[Group], judge: SuccessCriterion) -> dict[str, float | None]:
    sources = dict.fromkeys(group.problem.source for group in groups)
    by_source = ([group for group in groups if group.problem.source == source] for source in sources)
    right_or_wrong = [group for own in by_source if judge.has_accuracy(own) for group in own]
    return {
        "reward/mean": mean(group.total(episode) for group in groups for episode in group.episodes),
        **{f"reward/{name}": value for name, value in reward_means(groups).items()},
        "accuracy": mean(outcome for group in right_or_wrong for outcome in group.outcomes),
    }
