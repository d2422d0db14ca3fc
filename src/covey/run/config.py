"""The `[log]` section."""

from pydantic import NonNegativeInt

from covey.utils.settings import Section


class LogConfig(Section):
    episodes: NonNegativeInt = 64
    """At most this many a step go to `episodes.jsonl`, in whole groups."""
    report: bool = True
    """Write `report.html` when the run ends or is stopped."""
    tensorboard: bool = False
    """Copy the figures to TensorBoard."""
    wandb: bool = False
    """Copy the figures to Weights & Biases."""
