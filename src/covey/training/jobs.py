"""Running or previewing either training job by its name, for the command line and the Python API."""

from typing import Any

from covey.config.schema import Config
from covey.run.reader import Run
from covey.training import rl, sft
from covey.training.destination import RunKind
from covey.training.dry_run import dry_run
from covey.training.dry_run.forecast import describe_dry_run
from covey.training.dry_run.sft import describe_sft_dry_run, sft_dry_run
from covey.utils.distributed import process_group


def run(kind: RunKind, config: Config, **arguments: Any) -> Run:
    """Connect to any other ranks, and run the job."""
    with process_group(config.model.device) as ranks:
        return (rl.train if kind == "train" else sft.sft)(config, ranks=ranks, **arguments)


def preview(kind: RunKind, config: Config, **arguments: Any) -> tuple[str, bool]:
    """Return the text of the job's dry run, and whether the run fits."""
    if kind == "sft":
        supervised = sft_dry_run(config, **arguments)
        return describe_sft_dry_run(supervised), supervised.fits
    result = dry_run(config, **arguments)
    return describe_dry_run(result), result.fits
