"""A random reward, for control runs. Saved configs name it by its import path, so it must stay in this module."""

import hashlib
from collections.abc import Sequence
from typing import Any

from covey.rewards.functions import TrainerState

COIN = "covey.rewards.coin:random"
"""The name of the reward that makes a run a control."""


def random(prompts: Sequence[Any], completions: Sequence[Any], trainer_state: TrainerState) -> list[float]:
    """Return 0 or 1 for each response, with equal probability.

    The value is a hash, so a run repeats and resumes exactly. The hash covers the step and the index in the batch, so
    identical responses get independent values and the model cannot learn a winning text.
    """
    keys = (ascii((trainer_state.global_step, *row)) for row in enumerate(zip(prompts, completions, strict=True)))
    return [float(hashlib.sha256(key.encode()).digest()[0] & 1) for key in keys]
