"""Flattening configs to dotted keys, and finding the keys in which they differ."""

import json
from collections.abc import Iterable, Iterator, Mapping
from fnmatch import fnmatchcase
from typing import Any

from covey.config.migration import migrate_config
from covey.redaction import redact_settings

FlatSettings = dict[str, Any]

SAMPLING = ("max_new_tokens", "temperature", "top_p", "top_k")
"""The settings of `[eval]` that default to those of `[rollout]`."""

BOOKKEEPING = ("log.*", "train.save_every", "train.keep_checkpoints")
"""Settings that affect only what is logged and saved."""

REWARD_EXECUTION_SETTINGS = (
    *("timeout", "in_process"),
    *("api_key_env", "concurrency", "requests_per_minute", "retries", "cache"),  # of a judge
    *("batch_tokens", "device", "precision"),  # of a reward model
)
"""The keys of a reward's table that affect only speed or rounding."""

EXECUTION_SETTINGS = (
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
    *("teacher.url", "teacher.api_key_env", "teacher.concurrency", "teacher.timeout"),
    *(f"*rewards.*.{key}" for key in REWARD_EXECUTION_SETTINGS),
)
"""Settings that affect only speed, rounding or logs. Runs that differ only in these are the same experiment."""

MAY_CHANGE_ON_RESUME = (
    *EXECUTION_SETTINGS,
    "train.steps",
    "train.patience",
    "train.keep_best",
    "rollout.max_staleness",
)
"""Settings that a resumed run may change. The last four affect only the steps that are still to come."""


def flatten(table: Mapping[str, Any]) -> FlatSettings:
    """Return a config as dotted keys, with defaults and the evaluation's sampling settings filled in.

    Secrets are redacted, so they are never shown and a rotated key does not count as a difference.
    """
    flat = dict(dotted_items(migrate_config(redact_settings(table))))
    for key in SAMPLING:
        flat.setdefault(f"eval.{key}", flat.get(f"rollout.{key}"))
    return flat


def differing_keys(all_settings: Iterable[FlatSettings], ignore: Iterable[str] = ()) -> list[str]:
    """Return the keys whose values differ between configs. A pattern in `ignore` also covers the keys under it."""
    tables, patterns = list(all_settings), [each for pattern in ignore for each in (pattern, f"{pattern}.*")]
    keys = sorted({key for table in tables for key in table})
    unlike = (key for key in keys if any(table.get(key) != tables[0].get(key) for table in tables))
    return [key for key in unlike if not any(fnmatchcase(key, pattern) for pattern in patterns)]


def format_setting(value: Any) -> str:
    """Format a setting's value for a message or table."""
    if value is None:
        return "unset"
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def dotted_items(value: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each value in nested tables with its dotted key. A list of scalars counts as one value."""
    if isinstance(value, list) and any(isinstance(item, Mapping) for item in value):
        value = dict(enumerate(value))
    if value == "none" and key.rpartition(".")[0] == "algorithm":
        value = {"name": value}  # a part that is off, to be listed beside the names of those that are on
    if isinstance(value, Mapping):
        for inner, item in value.items():
            yield from dotted_items(item, f"{key}.{inner}" if key else inner)
    elif value is not None:
        yield key, value
