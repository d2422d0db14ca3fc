"""The `[rollout]` and `[eval]` sections."""

import math
from typing import Annotated

from pydantic import BeforeValidator, Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from covey.engine.config import GuideConfig
from covey.utils.settings import Section

TopP = Annotated[float, Field(gt=0, le=1)]
MAX_PREFILL_CHARACTERS = 100_000
StopList = Annotated[
    tuple[Annotated[str, Field(min_length=1, max_length=200)], ...],
    BeforeValidator(lambda given: [given] if isinstance(given, str) else given),
    Field(max_length=64),
]


class RolloutConfig(Section):
    prompts: PositiveInt = 4
    """Prompts per step, each of which gives one group. For `covey sft`, the batch size in examples."""
    group_size: PositiveInt = 8
    """Responses per prompt."""
    max_new_tokens: PositiveInt = 128
    """The token limit per turn. A turn is also truncated where the model's context ends."""
    max_prompt_tokens: PositiveInt | None = None
    """The token limit per prompt, by default the model's context. `task.overlong` decides whether a longer prompt is
    refused or dropped."""
    temperature: PositiveFloat = 1.0
    """The sampling temperature. Log-probs use it too, over the whole vocabulary. Only the stop tokens are taken from a
    model's own generation config."""
    top_p: TopP = 1.0
    """Sample only from the most likely tokens whose probabilities add up to this."""
    top_k: NonNegativeInt = 0
    """Sample only from this many of the most likely tokens. 0 means no limit."""
    stop: StopList = ()
    """Strings that end a reply, such as `["</answer>"]`. The reply keeps the token that completes one."""
    prefill: Annotated[str, Field(max_length=MAX_PREFILL_CHARACTERS)] = ""
    """Text that starts every reply, such as `"<think>"`. Rewards see it, but it is neither sampled nor trained on."""
    max_staleness: NonNegativeInt = 0
    """Above 0, sampling goes on during training, and a step takes the first groups that end. No token that is trained
    on was drawn by weights more than this many steps old."""

    max_turns: PositiveInt | None = None
    """The turn limit per episode, by default the environment's own. For an agent it limits calls, by default to 32."""
    max_episode_tokens: PositiveInt | None = None
    """The token limit for an episode's prompt, replies and observations together, by default the model's context."""
    environment_timeout: Annotated[float, Field(gt=0, le=1e6)] = 60.0
    """The time limit in seconds for one call to an environment, or for an agent to make its next call or end."""
    max_environments: PositiveInt | None = None
    """How many environments or agents may run at once. By default twice `engine.max_responses`, and at most 32 copies
    of `task.agent_command`."""
    lockstep: bool = False
    """Wait for every environment before sampling continues, so that timing cannot change a run's floating-point
    results. With `max_staleness`, it applies only to evaluations."""

    @property
    def groups_in_flight(self) -> int:
        """How many groups are sampled at once.

        With all that `max_staleness` allows, each would be due when its turn came, and none could pass another. So half
        of the allowance keeps the engine busy, and half is slack for slow groups.
        """
        return self.prompts + math.ceil(self.prompts * self.max_staleness / 2)


class EvalConfig(Section):
    every: NonNegativeInt = 20
    """Steps between evaluations, besides those before the first step and after the last. 0 turns evaluation off."""
    samples: PositiveInt = 4
    """Responses per test problem."""
    max_new_tokens: PositiveInt | None = None
    """Defaults to `rollout.max_new_tokens`."""
    temperature: NonNegativeFloat | None = None
    """Defaults to `rollout.temperature`. 0 is greedy."""
    top_p: TopP | None = None
    """Defaults to `rollout.top_p`."""
    top_k: NonNegativeInt | None = None
    """Defaults to `rollout.top_k`."""
    guide: GuideConfig | None = None
    """Guided decoding, which runs the base model together with this one. It cannot be used in training."""
