"""The errors that Covey reports as one message, with no traceback."""

import difflib
import sys
from collections.abc import Iterable

from covey.redaction import redact_text


class _Redacted(Exception):
    """An exception whose message has its secrets redacted."""

    def __init__(self, *args: object) -> None:
        super().__init__(*(redact_text(arg) if isinstance(arg, str) else arg for arg in args))


class InputError(_Redacted, ValueError):
    """A setting, file or row is wrong. The message names the key, or the file and line. The command exits with 2."""


class RunError(_Redacted, RuntimeError):
    """A run cannot continue, although its input was valid. The command exits with 1."""


class EngineError(RunError):
    """The generation engine failed. The learner is intact, so the run saves a checkpoint before it stops."""


class Stopped(KeyboardInterrupt):
    """A run was interrupted, and saved a checkpoint before it stopped."""


class Stop(Exception):
    """Raise it in `on_step` or `on_eval` to end a run early. The run saves a checkpoint and `model/`, and returns."""


def check_platform() -> None:
    """Raise on Windows, before an import of a POSIX-only module fails with a less helpful error."""
    if sys.platform == "win32":
        raise RunError(
            "Covey does not run on Windows itself. Use WSL, the Windows Subsystem for Linux: `wsl --install`"
        )


def describe_unknown(kind: str, name: str, known: Iterable[str]) -> str:
    """Return a message that `name` is not a known `kind`, suggesting the closest match or listing the choices."""
    choices = sorted(known)
    nearest = difflib.get_close_matches(name.lower(), choices, n=1)
    if nearest:
        return f"unknown {kind} {name!r}; did you mean {nearest[0]!r}?"
    return f"unknown {kind} {name!r}; choose from {', '.join(choices)}" if choices else f"unknown {kind} {name!r}"


def short_repr(value: object) -> str:
    """Return a short, redacted, one-line `repr` to quote in a message."""
    text = " ".join(map(str.strip, redact_text(repr(value)[:2000])[:200].splitlines()))
    return text if len(text) <= 60 else text[:57] + "..."
