"""Differences in settings that could pass for the effect under study, or hide it."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from covey.compare.settings import HOW_NOT_WHAT, SAMPLING, FlatSettings, differing, shown
from covey.compare.trials import ArmRuns

_OBJECTIVE, _ADVANTAGE = "algorithm.objective", "algorithm.advantage"
_RATE = "train.learning_rate"
_ALIKE_ON_POLICY = {"clipped", "gspo", "turn-ratio", "cispo", "reinforce"}
_WITH_A_CRITIC = ("gae", "evpo")
_EXTRAS = (
    "shaping",
    "weights",
    "filter",
    "kl",
    "curriculum",
    "episode_edit",
    "group_edit",
    "entropy_bonus",
    "mask_truncated",
)


@dataclass(frozen=True)
class _Contrast:
    """An arm beside the baseline."""

    arm: FlatSettings
    baseline: FlatSettings
    tuned: frozenset[str]

    @property
    def keys(self) -> list[str]:
        """What differs by design. The preset is only a name for its parts."""
        incidental = ("seed", "algorithm.preset", *HOW_NOT_WHAT, *(f"eval.{key}" for key in SAMPLING), *self.tuned)
        return differing([self.arm, self.baseline], incidental)

    def differs(self, prefix: str) -> bool:
        return any(_is_under(key, prefix) for key in self.keys)

    def differs_besides(self, prefix: str) -> bool:
        return any(not _is_under(key, prefix) for key in self.keys)

    def values(self, key: str) -> str:
        return f"{shown(self.arm.get(key))} against {shown(self.baseline.get(key))}"


def confounds(entrants: Sequence[ArmRuns]) -> list[str]:
    """Each warning once, after the names of the arms that it is about."""
    baseline, *others = entrants
    tuned = frozenset(key for entrant in entrants if entrant.tuning for key in entrant.tuning.keys)
    arms_by_text: dict[str, list[str]] = defaultdict(list)
    for entrant in others:
        contrast = _Contrast(entrant.settings, baseline.settings, tuned)
        for check in () if entrant.control else _CHECKS:
            for text in check(contrast):
                arms_by_text[text].append(entrant.name)
    return [f"{', '.join(names)} against {baseline.name}: {text}" for text, names in arms_by_text.items()]


def _aggregation(contrast: _Contrast) -> Iterator[str]:
    key = f"{_OBJECTIVE}.aggregation"
    if contrast.differs(key) and contrast.differs_besides(key):
        yield (
            f"the loss's aggregation differs too ({contrast.values(key)}), which alone changes how long and short "
            f"responses weigh. To rule that out, give every arm one {key}."
        )


def _whitening(contrast: _Contrast) -> Iterator[str]:
    if _whitens(contrast.arm) != _whitens(contrast.baseline) and len(contrast.keys) > 1:
        yield (
            "one side whitens its advantages over the batch and the other does not, which alone changes the size of "
            f"the gradient from step to step. To rule that out, add an arm that matches ({_ADVANTAGE}.batch_norm "
            f"for gdpo, {_ADVANTAGE}.std for grpo, {_ADVANTAGE}.whiten for ppo and evpo)."
        )


def _one_update(contrast: _Contrast) -> Iterator[str]:
    sides = (contrast.arm, contrast.baseline)
    on_policy = [side.get("train.updates") == side.get("train.epochs") == 1 for side in sides]
    names = [side.get(f"{_OBJECTIVE}.name") for side in sides]
    if any(name == "lpo-reverse" and once for name, once in zip(names, on_policy, strict=True)):
        yield (
            "with one update a batch, reverse LPO has GRPO's gradient, so its objective is not being tested. "
            "Raise train.updates."
        )
    elif all(on_policy):
        renamed = names[0] != names[1] and set(names) <= _ALIKE_ON_POLICY
        if renamed or (names[0] == names[1] and any("clip" in key for key in contrast.keys if _OBJECTIVE in key)):
            yield (
                "with one update a batch every ratio is 1 and nothing is clipped, so the ways of clipping are not "
                "being tested. Raise train.updates."
            )


def _extras(contrast: _Contrast) -> Iterator[str]:
    extras = [key for part in _EXTRAS if contrast.differs(key := f"algorithm.{part}")]
    if extras and (len(extras) > 1 or contrast.differs(_OBJECTIVE) or contrast.differs(_ADVANTAGE)):
        yield f"several parts change at once, {' and '.join(extras)} among them, so a gap belongs to no one part."


def _learning_rate(contrast: _Contrast) -> Iterator[str]:
    if contrast.differs(_RATE) and contrast.differs_besides(_RATE):
        yield f"the learning rate differs too ({contrast.values(_RATE)}). Give every arm one search: --tune {_RATE}=…"
    elif _RATE not in contrast.tuned and any(contrast.differs(f"{part}.name") for part in (_OBJECTIVE, _ADVANTAGE)):
        yield f"the methods share one learning rate, which may suit one better. Give each its own: --tune {_RATE}=…"


def _budget(contrast: _Contrast) -> Iterator[str]:
    ours, theirs = (
        side["train.steps"] * side["rollout.prompts"] * side["rollout.group_size"]
        for side in (contrast.arm, contrast.baseline)
    )
    if ours != theirs:
        yield f"they train on different numbers of responses ({ours:,} against {theirs:,}); see the curves by time."
    elif contrast.differs("algorithm.filter"):
        yield "a filter samples again for the groups that it drops, so a step costs more; see the curves by time."


def _critic_warmup(contrast: _Contrast) -> Iterator[str]:
    key = "critic.warmup_steps"
    ours, theirs = (
        side[key] if side.get(f"{_ADVANTAGE}.name") in _WITH_A_CRITIC else 0
        for side in (contrast.arm, contrast.baseline)
    )
    if ours != theirs and contrast.differs_besides(key):
        yield f"the policy waits while a critic warms up, for {ours} steps against {theirs} ({key})."


def _start(contrast: _Contrast) -> Iterator[str]:
    if contrast.differs("model.name") and contrast.differs_besides("model"):
        yield f"they also start from different models ({contrast.values('model.name')})."


def _whitens(settings: FlatSettings) -> bool:
    name, std, *switches = (settings.get(f"{_ADVANTAGE}.{key}") for key in ("name", "std", "batch_norm", "whiten"))
    return name == "reinforce++" or std == "batch" or any(switches)


def _is_under(key: str, prefix: str) -> bool:
    return key == prefix or key.startswith(f"{prefix}.")


_CHECKS: tuple[Callable[[_Contrast], Iterator[str]], ...] = (
    _aggregation,
    _whitening,
    _one_update,
    _extras,
    _learning_rate,
    _budget,
    _critic_warmup,
    _start,
)
