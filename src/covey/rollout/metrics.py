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
from covey.rollout.worker import SampledGroups
from covey.run.statistics import mean
from covey.types import Episode, Group, Turn, weighted_sum

_NUMBER = re.compile(r"-?\d++(?:[.,/]\d++)*+")


def final_answer(text: str) -> str:
    """Extract a rough answer for counting: the last marked answer, else the tool calls or code, else the last
    number."""
    visible = without_thinking(text)
    if marks := answer_tags(visible) or boxes(visible):
        visible = marks[-1].content
    elif "<tool_call>" not in visible and "```" not in visible and (numbers := _NUMBER.findall(visible)):
        visible = numbers[-1]
    return "".join(visible.split())


def distinct_answers(groups: Sequence[Group]) -> float:
    """Return the mean fraction of distinct answers per group. With several turns, an answer is that of every turn."""
    answers = ([tuple(final_answer(turn.text) for turn in e.turns) for e in group.episodes] for group in groups)
    return fmean(len(set(own)) / len(own) for own in answers)


def reward_variety(groups: Sequence[Group]) -> dict[str, float | None]:
    """Return how much each reward varies within groups, and how many distinct advantages result.

    Only groups with several weighted rewards count. The result does not depend on the run's advantage estimator.
    """
    metrics: dict[str, list[float]] = {}
    for group in groups:
        weights = {name: weight for name, weight in group.reward_weights.items() if weight}
        graded = [group.counted_rewards(e) for e in group.episodes if group.total(e) is not None]
        if len(weights) < 2 or len(graded) < 2:
            continue
        table = np.array([[rewards.get(name) for name in weights] for rewards in graded], dtype=float)
        stds, scores = zip(*map(_std_and_z_scores, table.T), strict=True)
        totals = np.array([weighted_sum(weights, rewards) for rewards in graded], dtype=float)
        factors = np.array(list(weights.values()))
        own = {f"reward_spread/{name}": std for name, std in zip(weights, stds, strict=True)}
        own |= {f"reward_varies/{name}": float(std > 0) for name, std in zip(weights, stds, strict=True)}
        own["advantages/summed"] = _count_distinct(_std_and_z_scores(totals)[1])
        own["advantages/decoupled"] = _count_distinct(factors @ np.array(scores))
        for name, value in own.items():
            metrics.setdefault(name, []).append(value)
    return {name: mean(values) for name, values in metrics.items()}


def _std_and_z_scores(values: np.ndarray) -> tuple[float, np.ndarray]:
    """Return the sample standard deviation and the z-scores. A NaN is left out, and its z-score is 0."""
    size = float(np.abs(np.nan_to_num(values)).max()) or 1.0
    scaled = values / size  # the square of a huge reward would overflow
    present = scaled[~np.isnan(scaled)]
    if len(present) < 2 or np.ptp(present) <= 1e-12:
        return 0.0, np.zeros_like(values)
    std = float(present.std(ddof=1))
    return min(std * size, sys.float_info.max), np.nan_to_num((scaled - present.mean()) / std)


def _count_distinct(advantages: np.ndarray) -> int:
    return 1 + int((np.diff(np.sort(advantages)) > 1e-6).sum())


def reward_means(groups: Sequence[Group]) -> dict[str, float | None]:
    """Return each reward's mean, counting a failure as its worst value. It is None for a reward that gave no value."""
    names = dict.fromkeys(name for group in groups for name in group.reward_weights)
    given = {name for g in groups for e in g.episodes for name, value in e.rewards.items() if value is not None}
    return {name: reward_mean(groups, name) if name in given else None for name in names}


def reward_mean(groups: Sequence[Group], name: str) -> float | None:
    return mean((g.worst_rewards if name in e.failed else e.rewards).get(name) for g in groups for e in g.episodes)


def rollout_metrics(
    rollout: SampledGroups, criterion: SuccessCriterion, sources: Sequence[str]
) -> dict[str, float | None]:
    """Return a step's sampling metrics. They include the groups that a filter dropped, so filtering does not bias
    them."""
    groups = criterion.judged(rollout.groups)  # a filter's rounds become one batch
    episodes = [episode for group in groups for episode in group.episodes]
    compared = [group for own in rollout.branches for group in own] or groups
    failures = Counter(failure.reward for failure in rollout.failures if failure.reward != ENVIRONMENT)
    metrics = _reward_metrics(groups, criterion) | {
        "entropy": mean(value for episode in episodes for turn in episode.turns for value in _entropies(turn)),
        "length/mean": mean(episode.length for episode in episodes),
        "length/max": max(episode.length for episode in episodes),
        "truncated": mean(episode.truncated for episode in episodes),
        "tokens/sampled": rollout.tokens or sum(episode.length for episode in episodes),
        "groups/sampled": len(groups),
        "groups/constant": mean(len(set(map(g.total, g.episodes)) - {None}) < 2 for g in compared if g.reward_weights),
        "answers/distinct": distinct_answers(compared),
        **reward_variety(compared),
        **turn_metrics(episodes),
        "reward_failures": failures.total(),
        **{f"reward_failures/{name}": count for name, count in failures.items()},
    }
    for source in sources if len(sources) > 1 else ():
        own = [group for group in groups if group.problem.source == source]
        metrics[f"source/{source}/groups"] = len(own)
        metrics |= {f"source/{source}/{name}": value for name, value in _reward_metrics(own, criterion).items()}
    return metrics


def turn_metrics(episodes: Sequence[Episode]) -> dict[str, float | None]:
    """Return metrics of the episodes that had an environment, or nothing if none had."""
    if not (with_env := [episode for episode in episodes if episode.ending is not None]):
        return {}
    completed = [episode for episode in with_env if episode.ending != "failed"]
    return {
        "turns/mean": mean(len(episode.turns) for episode in completed),
        "invalid": mean(turn.invalid for episode in completed for turn in episode.turns),
        "out_of_turns": mean(episode.ending == "turns" for episode in completed),
        "out_of_tokens": mean(episode.ending == "tokens" for episode in completed),
        "environment_failures": len(with_env) - len(completed),
    }


def fork_metrics(episodes: Sequence[Episode]) -> dict[str, float | None]:
    """Return the mean critical path in tokens, and the fraction of the episodes that forked."""
    return {
        "critical_path": mean(episode.critical_path for episode in episodes),
        "forked": mean(episode.critical_path < episode.length for episode in episodes),
    }


def _entropies(turn: Turn) -> Iterable[float]:
    """Return per-token entropies. If the engine gives none, use −log π of the sampled tokens, which has the same
    mean."""
    return turn.entropies or (-logprob for logprob in turn.logprobs)


def _reward_metrics(groups: Sequence[Group], criterion: SuccessCriterion) -> dict[str, float | None]:
    sources = dict.fromkeys(group.problem.source for group in groups)
    by_source = ([group for group in groups if group.problem.source == source] for source in sources)
    binary = [group for own in by_source if criterion.has_accuracy(own) for group in own]
    return {
        "reward/mean": mean(group.total(episode) for group in groups for episode in group.episodes),
        **{f"reward/{name}": value for name, value in reward_means(groups).items()},
        "accuracy": mean(outcome for group in binary for outcome in group.outcomes),
    }
