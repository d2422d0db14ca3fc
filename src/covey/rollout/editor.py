"""Running an algorithm's edits on sampled groups, and making what they return fit to train on."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from covey.algorithm.parts import EpisodeEdit, GroupEdit, Part
from covey.errors import InputError, brief
from covey.ranks import Ranks
from covey.rollout.demonstrator import Demonstrator
from covey.rollout.retelling import TurnEncoder, fits
from covey.rollout.success import SuccessCriterion
from covey.types import Episode, Group


@dataclass(frozen=True, kw_only=True)
class Editor:
    reteller: TurnEncoder
    judge: SuccessCriterion
    context: int | None
    demonstrator: Demonstrator | None

    def with_demonstrations(
        self, groups: Sequence[Group], seeds: Sequence[int], step: int, ranks: Ranks
    ) -> list[Group]:
        """Ranks share the work and each gets all, so they agree even where a reward is left to chance."""
        if (demonstrator := self.demonstrator) is None:
            return list(groups)
        own = list(zip((group.problem for group in groups), seeds, strict=True))[ranks.rank :: ranks.size]
        shares = ranks.each(lambda: demonstrator.episodes(own, step))
        found = (shares[place % ranks.size][place // ranks.size] for place in range(len(groups)))
        return [replace(g, demonstration=None if isinstance(e, str) else e) for g, e in zip(groups, found, strict=True)]

    def edited(self, group: Group, each: EpisodeEdit | None, whole: GroupEdit | None) -> Group:
        if each is not None:  # an episode whose environment failed may have no reply at all
            group = self._with(group, [e if e.ending == "failed" else each(e) for e in group.episodes], each)
        return group if whole is None else self._with(group, whole(group), whole)

    def _with(self, group: Group, given: Any, part: Part) -> Group:
        size = len(group.episodes)
        if not isinstance(given, list | tuple) or len(given) != size:
            raise InputError(f"algorithm: {part.name} returned {brief(given)}, not a list of {size} episodes")
        for episode in given:
            if not isinstance(episode, Episode) or not episode.turns:
                raise InputError(f"algorithm: {part.name} returned {brief(episode)}, not a covey.Episode with turns")
        episodes = tuple(self._settled(group, old, new) for old, new in zip(group.episodes, given, strict=True))
        return self.judge.judged([replace(group, episodes=episodes)])[0]

    def _settled(self, group: Group, old: Episode, new: Episode) -> Episode:
        """An edit that leaves the episode too long for the context is not made."""
        if new == old or any(new is episode for episode in group.episodes):
            return new
        if new is not group.demonstration:
            turns = tuple(self.reteller.turns(group.problem, new.opening, new.turns))
            new = replace(new, turns=turns, origin="edited")
        return new if fits(new.turns, self.context) else old
