"""Which split each conversation goes to."""

import hashlib
import re
from collections import Counter
from collections.abc import Sequence

from covey.errors import InputError
from covey.recall.preparation.conversations import TRIAL
from covey.recall.preparation.points import SPLITS, DecisionPoint

_GOLDEN_RATIO = 0.6180339887498949


def check_shares(validation: float, test: float) -> None:
    if not (validation >= 0 and test >= 0 and validation + test < 1):
        raise InputError(
            f"validation and test: should be shares that add up to less than 1, not {validation} and {test}"
        )


def chosen_splits(points: Sequence[DecisionPoint]) -> dict[str, str]:
    chosen: dict[str, str] = {}
    for point in points:
        if point.split and (first := chosen.setdefault(_family(point), point.split)) != point.split:
            raise InputError(
                f"{point.where}: is marked {point.split}, but {_family(point)} is marked {first} elsewhere"
            )
    return chosen


def split_points(
    points: Sequence[DecisionPoint], chosen: dict[str, str], validation: float, test: float
) -> tuple[dict[str, list[DecisionPoint]], list[str]]:
    """The points of each split, and the splits that would be empty had they not borrowed a conversation.

    A conversation's split comes from its id alone, so adding others does not move it.
    """
    draws = {family: _draw(family) for family in map(_family, points)}
    drawn = {f: "test" if d < test else "validation" if d >= 1 - validation else "train" for f, d in draws.items()}
    splits = {family: chosen.get(family, drawn[family]) for family in draws}
    borrowers = []
    for name, share, middle in (("train", 1.0, 0.5), ("test", test, 0.0), ("validation", validation, 1.0)):
        sizes = Counter(splits.values())
        free = [f for f in draws if f not in chosen and (sizes[splits[f]] > 1 or name == "train")]
        if share and not sizes[name] and free:
            splits[min(free, key=lambda family: abs(draws[family] - middle))] = name
            borrowers.append(name)
    return {name: [point for point in points if splits[_family(point)] == name] for name in SPLITS}, borrowers


def _family(point: DecisionPoint) -> str:
    """The trials of one task have the same customer and the same answer, so they count as one conversation."""
    return point.conversation.partition(TRIAL)[0]


def _draw(family: str) -> float:
    """From 0 to 1. Ids that count upward are spread evenly, so that a few dozen already fill each split's share."""
    counted = re.fullmatch(r"(|.*\D)(\d{1,4})", family)
    stem, number = (counted[1], int(counted[2])) if counted else (family, 0)
    start = int.from_bytes(hashlib.sha256(stem.encode(errors="replace")).digest()[:6]) / 2**48
    return (start + number * _GOLDEN_RATIO) % 1
