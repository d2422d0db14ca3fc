"""What a run records of its origins, and whether a config may resume it."""

import os
import platform
from dataclasses import replace
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any

import covey
from covey.compare.settings import MAY_CHANGE_ON_RESUME, differing, flatten, shown
from covey.config import Config, as_table, user_files
from covey.errors import InputError
from covey.model.config import ModelConfig
from covey.model.identity import COMMIT, refuse_other_base
from covey.model.source import ModelInfo, read_model_info
from covey.references import refuse_changed_variables
from covey.run.inputs import RunInputs, changed_files
from covey.run.reader import Run, result_step
from covey.run.writer import copies_of, has_ended
from covey.workflows.user_code import algorithm_code, digest_of, grading_code

if TYPE_CHECKING:
    from covey.model.policy import Policy

_TEMPLATE = "the chat template"


def run_info(kind: str, policy: "Policy", fingerprint: str, processes: int) -> dict[str, Any]:
    import torch

    on_gpu = policy.device.type == "cuda"
    return {
        "kind": kind,
        "created": datetime.now(UTC).isoformat(timespec="seconds"),
        "versions": {
            "covey": covey.__version__,
            "python": platform.python_version(),
            **{name: version(name) for name in ("torch", "transformers", "peft")},
        },
        "hardware": {
            "platform": platform.platform(),
            "cpu": f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}",
            "cores": os.cpu_count(),
            "processes": processes,
            "threads": torch.get_num_threads(),
            "device": torch.cuda.get_device_name(policy.device) if on_gpu else policy.device.type,
        },
        "precision": str(policy.placement.precision).removeprefix("torch."),
        "fast_path": policy.shares_prefixes,
        "data_fingerprint": fingerprint,
    }


def refuse_other_settings(run: Run, config: Config) -> None:
    refuse_changed_variables(config.references)
    saved, given = flatten(run.config), flatten(as_table(config))
    # Format 1 took answers as written. Those that are now ambiguous load only once their decimal mark is set.
    free = MAY_CHANGE_ON_RESUME if RunInputs.of(run.info) else (*MAY_CHANGE_ON_RESUME, "task*.decimal_mark")
    # A change to the rollout shows in the evaluation's settings too, and the user is looking for the former.
    for key in sorted(differing([saved, given], free), key=lambda key: key.startswith("eval.")):
        raise InputError(
            f"{key}: is {shown(given.get(key))}, but the run in {run.path} has {shown(saved.get(key))}; "
            f"resume with the same setting, or start a new run"
        )
    if (saved["eval.every"] == 0) != (given["eval.every"] == 0):
        raise InputError("eval.every: evaluation cannot be turned on or off in a run; use `covey eval` beside it")
    if not run.checkpoints and has_ended(run):
        start = f"with model.name={run.model_path}" if run.model_path.exists() else "in another folder"
        raise InputError(f"{run.path} has ended and has no checkpoint left to resume from; start a new run {start}")
    reached = max([result_step(run) or 0, *run.checkpoints])
    if config.train.steps < reached:
        raise InputError(f"train.steps: is {config.train.steps}, but the run in {run.path} is at step {reached}")


def refuse_other_data(run: Run, fingerprint: str) -> None:
    if run.info["data_fingerprint"] != fingerprint:
        raise InputError(f"the data is not what the run in {run.path} began with; restore it, or start a new run")


def inputs_of(config: Config, source: ModelInfo, fingerprint: str) -> RunInputs:
    grading = grading_code(config)
    if config.model.chat_template is None:
        grading[_TEMPLATE] = digest_of(str(source.tokenizer.chat_template).encode())
    return RunInputs(
        data=fingerprint, model=source.identities(), grading_code=grading, algorithm_code=algorithm_code(config)
    )


def recorded_inputs(run: Run, config: Config, now: RunInputs) -> RunInputs:
    """The run's record. For format 1 it is made from the copies in `code/`, and what has none is taken as it is now."""
    if (inputs := RunInputs.of(run.info)) is not None:
        return inputs
    then = _first_copies(run, config)
    return replace(
        now,
        grading_code={file: then.get(file, digest) for file, digest in now.grading_code.items()},
        algorithm_code={file: then.get(file, digest) for file, digest in now.algorithm_code.items()},
    )


def edited_files(run: Run, config: Config, algorithm: bool = True) -> list[str]:
    """The user's files that are no longer as the run last had them. Parts of the `algorithm` may be left out."""
    now = grading_code(config) | (algorithm_code(config) if algorithm else {})
    inputs = RunInputs.of(run.info)
    then = _first_copies(run, config) if inputs is None else inputs.algorithm_code | inputs.grading_code
    return changed_files({file: then.get(file, digest) for file, digest in now.items()}, now)


def changed_inputs(run: Run, config: Config) -> list[str]:
    """The user's files, and the starting model, if they are no longer as the run had them. No weights are loaded."""
    changed = edited_files(run, config)
    if (inputs := RunInputs.of(run.info)) and inputs.model != read_model_info(config.model).identities():
        changed.append(config.model.name)
    return changed


def _first_copies(run: Run, config: Config) -> dict[str, str]:
    digests, taken = {}, set()
    for file in user_files(config):
        taken.add(copy := next(place for place in copies_of(Path(file), run) if place not in taken))
        if copy.is_file():
            digests[file] = digest_of(copy.read_bytes())
    return digests


def pinned(model: ModelConfig, run: Run) -> ModelConfig:
    """The run's starting model. On the hub, that is the commit that the run began from."""
    inputs = RunInputs.of(run.info)
    named = inputs.model.get("adapter", inputs.model["base"]) if inputs else ""
    commit = named.removeprefix(COMMIT) if named.startswith(COMMIT) else None
    return model.model_copy(update={"revision": commit}) if commit else model


def refuse_other_start(run: Run, source: ModelInfo) -> None:
    """Refuse unless `source`, the run's starting model, still has the weights that the run began from."""
    recorded = inputs.model if (inputs := RunInputs.of(run.info)) else {}
    since = run.path / "run.json"
    refuse_other_base(run.path, source.base, source.revision, recorded.get("base"), since)
    if source.adapter is not None:
        refuse_other_base(run.path, source.adapter, source.adapter_revision, recorded.get("adapter"), since)


def keeps_starting_weights(model: ModelConfig, source: ModelInfo) -> bool:
    """Whether some weights are frozen, so that a checkpoint does not hold them."""
    return bool(model.lora_rank) or (source.processor is not None and not model.train_vision)
