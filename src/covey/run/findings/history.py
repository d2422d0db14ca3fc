"""The rules that set a run's last few steps against its earlier ones."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean, pvariance
from typing import Self

from covey.run import estimates
from covey.run.findings.evidence import Line, RunSettings, Words, lower_rate, mean, span, upper_tail

_COLLAPSE = 0.5  # the part of its best level that the reward has lost
_LEVEL = 0.002  # shared among the steps, since the best of many windows is partly luck
_FEWEST_RESPONSES = 32


@dataclass(frozen=True)
class Seen:
    """The steps in which one reward had a value."""

    value: float
    """Its mean in the first of them."""
    steps: int = 0
    responses: int = 0
    moved: bool = False
    """Its mean has differed between steps."""
    spread: bool | None = None
    """It has differed within a group. None if the log does not say."""


@dataclass(frozen=True)
class History:
    """A summary of all the steps so far, whose size does not grow with them."""

    first: Line = field(default_factory=dict)
    steps: int = 0
    """The number since the grading code was last edited. The remaining fields also start again at an edit."""
    start: Sequence[Line] = ()
    """The first step."""
    best: Sequence[Line] = ()
    """The full window with the highest training reward."""
    rewards: Mapping[str, Seen] = field(default_factory=dict)

    def after(self, settings: RunSettings, window: Sequence[Line], size: int) -> Self:
        """Add the last step of `window`, which holds the newest `size` steps, or all if there are fewer."""
        line = window[-1]
        past = type(self)(first=self.first) if line["step"] - 1 in settings.edits else self
        is_best = past.steps + 1 >= size and _level(window) > _level(past.best)
        return replace(
            past,
            first=past.first or line,
            steps=past.steps + 1,
            start=past.start or [line],
            best=list(map(_rewards_of, window)) if is_best else past.best,
            rewards={**past.rewards, **_rewards_seen(settings, past.rewards, line)},
        )


def _rewards_of(line: Line) -> Line:
    return {key: line[key] for key in ("step", "accuracy", "reward/mean", "groups/sampled") if key in line}


def _level(lines: Sequence[Line]) -> float:
    return -math.inf if (level := mean(lines, "reward/mean")) is None else level


def _rewards_seen(settings: RunSettings, earlier: Mapping[str, Seen], line: Line) -> dict[str, Seen]:
    weights = [own for source in settings.reward_weights.values() for own in source.items()]
    weighted = {name for name, weight in weights if weight}
    responses = line.get("groups/sampled", 0) * settings.rollout.get("group_size", 1)
    found = {}
    for name in dict(weights):
        if (value := line.get(f"reward/{name}")) is None:
            continue
        seen = earlier.get(name, Seen(value))
        spread = seen.spread
        if f"reward_spread/{name}" in line:
            spread = spread or line[f"reward_spread/{name}"] != 0
        elif weighted == {name} and line.get("groups/constant", 1) < 1:
            spread = True
        moved = seen.moved or not math.isclose(value, seen.value)
        found[name] = Seen(seen.value, seen.steps + 1, seen.responses + responses, moved, spread)
    return found


def constant_reward(settings: RunSettings, lines: Sequence[Line], history: History) -> Words | None:
    by_group = settings.advantage is not None and settings.advantage.compares_within_group()
    if by_group and len(history.rewards) == 1:
        return None  # the rule `no-signal` reports this
    facts = []
    for name, seen in history.rewards.items():
        if seen.spread or seen.responses < _FEWEST_RESPONSES or 2 * seen.steps < len(lines):
            continue
        if not seen.moved and (seen.steps > 1 or seen.spread is False):
            facts.append(f"The reward {name!r} never varies: it has been {seen.value:.4g} at every step.")
        elif by_group and seen.spread is False:
            facts.append(f"The reward {name!r} never varies within a group.")
    if not facts:
        return None
    return Words(
        f"{' '.join(facts)} A reward that does not vary teaches nothing.",
        "Unless the model already meets it every time, check with `covey score` that it tells good responses "
        "from bad, and that it reads completions in the form in which it gets them (text or messages).",
    )


def collapse(settings: RunSettings, lines: Sequence[Line], history: History) -> Words | None:
    for earlier in (history.best, history.start):
        later = [line for line in lines if earlier and line["step"] > earlier[-1]["step"]]
        if fall := steep_fall(settings, earlier, later, history.steps):
            return Words(
                f"Training has collapsed: {fall}. The usual cause is a learning rate that is too high.",
                lower_rate(settings),
            )
    return None


def steep_fall(settings: RunSettings, earlier: Sequence[Line], later: Sequence[Line], steps: int) -> str | None:
    """Describe the fall, if training lost most of its accuracy or reward between two spans of a run of `steps` steps.

    A curriculum changes the problems on purpose, so under one the training reward shows nothing.
    """
    if settings.has_curriculum or _level(later) >= _level(earlier):
        return None
    for key, name, spec in (("accuracy", "accuracy", ".0%"), ("reward/mean", "reward", ".3g")):
        old, new = mean(earlier, key), mean(later, key)
        if old is None or new is None or old - new <= _COLLAPSE * abs(old):
            continue
        if _chance_of_fall(earlier, later, key) < _LEVEL / steps:
            return f"the training {name} fell from {old:{spec}} in {span(earlier)} to {new:{spec}} in {span(later)}"
    return None


def _chance_of_fall(earlier: Sequence[Line], later: Sequence[Line], key: str) -> float:
    """A one-sided p-value: by Fisher's exact test over groups for a share, and otherwise by a t-test over steps."""
    sides = [[line for line in side if line.get(key) is not None] for side in (earlier, later)]
    old, new = ([line[key] for line in side] for side in sides)
    if all(0 <= value <= 1 for value in (*old, *new)):
        first, second = (sum(line.get("groups/sampled", 1) for line in side) for side in sides)
        right = round(first * fmean(old))
        total = right + round(second * fmean(new))
        ways = sum(math.comb(first, n) * math.comb(second, total - n) for n in range(right, min(first, total) + 1))
        return ways / math.comb(first + second, total)
    scale, freedom = estimates.scale_of([*old, *new]), len(old) + len(new) - 2
    old, new = ([value / scale for value in side] for side in (old, new))
    if not (squares := sum(len(side) * pvariance(side) for side in (old, new))):
        return 1 / math.comb(len(old) + len(new), len(old))  # with no spread, only the order is evidence
    error = math.sqrt(squares / freedom * (1 / len(old) + 1 / len(new)))
    return upper_tail((fmean(old) - fmean(new)) / error, freedom)
