"""The `[[rewards]]` tables of a config, and which rewards grade each source."""

import os
import tomllib
from collections.abc import Callable, Mapping, Sequence
from graphlib import CycleError, TopologicalSorter
from typing import Annotated, Any, Literal, Self

import tomli_w
from pydantic import ConfigDict, Field, PositiveFloat, field_serializer, field_validator, model_validator

from covey.errors import InputError, brief, unknown
from covey.rewards import registry
from covey.rewards.base import Reward
from covey.rewards.results import Fault
from covey.utils import plugins
from covey.utils import plugins as naming
from covey.utils.settings import KeyProblem, Section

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


class RewardPlan:
    """The rewards of one source."""

    def __init__(self, configs: Sequence[RewardConfig]) -> None:
        if not configs:
            raise InputError("rewards: at least one is required")
        self.configs = tuple(configs)
        self.by_column: dict[str, RewardConfig] = {}
        for config in configs:
            for column in config.columns:
                if column in self.by_column:
                    raise InputError(f"rewards: two are logged as {column!r}; give one of them a label")
                self.by_column[column] = config
        self._order = self._conditions_first()

    def conditioned(self, values: Mapping[str, float | Fault | None]) -> dict[str, float | None]:
        """Apply each `only_if`. A missing reward stays missing, so a failure never passes for a 0."""
        listed = ((column, values[column]) for column in self.by_column)
        rewards = {column: None if isinstance(value, Fault) else value for column, value in listed}
        for column in self._order:
            condition = self.by_column[column].only_if
            if condition is None or rewards[column] is None:
                continue
            other = rewards[condition.reward]
            if other is None or other < condition.at_least:
                rewards[column] = None if other is None else 0.0
        return rewards

    def failed(self, values: Mapping[str, float | Fault | None]) -> frozenset[str]:
        failed = {column for column in self.by_column if isinstance(values[column], Fault)}
        for column in self._order:
            condition = self.by_column[column].only_if
            if condition is not None and condition.reward in failed and values[column] is not None:
                failed.add(column)
        return frozenset(failed)

    def _conditions_first(self) -> list[str]:
        depends = {column: [config.only_if.reward] for column, config in self.by_column.items() if config.only_if}
        for column, (other,) in depends.items():
            if other not in self.by_column:
                raise InputError(f"rewards: only_if of {column!r}: {unknown('reward', other, self.by_column)}")
        try:
            return list(TopologicalSorter(depends).static_order())
        except CycleError as error:
            raise InputError(f"rewards: only_if goes in a circle: {' -> '.join(error.args[1])}") from None


def plan_rewards(rewards: Mapping[str, Sequence[RewardConfig]]) -> dict[str, RewardPlan]:
    """Each source's lineup. Unlabelled lambdas become `lambda`, `lambda_2` and so on, alike in every source."""
    lambdas: list[object] = []

    def numbered(config: RewardConfig) -> RewardConfig:
        if config.label != "lambda":
            return config
        if config.name not in lambdas:
            lambdas.append(config.name)
        number = lambdas.index(config.name) + 1
        return config if number == 1 else config.model_copy(update={"label": f"lambda_{number}"})

    return {source: RewardPlan([numbered(config) for config in configs]) for source, configs in rewards.items()}
