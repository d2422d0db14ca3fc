"""Which rewards grade each source, under which names, and on what conditions."""

from collections.abc import Mapping, Sequence
from graphlib import CycleError, TopologicalSorter

from covey.errors import InputError, unknown
from covey.rewards.config import RewardConfig
from covey.rewards.results import Fault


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
