"""Rewards computed from an environment's steps."""

from typing import ClassVar

from covey.rewards.base import Reward
from covey.types import Response, Step


class FromEnvironment(Reward):
    """The base class of the rewards that need an environment."""

    runs_inline: ClassVar[bool] = True


class TurnReward(FromEnvironment):
    """A reward that is a sum over turns, so that a critic can credit each term to its own turn."""

    right_at: ClassVar[float | None] = None

    def score_turn(self, step: Step) -> float:
        raise NotImplementedError

    def score(self, response: Response) -> float | None:
        return sum(map(self.score_turn, response.steps)) if response.steps else None


class EnvironmentReward(TurnReward):
    """The sum of the rewards that the environment gave each turn."""

    def score_turn(self, step: Step) -> float:
        return step.reward


class GetReward(FromEnvironment):
    """What `get_reward` returned, in an environment that was written for TRL."""

    right_at: ClassVar[float | None] = None

    def score(self, response: Response) -> float | None:
        return None if response.environment is None else response.environment.reward


class Invalid(TurnReward):
    """The number of turns whose action the environment reported as invalid. Give it a negative weight."""

    def score_turn(self, step: Step) -> float:
        return float(step.invalid)


class Succeeded(FromEnvironment):
    """1 if the environment last reported `success`, or never reported it and its rewards sum to at least 1, else 0."""

    def score(self, response: Response) -> float | None:
        if not response.steps:
            return None
        reported = [step.success for step in response.steps if step.success is not None]
        return float(reported[-1] if reported else round(sum(step.reward for step in response.steps), 9) >= 1)
