"""The `[[rewards]]` tables of a config."""

import os
import tomllib
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal, Self

import tomli_w
from pydantic import ConfigDict, Field, PositiveFloat, field_serializer, field_validator, model_validator

from covey import naming, plugins
from covey.errors import brief, unknown
from covey.rewards import registry
from covey.rewards.base import Reward
from covey.settings import KeyProblem, Section

VERL_FUNCTION = "compute_score"
"""What a bare `file.py` names."""


class Threshold(Section):
    """Met when the reward logged as `reward` is `at_least` this much."""

    reward: str
    """The name that the reward is logged under."""
    at_least: float = 1.0
    """The lowest value that meets the condition."""


class Success(Threshold):
    """What 'correct' means."""

    mean: bool = False
    """The reward is not right or wrong, and is judged by its mean."""


class RewardConfig(Section):  # type: ignore[no-redef]  # the mypy plugin adds a **kwargs of its own
    """One reward: a built-in, whose own settings go in the same table, or a user's function."""

    model_config = ConfigDict(extra="allow")

    name: str | Callable[..., Any]
    """A built-in, whose own settings go in the same table; `file.py:name` or `module:name`; or `file.py` for its
    `compute_score`. In Python, also any callable."""
    label: str = ""
    """The name in logs, `only_if` and `task.success`. By default the built-in's or the function's; lambdas are
    `lambda`, `lambda_2` and so on."""
    weight: float = 1.0
    """Applied by the advantage estimator. Logs hold the unweighted value."""
    only_if: Threshold | None = None
    """The reward is 0 unless this is met, and missing where the other reward is. Conditions may chain."""
    timeout: PositiveFloat | None = None
    """Seconds for one call: a response, or the whole batch for a function that takes one. The default depends on the
    reward."""
    in_process: bool = False
    """Run in the training process, with no time limit: for a function that holds a model, a client or a counter."""
    kwargs: dict[str, Any] | None = None
    """More arguments for your function, as verl's `reward_kwargs`."""
    keys: Annotated[tuple[str, ...], Field(min_length=1)] | None = None
    """The keys of a dict result that are each a reward, in place of `score`, as verl's `gdpo_reward_keys`. They share
    this table's `weight` and `only_if`; list the function twice to set them apart."""
    input_format: Literal["text", "messages"] | None = None
    """Whether a function in TRL's form gets its `prompts` and `completions` as text or as lists of messages. By
    default each has the form of its row's prompt, whatever system prompt, tools or images are added to it."""

    @property
    def is_built_in(self) -> bool:
        return _is_built_in(self.name)

    @property
    def columns(self) -> tuple[str, ...]:
        """The names of the rewards that this table gives."""
        return self.keys or (self.label,)

    @property
    def plugin_file(self) -> str | None:
        return plugins.file_of(self._saved_name(self.name))

    def built_in(self) -> Reward:
        assert isinstance(self.name, str)
        return registry.built_in(self.name).read(self.model_extra)

    @model_validator(mode="before")
    @classmethod
    def _resolve(cls, table: Any) -> Any:
        if isinstance(table, str) or callable(table):
            table = {"name": table}
        if not isinstance(table, Mapping):
            raise ValueError(f"should be a reward's name, a table or a function, not {brief(table)}")
        name = _checked_name(table.get("name"))
        reward = registry.built_in(name) if _is_built_in(name) else Reward
        known = [*cls.model_fields, *reward.model_fields]
        for key in table:
            if key not in known:
                raise KeyProblem(key, unknown("key", str(key), known))
        own = {key: value for key, value in table.items() if key in cls.model_fields}
        settings = reward.model_validate({key: value for key, value in table.items() if key not in own})
        if own.get("label") in (None, ""):
            own["label"] = _default_label(name)
        return {**settings.model_dump(mode="json"), **own, "name": name}

    @field_validator("kwargs")
    @classmethod
    def _as_saved(cls, kwargs: dict[str, Any] | None) -> dict[str, Any] | None:
        try:
            return tomllib.loads(tomli_w.dumps(kwargs)) if kwargs else None
        except TypeError:
            raise ValueError("should hold only what TOML can; bind other values with functools.partial") from None

    @model_validator(mode="after")
    def _refuse_conflicts(self) -> Self:
        for key in ("kwargs", "keys", "input_format"):
            if self.is_built_in and getattr(self, key):
                raise KeyProblem(key, f"is for your own functions, and {self.name!r} is built in")
        if self.in_process and self.timeout:
            raise KeyProblem("timeout", "cannot be enforced with in_process = true, where there is no worker to kill")
        if "mean" in self.columns:
            key = "keys" if self.keys else "label"
            raise KeyProblem(key, "a reward cannot be logged as 'mean', since reward/mean is the total")
        return self

    @field_serializer("name", when_used="json")
    def _saved_name(self, name: str | Callable[..., Any]) -> str:
        return name if isinstance(name, str) else naming.saved_name(name)


def _is_built_in(name: object) -> bool:
    return isinstance(name, str) and not plugins.is_plugin(name)


def _checked_name(name: Any) -> Any:
    if isinstance(name, os.PathLike):
        name = os.fspath(name)
    if callable(name):
        return name
    if name is None:
        raise KeyProblem("name", "is required")
    if not isinstance(name, str):
        raise KeyProblem("name", f"should be a reward's name or a function, not {brief(name)}")
    if _is_built_in(name):
        name = plugins.resolved(name)
        if name not in registry.REWARDS:
            raise KeyProblem("name", unknown("reward", name, registry.REWARDS))
        return name
    place, attribute = plugins.split(name)
    if not place or not (attribute or name == place):
        raise KeyProblem("name", f"should be FILE.py:NAME or MODULE:NAME, not {name!r}")
    return plugins.resolved(name)


def _default_label(name: str | Callable[..., Any]) -> str:
    if not isinstance(name, str):
        return naming.short_name(name)
    return str(name) if _is_built_in(name) else plugins.split(name)[1] or VERL_FUNCTION
