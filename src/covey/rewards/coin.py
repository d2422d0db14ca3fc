"""A reward that says nothing of the response, for a control."""

import hashlib
from collections.abc import Sequence
from typing import Any

from covey.rewards.functions import TrainerState

COIN = "covey.rewards.coin:random"
"""The name of the reward that makes a run a control."""


def random(prompts: Sequence[Any], completions: Sequence[Any], trainer_state: TrainerState) -> list[float]:
    """A fair coin for each response.

    It is a hash, so a run repeats and resumes exactly. The step and the place in the batch are in it, so that equal
    responses get independent flips and no text can be learnt to win.
    """
    keys = (ascii((trainer_state.global_step, *row)) for row in enumerate(zip(prompts, completions, strict=True)))
    return [float(hashlib.sha256(key.encode()).digest()[0] & 1) for key in keys]
