"""Filters, which decide whether a group is trained on."""

from collections.abc import Iterable
from typing import ClassVar, Literal

from covey.algorithm.parts import Filter
from covey.types import Group


class Dynamic(Filter):
    """Drops groups that are all right or all wrong, and samples more. DAPO, arXiv 2503.14476."""

    uses_rewards: ClassVar[bool] = True

    by: Literal["accuracy", "rewards"] = "accuracy"
    """`"accuracy"` drops a group whose outcomes are all equal. `"rewards"`, the default with `gdpo` and `rvpo`, drops
    it only if every reward is constant."""

    def __call__(self, group: Group) -> bool:
        if self.by == "accuracy":
            return _varies(group.outcomes)
        names = [name for name, weight in group.reward_weights.items() if weight]
        return any(_varies(group.counted_rewards(e).get(name) for e in group.episodes) for name in names)


def _varies(values: Iterable[float | None]) -> bool:
    return len(set(values) - {None}) > 1
