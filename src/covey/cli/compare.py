"""`covey compare`."""

import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from covey.cli.exits import exit_on_error
from covey.errors import InputError
from covey.utils.text import printable

_ARMS = "Config files or folders of finished runs, the baseline first, then settings for every config."


def compare(
    arguments: Annotated[
        list[str] | None, typer.Argument(metavar="[RUN.toml | RUN ...] [key.path=value ...]", help=_ARMS)
    ] = None,
    vary: Annotated[
        list[str] | None, typer.Option(metavar="KEY=A,B", help="An arm for each value. Repeat it for a product.")
    ] = None,
    tune: Annotated[
        list[str] | None, typer.Option(metavar="KEY=X,Y", help="Pick each arm's value on the validation split.")
    ] = None,
    seeds: Annotated[int, typer.Option(help="Runs of each arm.")] = 3,
    out: Annotated[Path | None, typer.Option(help="The folder. Runs in it are reused. By default, a new one.")] = None,
    control: Annotated[bool, typer.Option("--control", help="Add the baseline trained on a random reward.")] = False,
    measure: Annotated[str, typer.Option(help="What decides: accuracy, pass@K, reward/NAME or length.")] = "accuracy",
    jobs: Annotated[int, typer.Option(help="Runs to train at once.")] = 1,
    as_json: Annotated[bool, typer.Option("--json", help="Print the result as JSON.")] = False,
) -> None:
    """Say which settings are better, beyond noise. Trains each arm on several seeds."""
    with exit_on_error():
        from covey.comparison.plan import plan_arms
        from covey.config.loading import configure

        sources = [Path(text) for text in arguments or () if "=" not in text or os.path.exists(text)]
        overrides = [text for text in arguments or () if Path(text) not in sources]
        arms = plan_arms(sources, overrides, vary=vary or (), tune=tune or (), configure=configure)
        if len(arms) == 1 and not (vary or tune or control):
            raise InputError(
                f"{arms[0].name} is the only arm; add --vary key=a,b, --control, or another config or finished run"
            )

        from covey.comparison.results import describe_comparison
        from covey.comparison.runner import compare, to_json
        from covey.training.destination import new_folder_name

        out = out or new_folder_name("compare")
        result = compare(arms, seeds=seeds, out=out, control=control, jobs=jobs, measure=measure)
        print(to_json(result) if as_json else describe_comparison(result))
        print(printable(f"\nCurves and tables: {out / 'report.html'}"), file=sys.stderr)
        if result.failures:
            raise typer.Exit(1)
