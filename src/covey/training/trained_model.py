"""Finding a trained model and its base from a run folder or a model name."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from covey.config.schema import Config
from covey.engine.config import GuideConfig
from covey.errors import InputError
from covey.model.config import ModelConfig
from covey.model.info import ModelInfo, paired_model_info, read_model_info
from covey.run.reader import Run, has_result, load_run, result_step
from covey.run.writer import holds_a_run
from covey.training.console import Progress
from covey.training.provenance import pinned, refuse_other_start


def trained_model(name: str | os.PathLike[str]) -> str:
    """Return the `model/` folder of a finished run. Any other name is returned unchanged."""
    if not holds_a_run(Path(name).expanduser()):
        return os.fspath(name)
    run = load_run(name)
    if not has_result(run):
        step = result_step(run)
        earlier = "" if step is None else f", and {run.model_path} holds step {step}"
        raise InputError(
            f"{run.path} has not reached its last step{earlier}; `covey export` makes a model of a checkpoint"
        )
    return str(run.model_path)


def run_of(name: str | os.PathLike[str]) -> Run | None:
    """Return the run for a run folder or its `model/` folder, and None for any other name."""
    path = Path(name).expanduser().absolute()
    folder = path.parent if path.name == "model" and path.is_dir() and not holds_a_run(path) else path
    return load_run(folder) if holds_a_run(folder) else None


def with_eval(config: Config, **changes: Any) -> Config:
    """Return a copy of the config with these `[eval]` settings changed."""
    return config.model_copy(update={"eval": config.eval.model_copy(update=changes)})


def read_models(config: Config) -> tuple[ModelInfo, ModelInfo | None]:
    """Read the config's model and, with a guide, its base. The first then has the stop tokens and context of both."""
    tuned, guide = read_model_info(config.model), config.eval.guide
    if guide is not None and config.engine.name == "vllm":
        raise InputError(
            'eval.guide: needs both models\' logits at every token, which vLLM does not give; set engine.name = "local"'
        )
    _warn_if_earlier_step(tuned.name)
    if guide is None:
        return tuned, None
    base = read_model_info(_base_of(tuned, guide), "the base model")
    _warn_if_earlier_step(base.name)
    if guide.base is None and (run := run_of(tuned.name)):
        refuse_other_start(run, base)
    return paired_model_info(tuned, base), base


def refuse_to_overwrite(out: Path, *names: str) -> None:
    """Raise `InputError` if `out` cannot be a folder, or already contains one of `names`."""
    if blocker := next((path for path in (out, *out.parents) if path.exists() and not path.is_dir()), None):
        raise InputError(f"--out: {blocker} is a file, not a folder")
    if taken := next((name for name in names if os.path.lexists(out / name)), None):
        raise InputError(f"--out: {out / taken} exists; remove it, or choose another folder")


def _warn_if_earlier_step(name: str) -> None:
    """Say which step a run's `model/` holds, if the run has trained further since it was saved."""
    with suppress(InputError):  # the model is usable even if the logs beside it are not
        if (run := run_of(name)) and (step := result_step(run)) is not None and step < len(run.metrics):
            Progress().warn(
                f"using the weights of step {step} from {run.model_path}, but the run has reached step "
                f"{len(run.metrics)}; `covey export` makes a model of its newest checkpoint"
            )


def _base_of(tuned: ModelInfo, guide: GuideConfig) -> ModelConfig:
    if guide.base is not None:
        return ModelConfig(name=trained_model(guide.base))
    if run := run_of(tuned.name):
        start = run.config["model"]
        return pinned(ModelConfig.read({"name": start["name"], "revision": start.get("revision")}, "model"), run)
    if tuned.adapter is not None:
        return ModelConfig(name=tuned.base, revision=tuned.revision)
    raise InputError(
        f"{tuned.name} is neither a run's result nor an adapter, so name the base model: "
        f"as BASE before TUNED, or for an evaluation as eval.guide.base"
    )
