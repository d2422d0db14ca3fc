"""`covey recall`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from covey.cli.exits import exit_on_error

app = typer.Typer(
    no_args_is_help=True,
    rich_markup_mode=None,
    help="Teach a model to recall a policy's rules, so that they need not be in its prompt.",
)

Policy = Annotated[Path, typer.Argument(metavar="POLICY", help="Markdown, plain text, or a rules file.")]


@app.command()
def rules(
    policy: Policy,
    previous: Annotated[
        Path | None, typer.Option(metavar="RULES.jsonl", help="An earlier rules file. Reworded rules keep its ids.")
    ] = None,
) -> None:
    """Print a policy's rules, a line of JSON each."""
    with exit_on_error():
        from covey.rulebook import read_rules, rules_as_jsonl

        before = read_rules(previous) if previous else ()
        sys.stdout.write(rules_as_jsonl(read_rules(policy, before)))
