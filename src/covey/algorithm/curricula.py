"""Curricula, which choose the problems to sample next."""

from statistics import mean
from typing import ClassVar

from covey.algorithm.inputs import Pool
from covey.algorithm.parts import Curriculum
from covey.types import Group


class Heapa(Curriculum):
    """Prefers unscored problems, then those of medium difficulty. HeaPA, arXiv 2601.22448.

    To pick k scored problems, it samples from the 2k nearest the median reward. A problem's reward is the mean of its
    latest group. Drawn problems leave the pool, as in the authors' verl recipe; we return them all when too few remain.
    A sort replaces the paper's two heaps, and its generation of new problems is not implemented.
    """

    uses_rewards: ClassVar[bool] = True

    rest: bool = True
    """Remove drawn problems from the pool until too few remain. False allows immediate repeats."""

    def __call__(self, pool: Pool) -> list[int]:
        state = self.state.setdefault(pool.source, {"rewards": {}, "resting": []})
        rewards, resting = state["rewards"], state["resting"]
        chosen = [index for index in dict.fromkeys(pool.usual) if index not in rewards]
        if wanted := pool.wanted - len(chosen):
            if not self.rest or len(rewards.keys() - resting) < wanted:
                resting.clear()
            # Break ties randomly, so that equal rewards do not always select the same problems.
            ranked = sorted(sorted(rewards.keys() - resting), key=lambda index: (rewards[index], pool.random.random()))
            nearest = ranked[max(0, len(ranked) // 2 - wanted) : len(ranked) // 2 + wanted]
            chosen += pool.random.sample(nearest, min(wanted, len(nearest)))
        resting += chosen
        return [*chosen, *pool.usual][: pool.wanted]  # a source may be smaller than a batch

    def observe(self, index: int, group: Group) -> None:
        if totals := [total for episode in group.episodes if (total := group.total(episode)) is not None]:
            self.state[group.problem.source]["rewards"][index] = mean(totals)  # fmean can overflow
