"""The `covey` command: parse, call one workflow, print."""

from covey.cli.commands import app
from covey.cli.exits import guarded_stderr


def main() -> None:
    with guarded_stderr():
        app(prog_name="covey")
