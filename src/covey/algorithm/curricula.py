"""Which problems to sample next."""

from statistics import mean

from covey.algorithm.inputs import Pool
from covey.algorithm.parts import Curriculum
from covey.types import Group


class Heapa(Curriculum):
    """Unscored problems first; then k at random of the 2k nearest the median reward. HeaPA, arXiv 2601.22448.

    A problem's reward is the mean of its latest group. One that is drawn leaves the pool, as in the authors' verl
    recipe, and we bring all back when too few are left. A sort stands in for the two heaps. The paper also has the
    model write new problems, which this does not.
    """

    rest: bool = True
    """A drawn problem leaves the pool until too few are left. False lets it come again at once."""

    def __call__(self, pool: Pool) -> list[int]:
        own = self.state.setdefault(pool.source, {"rewards": {}, "resting": []})
        rewards, resting = own["rewards"], own["resting"]
        chosen = [place for place in dict.fromkeys(pool.usual) if place not in rewards]
        if wanted := pool.wanted - len(chosen):
            if not self.rest or len(rewards.keys() - resting) < wanted:
                resting.clear()
            # Ties fall by chance, or among equal rewards the same problems would always be the nearest.
            ranked = sorted(sorted(rewards.keys() - resting), key=lambda place: (rewards[place], pool.random.random()))
            nearest = ranked[max(0, len(ranked) // 2 - wanted) : len(ranked) // 2 + wanted]
            chosen += pool.random.sample(nearest, min(wanted, len(nearest)))
        resting += chosen
        return [*chosen, *pool.usual][: pool.wanted]  # a source may be smaller than a batch

    def observe(self, place: int, group: Group) -> None:
        if totals := [total for episode in group.episodes if (total := group.total(episode)) is not None]:
            self.state[group.problem.source]["rewards"][place] = mean(totals)  # fmean can overflow
