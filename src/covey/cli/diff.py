"""The `covey diff`, `covey replace` and `covey extrapolate` commands."""

import math
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from covey.cli.exits import exit_on_error
from covey.errors import InputError, describe_unknown
from covey.utils.text import printable

if TYPE_CHECKING:
    from covey.config.schema import Config
    from covey.run.reader import Run

Models = Annotated[
    list[str],
    typer.Argument(
        metavar="RUN | BASE TUNED [RUN.toml] [key.path=value ...]",
        help="A finished run, or two models (folders, runs or Hub names), followed by settings as for `eval`.",
    ),
]
Out = Annotated[Path | None, typer.Option(help="The output folder. Default: a new folder under runs/.")]


def diff(
    arguments: Models,
    responses: Annotated[
        Path | None,
        typer.Option(metavar="FILE.jsonl", help="Score these `prompt` and `response` rows instead of sampling."),
    ] = None,
    problems: Annotated[int, typer.Option(min=1, help="The number of test problems to sample on.")] = 64,
    out: Out = None,
) -> None:
    """Show which tokens training made more or less likely."""
    with exit_on_error():
        (config, run), out = _configure(arguments, with_task=responses is None), _output_folder(out, "diff")

        from covey.token_diff.diff import PAGE, diff_samples, diff_texts
        from covey.token_diff.report import describe_diff

        result = (
            diff_samples(config, run, out, problems) if responses is None else diff_texts(config, out, str(responses))
        )
        _print_result(describe_diff(result), out / PAGE)


def replace(
    arguments: Models,
    gates: Annotated[
        str, typer.Option(help="Criteria for choosing tokens to replace. Others: entropy-tuned, kl-base, kl-mean.")
    ] = "delta,entropy,kl,random",
    rates: Annotated[
        str, typer.Option(help="Target fractions of the base model's tokens to replace.")
    ] = "0.02,0.05,0.1,0.2,0.4",
    out: Out = None,
) -> None:
    """Measure how few tokens explain the gain. Samples from the base model, with some tokens from the tuned one."""
    with exit_on_error():
        from covey.engine.config import GATES
        from covey.token_diff.report import describe_replacement
        from covey.token_diff.sweeps import sweep_replacement

        names: list[Any] = _parse_list(gates, "--gates")
        if unknown_gates := [name for name in names if name not in GATES]:
            raise InputError(f"--gates: {describe_unknown('gate', unknown_gates[0], GATES)}")
        fractions = _parse_numbers(rates, "--rates")
        if not all(0 < rate < 1 for rate in fractions):
            raise InputError("--rates: each should be between 0 and 1, as 0.1 is for 10%")
        out = _output_folder(out, "replace")
        _print_result(
            describe_replacement(sweep_replacement(*_configure(arguments), out, names, fractions)), out / "replace.html"
        )


def extrapolate(
    arguments: Models,
    gamma: Annotated[str, typer.Option(help="Extrapolation strengths (γ) to try.")] = "0.05,0.2,1",
    tau: Annotated[
        str, typer.Option(help="Thresholds (τ) to try. Extrapolates where Δlog p is at most τ.")
    ] = "-0.4,-0.1,0",
    search_samples: Annotated[
        int | None, typer.Option(min=1, help="Samples per validation problem. Default: eval.samples.")
    ] = None,
    out: Out = None,
) -> None:
    """Amplify what training changed, at sampling time. Tunes γ and τ on validation and reports on test."""
    with exit_on_error():
        from covey.token_diff.report import describe_extrapolation
        from covey.token_diff.sweeps import sweep_extrapolation

        grid, out = (_parse_numbers(gamma, "--gamma"), _parse_numbers(tau, "--tau")), _output_folder(out, "extrapolate")
        results = sweep_extrapolation(*_configure(arguments), out, *grid, search_samples)
        _print_result(describe_extrapolation(results), out / "extrapolate.html")


def _configure(arguments: list[str], with_task: bool = True) -> tuple["Config", "Run | None"]:
    """Return the tuned model's config, with the base model in `eval.guide`, and its run if it has one."""
    from covey.config.loading import configure
    from covey.engine.config import GuideConfig
    from covey.model.config import ModelConfig
    from covey.run.names import locate
    from covey.training.console import Progress
    from covey.training.evaluate import settings_of_trained
    from covey.training.trained_model import trained_model, with_eval

    overrides = [text for text in arguments if "=" in text and not os.path.exists(text)]
    files = [text for text in arguments if text not in overrides and text.lower().endswith(".toml")]
    models = [text for text in arguments if text not in (*overrides, *files)]
    if len(models) not in (1, 2) or len(files) > 1 or not all(models):
        raise InputError("give a run, or a base and a tuned model, and at most one config file")
    own = ("model.name", "model.revision", "eval.guide")
    if key := next((text.partition("=")[0] for text in overrides if text.startswith(own)), None):
        raise InputError(f"{key}: is not a setting of this command, whose arguments name the models and the gates")
    if not with_task and (key := next((text for text in overrides if text.startswith(("task", "rewards"))), None)):
        raise InputError(f"{key.partition('=')[0]}: cannot be used with --responses, whose rows hold complete prompts")
    run, step = (None if files else locate(models[-1])) or (None, None)
    given: Any = files[0] if files else settings_of_trained(run, step) if run else None
    if run and not with_task:
        if given["task"].keys() & {"system_prompt", "prompt_template"}:
            Progress().warn("the run's system prompt and prompt template are not added to the rows' prompts")
        given = {"model": given["model"] | {"chat_template": None}}  # so that nothing outside its result is needed
    config = configure(given, overrides)
    task = config.task
    if run and with_task and not (task.name or task.train or task.test or task.sources or task.environment):
        raise InputError(f"task.test: give a file, as the rows of {run.path} came from Python and were not saved")
    if given is None and with_task and task.name == configure(None).task.name:
        Progress().say("No config file was given, so the quickstart's arithmetic task and settings are used.")
    model = ModelConfig.read(dict(config.model) | {"name": trained_model(models[-1]), "revision": None}, "model")
    guide = GuideConfig(base=models[0] if len(models) == 2 else config.eval.guide and config.eval.guide.base)
    engine = config.engine.model_copy(update={"name": "local"})  # vLLM gives no logits
    return with_eval(config.model_copy(update={"model": model, "engine": engine}), guide=guide), run


def _parse_list(text: str, flag: str) -> list[str]:
    if not (items := list(dict.fromkeys(filter(None, (item.strip().lower() for item in text.split(",")))))):
        raise InputError(f"{flag}: is empty")
    return items


def _parse_numbers(text: str, flag: str) -> list[float]:
    try:
        numbers = list(dict.fromkeys(map(float, _parse_list(text.replace("−", "-"), flag))))
    except ValueError:
        numbers = [math.nan]
    if not all(map(math.isfinite, numbers)):
        raise InputError(f"{flag}: should be numbers with commas between them, not {text!r}")
    return numbers


def _output_folder(out: Path | None, label: str) -> Path:
    from covey.training.destination import new_folder_name

    return out.expanduser() if out else new_folder_name(label)


def _print_result(result: str, page: Path) -> None:
    print(result)
    print(printable(f"\nReport: {page}"), file=sys.stderr)
