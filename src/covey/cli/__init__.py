"""The `covey` command. Each subcommand parses its arguments, calls one function and prints the result."""

from covey.cli.exits import guarded_stderr
from covey.errors import RunError, check_platform


def main() -> None:
    try:
        check_platform()
    except RunError as error:
        raise SystemExit(f"error: {error}") from None
    from covey.cli.commands import app

    with guarded_stderr():
        app(prog_name="covey")
