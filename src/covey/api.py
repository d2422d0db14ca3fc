"""The functions behind `covey.train`, `covey.evaluate`, `covey.generate` and `covey.doctor`."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from covey.config.loading import ConfigLike, configure
from covey.config.schema import Config
from covey.engine.config import GuideConfig
from covey.envs.base import Environment
from covey.envs.tools import Tool
from covey.errors import InputError
from covey.rollout.config import EvalConfig
from covey.run.names import locate, run_and_step
from covey.run.reader import Run, load_run
from covey.run.writer import holds_a_run
from covey.training import evaluate as evaluation
from covey.training import rl
from covey.training.console import Progress
from covey.training.destination import new_folder_name
from covey.training.doctor import diagnose
from covey.training.trained_model import with_eval
from covey.types import Message, Row, Turn
from covey.utils.distributed import process_group, was_restarted

Rewards = Sequence[Callable[..., Any] | str | Mapping[str, Any]]
Tools = Sequence[Callable[..., Any] | str]


def train(
    config: ConfigLike = None,
    *,
    data: Any = None,
    test: Any = None,
    rewards: Rewards | None = None,
    environment: type[Environment] | None = None,
    tools: Tools | None = None,
    on_step: Callable[[dict[str, Any]], object] | None = None,
    out: str | os.PathLike[str] | None = None,
    resume: bool = False,
) -> Run:
    """Train a model, and return its run folder. Under torchrun, every process makes the same call.

    Args:
        config: a TOML file, a `Config` or nested dicts. With neither this nor `data`, the quickstart.
        data: training rows, as a list of dicts or a Hugging Face dataset, in place of `task.train`.
        test: test rows, or a dict of named sets, in place of `task.test`.
        rewards: functions, built-ins' names or `[[rewards]]` tables, in place of the config's.
        environment: a subclass of `Environment`, in place of `task.environment`.
        tools: functions or built-ins' names, in place of `task.tools`.
        on_step: called after each step with its line of `metrics.jsonl`.
        out: the run folder; by default a new one under `runs/`.
        resume: continue from the newest checkpoint in `out`, if it has one.

    Raises:
        InputError: a setting, file or row is wrong.
        RunError: the run cannot go on, as when a reward keeps failing.
    """
    if resume and out is None:
        raise InputError("resume: needs `out`, the folder of the run")
    resume = resume or (was_restarted() and out is not None)
    folder = new_folder_name("run") if out is None else Path(out).expanduser()
    if resume and config is None and holds_a_run(folder):
        config = load_run(folder).config
    settings = _with_objects(configure(config, quickstart=data is None), rewards, environment, tools)
    with process_group(settings.model.device) as ranks:
        return rl.train(settings, out=folder, resume=resume, data=data, test=test, on_step=on_step, ranks=ranks)


def evaluate(
    config: ConfigLike | Run = None,
    *,
    test: Any = None,
    rewards: Rewards | None = None,
    environment: type[Environment] | None = None,
    tools: Tools | None = None,
    guide: Mapping[str, Any] | None = None,
) -> dict[str, dict[str, Any]]:
    """Evaluate the config's model, or a run's trained one. Returns each test set's metrics, as in `evals.jsonl`.

    `guide` takes the place of `eval.guide`, as in `generate`.
    """
    run, step = run_and_step(config)
    given: Any = config if run is None else evaluation.settings_of_trained(run, step)
    settings = _with_objects(configure(given, quickstart=test is None), rewards, environment, tools)
    if guide is not None:
        settings = with_eval(settings, guide=GuideConfig.read(dict(guide), "guide"))
    return evaluation.evaluate(settings, test, run)


def generate(
    model: ConfigLike | Run,
    prompts: Iterable[str | Sequence[Message]],
    *,
    guide: Mapping[str, Any] | None = None,
    samples: int = 1,
    max_new_tokens: int | None = None,
    temperature: float | None = None,
    top_p: float | None = None,
    seed: int | None = None,
) -> list[list[Turn]]:
    """Sample a list of responses per prompt. Every call loads the model, so give it many prompts at once.

    Args:
        model: a finished run, a model's folder, a hub name, or a config. A run or config brings its `[model]`, its
            system prompt, its tools, and the settings that are not given here. Calls are returned in `Turn.message`
            and not run. The prompt template is not used, nor a run's vLLM settings.
        prompts: each is text, or a list of messages.
        guide: the keys of `eval.guide`, to extrapolate beyond the model: `{"gamma": 0.1, "tau": -0.3}`. Its `base`
            is needed unless the model is a run or an adapter.
    """
    listed = list(prompts)
    if isinstance(prompts, str | Mapping) or any(isinstance(prompt, Mapping) for prompt in listed):
        raise InputError("prompts: should be a list of prompts; for one, write [prompt]")
    config, tools = _config_of(model)
    given = {"max_new_tokens": max_new_tokens, "temperature": temperature, "top_p": top_p, "guide": guide}
    sampling = dict(config.eval) | {"samples": samples} | {key: v for key, v in given.items() if v is not None}
    changes = {"eval": EvalConfig.read(sampling), "seed": config.seed if seed is None else seed}
    return evaluation.generate(config.model_copy(update=changes), listed, tools)


def doctor(config: ConfigLike = None) -> dict[str, Any]:
    """Check this machine with the config's model, and return what `covey doctor --json` prints. It needs no data.

    `ok` is false if one of the `checks` failed.
    """
    return diagnose(configure(config, quickstart=False))


def _config_of(model: ConfigLike | Run) -> tuple[Config, list[Row]]:
    """Return the config and tool schemas to generate with. A run gives nothing that could run code or call a server."""
    name = model.path if isinstance(model, Run) else model
    if not isinstance(name, str | os.PathLike) or os.path.isfile(name):
        config = configure(name, quickstart=False)
        return config, [Tool(tool).schema for tool in config.task.tools or ()]
    run, step = locate(name) or (None, None)
    if run is None:
        return configure({"model": {"name": os.fspath(name)}}), []
    saved = evaluation.settings_of_trained(run, step)
    saved["model"]["chat_template"] = None  # the result has it, and the path may be any of the reader's files
    tools = run.info.get("tools", [])  # format 1 did not record them
    missing = ("prompt_template",) if tools else ("prompt_template", "tools")
    if unused := [f"task.{key}" for key in missing if saved["task"].get(key)]:
        Progress().warn(f"{run.path} was trained with {' and '.join(unused)}, which these prompts do not get")
    saved["task"] = {"system_prompt": saved["task"].get("system_prompt")}  # so that none of the run's code is needed
    # Nor are its servers called, or its options for vLLM taken, which may include trust_remote_code.
    saved["engine"] = {key: value for key, value in saved["engine"].items() if key == "max_responses"}
    return configure({key: value for key, value in saved.items() if key != "rewards"}), tools


def _with_objects(
    config: Config, rewards: Rewards | None, environment: type[Environment] | None, tools: Tools | None
) -> Config:
    """Return the config with the given Python objects in place of its own rewards, environment and tools."""
    changes: dict[str, Any] = {}
    if rewards is not None:
        changes["rewards"] = [rewards] if callable(rewards) or isinstance(rewards, str | Mapping) else list(rewards)
    if environment is not None or tools is not None:
        changes["task"] = dict(config.task) | {"environment": environment, "tools": tools}
    return Config.read(dict(config) | changes) if changes else config
