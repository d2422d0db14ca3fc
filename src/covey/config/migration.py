"""Configs that an earlier version saved, which lack the settings that were added since."""

from collections.abc import Mapping
from typing import Any, get_args

from pydantic_core import to_jsonable_python

from covey.algorithm.config import NONE, AlgorithmConfig
from covey.algorithm.presets import KINDS, PARTS
from covey.config.schema import Config
from covey.rewards.registry import REWARDS
from covey.tasks.base import DEFAULTS_VERSION
from covey.tasks.config import TestSet
from covey.tasks.registry import TASKS
from covey.utils import plugins
from covey.utils.settings import Section


def with_defaults(table: Mapping[str, Any]) -> dict[str, Any]:
    """A new setting's default has to be what was done without it. None of the config's own code is run."""
    filled = _filled(table, Config, "")
    # Runs of other tasks are graded alike under every version, and their data fingerprints show any other change.
    task = table.get("task", {})
    filled["task"]["defaults_version"] = defaults_version(task) if _names_regraded_task(task) else DEFAULTS_VERSION
    return filled


def defaults_version(task: Mapping[str, Any]) -> int:
    """Return the `defaults_version` of a saved `[task]` table. A table saved before the key existed has version 1."""
    return int(task.get("defaults_version", 1))


def with_saved_defaults(config: Config, saved: Mapping[str, Any]) -> Config:
    """Return `config` with the task defaults that a saved run began with, so that the run resumes unchanged."""
    task = config.task.model_copy(update={"defaults_version": defaults_version(saved["task"])})
    return config.model_copy(update={"task": task})


def _names_regraded_task(value: Any) -> bool:
    """Whether a `[task]` table, or one inside it, names a task whose rewards depend on `defaults_version`."""
    if isinstance(value, Mapping):
        return value.get("name") in ("sokoban", "gymnasium") or _names_regraded_task(list(value.values()))
    return isinstance(value, list) and any(map(_names_regraded_task, value))


def _filled(value: Any, section: type[Section], key: str) -> Any:
    """`value` is the table of `section` that is under `key`, or a list of them."""
    if isinstance(value, list):
        return [_filled(item, section, key) for item in value]
    if not isinstance(value, Mapping):
        return value
    fields = section.model_fields | _built_in(key, str(value.get("name"))).model_fields
    filled: dict[str, Any] = dict.fromkeys(KINDS, NONE) if section is AlgorithmConfig else {}
    for name, field in fields.items():
        if not field.is_required() and (default := field.get_default(call_default_factory=True)) is not None:
            filled[name] = {} if isinstance(default, Section) else to_jsonable_python(default)
    filled |= value
    for name, inner in filled.items():
        if name == "test" and isinstance(inner, Mapping):
            filled[name] = {label: _filled(each, TestSet, name) for label, each in inner.items()}
        elif name in fields and (own := Section if name in KINDS else _section_in(fields[name].annotation)):
            filled[name] = _filled(inner, own, name)
    return filled


def _built_in(key: str, name: str) -> type[Section]:
    """The built-in part, reward or task whose own settings share the table."""
    if key in PARTS:
        return PARTS[key].get(name, Section)
    known = {"rewards": REWARDS, "task": TASKS, "sources": TASKS, "test": TASKS}.get(key, {})
    return plugins.load(known[name]) if name in known else Section


def _section_in(annotation: Any) -> type[Section] | None:
    if isinstance(annotation, type) and issubclass(annotation, Section):
        return annotation
    return next(filter(None, map(_section_in, get_args(annotation))), None)
