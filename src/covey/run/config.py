"""The `[log]` section."""

from pydantic import NonNegativeInt

from covey.utils.settings import Section


class LogConfig(Section):
    episodes: NonNegativeInt = 64
    """The most episodes per step that go to `episodes.jsonl`, in whole groups."""
    report: bool = True
    """Write `report.html` when the run ends or is stopped."""
    tensorboard: bool = False
    """Send the metrics to TensorBoard."""
    wandb: bool = False
    """Send the metrics to Weights & Biases."""
