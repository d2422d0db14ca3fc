"""The `[rollout]` and `[eval]` sections."""

from typing import Annotated

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from covey.engine.config import GuideConfig
from covey.utils.settings import Section

TopP = Annotated[float, Field(gt=0, le=1)]


class RolloutConfig(Section):
    prompts: PositiveInt = 4
    """Groups a step. For `covey sft`, examples a step."""
    group_size: PositiveInt = 8
    """Responses a group."""
    max_new_tokens: PositiveInt = 128
    """A turn is cut off here, or where the model's context ends."""
    max_prompt_tokens: PositiveInt | None = None
    """By default the context. A longer prompt is refused before step 1, or dropped: see `task.overlong`."""
    temperature: PositiveFloat = 1.0
    """Log-probs are taken at it, over the whole vocabulary. Of a model's own generation config, only the stop tokens
    are used."""
    top_p: TopP = 1.0
    """Draw only from the likeliest tokens that hold this much probability."""
    top_k: NonNegativeInt = 0
    """Draw only from this many of the likeliest tokens. 0 is no limit."""
    max_staleness: NonNegativeInt = 0
    """Above 0, the next batch is sampled while this one is learnt, by weights at most so many steps old."""

    max_turns: PositiveInt | None = None
    """Turns in an episode. By default the environment's own limit."""
    max_episode_tokens: PositiveInt | None = None
    """An episode's prompt, replies and observations together. By default the model's context."""
    environment_timeout: Annotated[float, Field(gt=0, le=1e6)] = 60.0
    """Seconds for one call of an environment."""
    max_environments: PositiveInt | None = None
    """Episodes open at once. By default twice `engine.max_responses`."""
    lockstep: bool = False
    """Wait for every environment before sampling on, so that timing cannot change how a run rounds."""


class EvalConfig(Section):
    every: NonNegativeInt = 20
    """Steps between evaluations, besides those before the first step and after the last. 0 turns evaluation off."""
    samples: PositiveInt = 4
    """Responses a test problem."""
    max_new_tokens: PositiveInt | None = None
    """By default the rollout's."""
    temperature: NonNegativeFloat | None = None
    """By default the rollout's. 0 is greedy."""
    top_p: TopP | None = None
    """By default the rollout's."""
    top_k: NonNegativeInt | None = None
    """By default the rollout's."""
    guide: GuideConfig | None = None
    """Decode with the base model beside this one. Not for training."""
