"""Summary figures of sampled groups."""

from collections import Counter
from collections.abc import Iterable, Sequence

from covey.rewards.results import ENVIRONMENT
from covey.rollout.sampler import Rollout
from covey.rollout.success import SuccessCriterion
from covey.rollout.variety import distinct_answers, reward_variety
from covey.run.estimates import mean
from covey.types import Episode, Group, Turn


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
