"""Resolved settings as flat keys, and where they differ."""

import json
from collections.abc import Iterable, Iterator, Mapping
from fnmatch import fnmatchcase
from typing import Any

from covey.config.migration import with_defaults
from covey.redaction import redact_settings

FlatSettings = dict[str, Any]

SAMPLING = ("max_new_tokens", "temperature", "top_p", "top_k")
"""The settings of `[eval]` that are the rollout's unless they are given."""

BOOKKEEPING = ("log.*", "train.save_every", "train.keep_checkpoints")
"""These change what is recorded, and nothing that is learnt or measured."""

HOW_NOT_WHAT = (
    *BOOKKEEPING,
    "eval.every",
    "model.device",
    "model.precision",
    "model.fast_path",
    "train.micro_batch_tokens",
    "train.activation_checkpointing",
    "rollout.environment_timeout",
    "rollout.max_environments",
    "rollout.lockstep",
    "engine.*",
    "*rewards.*.timeout",
    "*rewards.*.in_process",
)
"""These change a run's speed, rounding or records. Runs that differ only in them did the same job."""

MAY_CHANGE_ON_RESUME = (*HOW_NOT_WHAT, "train.steps", "rollout.max_staleness")
"""The last two make another job of the steps that are still to come, but leave those already taken as they were."""


def flatten(table: Mapping[str, Any]) -> FlatSettings:
    """A config by the keys that an override takes, with its defaults and the evaluation's sampling filled in.

    Secrets are redacted, so they are never shown and a rotated key is no difference.
    """
    flat = dict(leaves(with_defaults(redact_settings(table))))
    for key in SAMPLING:
        flat.setdefault(f"eval.{key}", flat.get(f"rollout.{key}"))
    return flat


def differing(all_settings: Iterable[FlatSettings], ignore: Iterable[str] = ()) -> list[str]:
    """The keys whose values are not all alike. A pattern in `ignore` covers the keys under it too."""
    tables, patterns = list(all_settings), [each for pattern in ignore for each in (pattern, f"{pattern}.*")]
    keys = sorted({key for table in tables for key in table})
    unlike = (key for key in keys if any(table.get(key) != tables[0].get(key) for table in tables))
    return [key for key in unlike if not any(fnmatchcase(key, pattern) for pattern in patterns)]


def shown(value: Any) -> str:
    if value is None:
        return "unset"
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def leaves(value: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    """The values in nested tables, each with its dotted key. A list of plain values counts as one value."""
    if isinstance(value, list) and any(isinstance(item, Mapping) for item in value):
        value = dict(enumerate(value))
    if value == "none" and key.rpartition(".")[0] == "algorithm":
        value = {"name": value}  # a part that is off, to be listed beside the names of those that are on
    if isinstance(value, Mapping):
        for inner, item in value.items():
            yield from leaves(item, f"{key}.{inner}" if key else inner)
    elif value is not None:
        yield key, value
