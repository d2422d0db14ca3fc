"""The rewards that an agent returns. Their names are known only when it returns, so they need not be listed."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, ClassVar

from covey.rewards.base import Reward
from covey.rewards.coin import COIN
from covey.rewards.results import Fault
from covey.types import Episode, Group, Response

if TYPE_CHECKING:
    from covey.rewards.config import RewardConfig

AGENT = "agent"


class AgentReward(Reward):
    """What `task.agent` or `task.agent_command` returned. List it only to change its weight or to refer to it."""

    right_at: ClassVar[float | None] = None
    runs_inline: ClassVar[bool] = True

    key: str = AGENT
    """The entry to take if the agent returns a dict. It is also the default label."""

    def score(self, response: Response) -> float | None:
        return response.returned.get(self.key)


def keys_in(rewards: Sequence["RewardConfig"]) -> dict[str, str]:
    """Return the key of each reward in the list that an agent returns, by label."""
    return {reward.label: (reward.model_extra or {})["key"] for reward in rewards if reward.name == AGENT}


def unlisted(returned: Mapping[str, float | None], rewards: Sequence["RewardConfig"]) -> dict[str, float | None]:
    """Return the rewards that an agent returned, and that the config does not list."""
    return {name: value for name, value in returned.items() if name not in keys_in(rewards).values()}


def refusal_of(
    returned: Mapping[str, float | None], rewards: Sequence["RewardConfig"], must_grade: bool
) -> Fault | None:
    """Return why an agent's result cannot be used with these rewards, or None if it can."""
    taken = {"mean", *(column for reward in rewards for column in reward.columns)}
    if clash := taken.intersection(unlisted(returned, rewards)):
        return Fault("wrong-type", f"returned a reward called {min(clash)!r}, but that name is taken; rename it")
    if must_grade and not returned and len(keys_in(rewards)) == len(rewards):
        return Fault("wrong-type", "returned no reward, and no [[rewards]] are listed to grade its reply")
    return None


def with_returned_rewards(group: Group, rewards: Sequence["RewardConfig"]) -> Group:
    """Complete a group that these rewards have graded, and drop `agent` from it if that is unused.

    An unlisted reward gets weight 1, or 0 in a control run, which trains on its coin alone.
    """
    if not keys_in(rewards):
        return group
    episodes = _with_stand_ins(group.episodes, rewards)
    weights, weight = dict(group.reward_weights), float(all(reward.name != COIN for reward in rewards))
    weights |= dict.fromkeys(sorted({name for e in episodes for name in e.rewards} - weights.keys()), weight)
    if all(episode.rewards.get(AGENT) is None and AGENT not in episode.failed for episode in episodes):
        weights.pop(AGENT, None)
        episodes = tuple(replace(e, rewards={k: v for k, v in e.rewards.items() if k != AGENT}) for e in episodes)
    return replace(group, episodes=episodes, reward_weights=weights)


def _with_stand_ins(episodes: Sequence[Episode], rewards: Sequence["RewardConfig"]) -> tuple[Episode, ...]:
    """Give the group's worst returned rewards, and at best 0, to each episode that a limit kept from returning any.

    Left ungraded, an endless loop would never be trained against, and would not count in an accuracy.
    """
    weights = {reward.label: reward.usual_weight for reward in rewards if reward.name == AGENT}
    others = {column for reward in rewards for column in reward.columns} - weights.keys()
    values: dict[str, list[float]] = {}
    for episode in episodes:
        for name, value in episode.rewards.items():
            if name not in others and value is not None:
                values.setdefault(name, [0.0]).append(value)
    worst = {name: (max if weights.get(name, 1) < 0 else min)(own) for name, own in values.items()}
    worst = worst or dict.fromkeys(weights, 0.0)

    def was_cut_short(episode: Episode) -> bool:
        return episode.ending in ("turns", "tokens") and all(episode.rewards.get(name) is None for name in worst)

    return tuple(replace(e, rewards={**e.rewards, **worst}) if was_cut_short(e) else e for e in episodes)
