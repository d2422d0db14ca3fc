"""`key=a,b,c` on the command line: the points of a grid, and what to call them."""

import hashlib
import itertools
import json
import math
import re
import tomllib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from covey.errors import InputError, brief
from covey.redaction import redact_settings

MAX_POINTS = 100
MAX_CHARACTERS = 10_000
_MAX_NAME = 80
_PIECE = re.compile(r"""(?<![\w])(?:"(?:\\.|[^"\\])*"|'[^']*')|.""", re.DOTALL)


@dataclass(frozen=True)
class GridChoice:
    """One value of one setting, as it was written."""

    key: str
    written: str

    @property
    def override(self) -> str:
        return f"{self.key}={self.written}"

    @property
    def value(self) -> Any:
        try:
            return tomllib.loads(f"value = {self.written}")["value"]
        except (ValueError, RecursionError):
            return self.written

    @property
    def shown(self) -> str:
        """As it was written, unless it holds a secret."""
        if repr(safe := self._redacted) == repr(self.value):
            return self.written
        return safe if isinstance(safe, str) else json.dumps(safe, ensure_ascii=False, default=str)

    @property
    def _redacted(self) -> Any:
        return redact_settings({self.key: self.value}).get(self.key, self.value)

    @property
    def name(self) -> str:
        """A word stands for itself, and anything else goes with its key. It does not depend on the other values."""
        if type(self.value) in (int, float):
            return f"{_last_word(self.key)}={self.shown}"
        return "+".join(_words(self.key, self._redacted)) or f"{_last_word(self.key)}=empty"


GridPoint = tuple[GridChoice, ...]


def read_grid(flag: str, axes: Sequence[str]) -> list[GridPoint]:
    """Every combination, the first axis changing slowest. No axes give one empty point."""
    choices = [_read_axis(flag, axis) for axis in axes]
    keys = [axis[0].key for axis in choices]
    if repeated := [key for key in keys if keys.count(key) > 1]:
        raise InputError(f"{flag} {repeated[0]}: is given twice; list all its values in one")
    if (size := math.prod(map(len, choices))) > MAX_POINTS:
        raise InputError(f"{flag}: makes {size:,} combinations, and the limit is {MAX_POINTS}")
    return list(itertools.product(*choices))


def is_at_edge(point: GridPoint, grid: Sequence[GridPoint]) -> bool:
    """Whether any of its numbers is the least or the greatest of several that were tried."""
    for axis, choice in enumerate(point):
        tried = [other[axis].value for other in grid]
        numeric = all(type(value) in (int, float) for value in tried)
        if numeric and min(tried) < max(tried) and choice.value in (min(tried), max(tried)):
            return True
    return False


def folder_name(text: str) -> str:
    """Safe as one part of a path, and short."""
    name = re.sub(r"[^A-Za-z0-9.,+=@-]+", "_", text).strip("._") or "arm"
    if len(name) <= _MAX_NAME and text.isascii():
        return name
    return _hashed(name, text)


def tuning_folders(grid: Sequence[GridPoint], prefix: str = "tune") -> dict[GridPoint, str]:
    """Values such as "Be brief." and "be brief!" would share one, so the later gets a hash."""
    names: dict[GridPoint, str] = {}
    for point in grid:
        text = f"{prefix}-" + ",".join(choice.shown for choice in point)
        name = folder_name(text)
        names[point] = _hashed(name, text) if name.lower() in map(str.lower, names.values()) else name
    return names


def _hashed(name: str, text: str) -> str:
    return f"{name[: _MAX_NAME - 9]}-{hashlib.sha256(text.encode(errors='replace')).hexdigest()[:8]}"


def _read_axis(flag: str, axis: str) -> list[GridChoice]:
    key, equals, written = axis.partition("=")  # messages quote only the key, since a value may be a secret
    if len(axis) > MAX_CHARACTERS:
        raise InputError(f"{flag} {brief(key)}: has more than {MAX_CHARACTERS:,} characters, the limit")
    key, values = key.strip(), _split(written)
    if not equals or not key or not all(values):
        raise InputError(f"{flag} {key!r}: should be key=a,b,c, as in algorithm.preset=grpo,dapo")
    if key == "seed":
        raise InputError(f"{flag} seed: every arm runs on the same seeds; set how many with --seeds")
    if len(values) > MAX_POINTS:
        raise InputError(f"{flag} {key}: has {len(values):,} values, and the limit is {MAX_POINTS}")
    choices = [GridChoice(key, value) for value in values]
    seen = [repr(choice.value) for choice in choices]
    if repeated := [choice for choice, value in zip(choices, seen, strict=True) if seen.count(value) > 1]:
        raise InputError(f"{flag} {key}: has the value {repeated[0].shown} twice")
    if flag == "--tune" and len({choice.shown for choice in choices}) < len(choices):
        raise InputError(f"{flag} {key}: its values differ only in a secret, which cannot be tuned")
    return choices


def _split(written: str) -> list[str]:
    """At the commas that are outside brackets and quotes."""
    values, depth = [""], 0
    for piece in _PIECE.findall(written):
        depth += (piece in ("[", "{")) - (piece in ("]", "}"))
        if piece == "," and depth <= 0:
            values.append("")
        else:
            values[-1] += piece
    return [value.strip() for value in values]


def _words(key: str, value: Any) -> Iterator[str]:
    if isinstance(value, dict | list):
        for inner, item in value.items() if isinstance(value, dict) else ((key, item) for item in value):
            yield from _words(inner, item)
    elif isinstance(value, str) and value not in ("", "none", "auto"):
        yield value
    else:
        yield f"{_last_word(key)}={str(value).lower()}"


def _last_word(key: str) -> str:
    return key.rpartition(".")[2]
