"""Exporting a run or one of its checkpoints as a plain Hugging Face model."""

from itertools import takewhile
from pathlib import Path

from covey.chat_format.renderer import ChatRenderer
from covey.errors import InputError, RunError
from covey.learner.config import WEIGHTS
from covey.model.config import ModelConfig
from covey.model.info import read_model_info
from covey.run.files import damage, filling, new_folder
from covey.run.reader import Run, load_run, result_step
from covey.run.result import read_trained, write_trained
from covey.run.writer import copies_of
from covey.training.console import Progress
from covey.training.provenance import keeps_starting_weights, pinned, refuse_other_start


def export(path: Path, folder: Path, step: int | None = None) -> None:
    """Write the weights of `step`, by default the newest, to `folder`, with any adapter merged.

    Only the `[model]` section of the run's config is read, so none of the run's code is executed.
    """
    folder = folder.expanduser().absolute()
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} exists and is not an empty folder; choose another")
    run, checkpoint = _locate(path, step)
    config = _model_config(run).model_copy(update={"quantize": "none"})  # 4 bits would round the adapter away
    model_info = read_model_info(config)
    if not run.model_path.is_dir() and keeps_starting_weights(config, model_info):
        refuse_other_start(run, model_info)
    trained = read_trained(checkpoint or run.model_path)
    renderer = ChatRenderer(config, model_info)  # puts a template of the user's own into the tokenizer
    if "tools" in run.info or (run.info["format"] == 1 and run.config["task"].get("tools")):
        renderer.template.extend()

    from covey.learner.checkpoint import load_weights
    from covey.model.adapters import merge_adapter
    from covey.model.loading import load_model, save_model
    from covey.model.policy import Policy

    model = load_model(config, model_info, seed=0)
    if checkpoint is not None:
        load_weights(Policy(model), checkpoint)
    try:
        with (filling if folder.exists() else new_folder)(folder) as partial:
            save_model(merge_adapter(model) if config.lora_rank else model, model_info, partial)
            if trained is not None:
                write_trained(partial, trained)
    except OSError as error:
        raise RunError(f"{folder}: cannot be written: {error.strerror or error}") from None


def _model_config(run: Run) -> ModelConfig:
    """Return the config that loads the run's model.

    The chat template is copied into the export, so it must lie inside the run. Otherwise a run from someone else could
    leak one of the user's files.
    """
    settings = run.config["model"]
    if run.model_path.is_dir():
        # The result has the architecture and tokenizer, so a full run needs nothing from outside its folder.
        settings |= {"name": str(run.model_path), "revision": None, "chat_template": None}
    elif "chat_template" in settings:
        copies = copies_of(Path(str(settings["chat_template"])), run)
        settings["chat_template"] = [next(copies), *takewhile(Path.exists, copies)][-1]
    templates = [*run.model_path.glob("*.jinja"), *run.model_path.glob("*/*.jinja"), settings.get("chat_template")]
    for path in filter(None, templates):
        if not any(path.resolve().is_relative_to(own.resolve()) for own in (run.path, run.model_path)):
            raise InputError(f"{path} is a link that leads out of the run; if you trust it, put a copy in its place")
    config = ModelConfig.read(settings, "model")
    return config if run.model_path.is_dir() else pinned(config, run)


def _locate(path: Path, step: int | None) -> tuple[Run, Path | None]:
    """Return the run and the checkpoint to export. None stands for the weights in `model/`."""
    path = path.expanduser().absolute()
    if path.parent.name == "checkpoints" and path.name.removeprefix("step-").isdecimal():
        path, step = path.parent.parent, int(path.name.removeprefix("step-"))
    run = load_run(path)
    checkpoints, final_step = run.checkpoints, result_step(run)
    steps = sorted({*checkpoints, *([] if final_step is None else [final_step])})
    if not steps:
        raise InputError(f"{path} has no checkpoint yet")
    wanted = steps[-1] if step is None else step
    if wanted not in steps:
        raise InputError(f"{path} has no checkpoint of step {step}; it has {', '.join(map(str, steps))}")
    if wanted not in checkpoints:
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
