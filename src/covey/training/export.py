"""Exporting a run or one of its checkpoints as a plain Hugging Face model."""

from pathlib import Path

from covey.errors import InputError, RunError
from covey.learner.config import WEIGHTS
from covey.run.files import damage, filling, is_slim, new_folder
from covey.run.names import locate
from covey.run.reader import Run, load_run, result_step
from covey.run.result import read_trained, write_trained
from covey.training.checkpoint_model import load_checkpoint_model
from covey.training.console import Progress


def export(path: Path, folder: Path, step: int | None = None) -> None:
    """Write the weights of `step`, by default the newest, to `folder`, with any adapter merged.

    Only the `[model]` section of the run's config is read, so none of the run's code is executed.
    """
    folder = folder.expanduser().absolute()
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} exists and is not an empty folder; choose another")
    run, checkpoint = _locate(path, step)
    trained = read_trained(checkpoint or run.model_path)
    model, model_info = load_checkpoint_model(run, checkpoint)

    from covey.model.adapters import merge_adapter
    from covey.model.loading import save_model

    try:
        with (filling if folder.exists() else new_folder)(folder) as partial:
            save_model(merge_adapter(model) if run.config["model"]["lora_rank"] else model, model_info, partial)
            if trained is not None:
                write_trained(partial, trained)
    except OSError as error:
        raise RunError(f"{folder}: cannot be written: {error.strerror or error}") from None


def _locate(path: Path, step: int | None) -> tuple[Run, Path | None]:
    """Return the run and the checkpoint to export. None stands for the weights in `model/`."""
    run, named = locate(path) or (load_run(path), None)
    if named is not None and step not in (None, named):
        raise InputError(f"--step: is {step}, but {path} names step {named}; give only one of them")
    path, step = run.path, step if named is None else named
    checkpoints, final_step = run.checkpoints, result_step(run)
    steps = sorted({*checkpoints, *([] if final_step is None else [final_step])})
    if not steps:
        raise InputError(f"{path} has no checkpoint yet")
    wanted = steps[-1] if step is None else step
    if wanted not in steps:
        raise InputError(f"{path} has no checkpoint of step {step}; it has {', '.join(map(str, steps))}")
    if wanted not in checkpoints or (wanted == final_step and is_slim(checkpoints[wanted])):
        return run, None
    if not (fault := damage(checkpoints[wanted], WEIGHTS)):
        return run, checkpoints[wanted]
    message = f"{checkpoints[wanted]} is damaged: {fault}."
    if step is None and wanted == final_step:  # the same weights are in `model/`
        Progress().warn(f"{message} Exporting step {wanted}, from {run.model_path}.")
        return run, None
    for other in reversed(steps):
        if other != wanted and (other not in checkpoints or not damage(checkpoints[other], WEIGHTS)):
            raise InputError(f"{message} To export the newest intact step instead, pass --step {other}")
    raise InputError(f"{message} {run.path} has no intact checkpoint")
