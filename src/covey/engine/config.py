"""The `[engine]` and `[eval.guide]` sections."""

from typing import Annotated, Any, Literal, Self, get_args

from pydantic import BeforeValidator, Field, PositiveInt, field_validator, model_validator

from covey.errors import unknown
from covey.paths import absolute_if_present
from covey.settings import KeyProblem, Section

Gate = Literal["delta", "entropy", "entropy-tuned", "kl", "kl-base", "kl-mean", "random"]
GATES: tuple[Gate, ...] = get_args(Gate)


class EngineConfig(Section):
    max_responses: PositiveInt = 64
    """How many are decoded at once. The rest wait, and join as others finish."""


class GuideConfig(Section):
    """The base model proposes each token. Where the gate fires, one is drawn from the tuned model or beyond it."""

    base: Annotated[str, BeforeValidator(absolute_if_present), Field(min_length=1)] | None = None
    """By default the model that the run started from, or that the adapter is for."""
    gate: Gate = "delta"
    tau: float = -0.3
    """`delta` fires at or below it, `random` at this rate, and the others at or above it."""
    gamma: Annotated[float, Field(ge=0, le=100)] = 0.05

    @field_validator("gate", mode="before")
    @classmethod
    def _suggest(cls, given: Any) -> str:
        if (name := str(given).lower()) not in GATES:
            raise ValueError(unknown("gate", name, GATES))
        return name

    @model_validator(mode="after")
    def _refuse_another_gates_threshold(self) -> Self:
        if self.gate == "random" and not 0 <= self.tau <= 1:
            raise KeyProblem("tau", "for the random gate, set it to a rate from 0 to 1")
        if self.gate != "delta" and self.tau < 0:
            raise KeyProblem("tau", f"for the {self.gate} gate, set it to 0 or more")
        return self
