"""Text for a terminal: untrusted text made safe, tables and figures."""

import unicodedata
from collections.abc import Mapping, Sequence
from typing import Any

from covey.redaction import redact_text


def printable(text: str) -> str:
    """Make any text fit for a terminal: secrets are hidden, and control characters are shown as escapes."""
    return escaped(redact_text(text))


def escaped(text: str) -> str:
    """Show control characters as escapes, so that none can move the cursor or recolour the terminal."""
    hidden = ("Cc", "Cf", "Cs")
    return "".join(ascii(c)[1:-1] if c not in "\n\t" and unicodedata.category(c) in hidden else c for c in text)


def one_line(text: str, width: int = 200) -> str:
    line = printable(text).replace("\n", "\\n").replace("\t", " ")
    return line if len(line) <= width else f"{line[: width // 2]} … {line[-(width // 2 - 3) :]}"


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    """A table's lines."""
    cells = [[one_line(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["   ".join(map(str.ljust, row, widths)).rstrip() for row in cells]


def with_interval(value: float, interval: Sequence[float] | None, spec: str) -> str:
    """`65.0% (58.7% to 70.8%)`, each in the format `spec`."""
    return f"{value:{spec}}" + (f" ({interval[0]:{spec}} to {interval[1]:{spec}})" if interval else "")


def size_of_test(problems: int, samples: int) -> str:
    return f"{problems} problem{'s' * (problems != 1)}, {samples} sample{'s' * (samples != 1)} each"


def title_of(evaluation: Mapping[str, Any]) -> str:
    size = size_of_test(evaluation["problems"], evaluation["samples"])
    return f"{one_line(evaluation['set'])}: {size}; 95% intervals"


def duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}:{minutes:02}:{seconds:02}" if hours else f"{minutes}:{seconds:02}"
