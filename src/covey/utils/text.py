"""Reading text files, and making text safe and tidy for a terminal."""

import gzip
import json
import unicodedata
import zlib
from collections.abc import Mapping, Sequence
from itertools import takewhile
from typing import Any

from covey.errors import InputError
from covey.redaction import redact_text

MAX_BYTES = 2**30


def read_text(path: str) -> str:
    """Read a UTF-8, UTF-16 or UTF-32 file, with `\\n` for every line end.

    A file named `*.gz` is decompressed.
    """
    content = _read_bytes(path)
    try:
        text = content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        byte = error.object[error.start]
        raise InputError(f"{path}:{line}: byte {byte:#04x} is not valid here; save the file as UTF-8") from None
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise InputError(f"{path}:{line}: contains a NUL byte; remove it, or save the file as UTF-8")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _read_bytes(path: str) -> bytes:
    content = bytearray()
    try:
        with gzip.open(path) if str(path).lower().endswith(".gz") else open(path, "rb") as file:
            while chunk := file.read(2**24):
                content += chunk
                if len(content) > MAX_BYTES:
                    raise InputError(f"{path}: is larger than {MAX_BYTES:,} bytes, the limit for a text file")
    except (OSError, EOFError, zlib.error) as error:
        raise read_error(path, error) from None
    return bytes(content)


def read_error(path: str, error: Exception) -> InputError:
    """Return the `InputError` to raise for a file that could not be read."""
    if isinstance(error, FileNotFoundError):
        return InputError(f"{path}: no such file")
    if isinstance(error, IsADirectoryError):
        return InputError(f"{path}: is a folder, not a file")
    return InputError(f"{path}: cannot be read: {getattr(error, 'strerror', None) or error}")


def printable(text: str) -> str:
    """Redact secrets and escape control characters, so that text is safe to print."""
    return escape_controls(redact_text(text))


def escape_controls(text: str) -> str:
    """Show control characters as escapes, so that none can move the cursor or recolour the terminal."""
    hidden = ("Cc", "Cf", "Cs")
    return "".join(ascii(c)[1:-1] if c not in "\n\t" and unicodedata.category(c) in hidden else c for c in text)


def one_line(text: str, width: int = 200) -> str:
    """Return printable text on one line, shortened in the middle to about `width` characters."""
    line = printable(text).replace("\n", "\\n").replace("\t", " ")
    return line if len(line) <= width else f"{line[: width // 2]} … {line[-(width // 2 - 3) :]}"


def align_columns(rows: Sequence[Sequence[str]]) -> list[str]:
    """Format rows of cells as lines with left-aligned columns."""
    cells = [[one_line(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["   ".join(map(str.ljust, row, widths)).rstrip() for row in cells]


def with_interval(value: float, interval: Sequence[float] | None, spec: str) -> str:
    """Format a value and its interval with the format `spec`, as in `65.0% (58.7% to 70.8%)`."""
    return f"{value:{spec}}" + (f" ({interval[0]:{spec}} to {interval[1]:{spec}})" if interval else "")


def size_of_test(problems: int, samples: int) -> str:
    return f"{problems} problem{'s' * (problems != 1)}, {samples} sample{'s' * (samples != 1)} each"


def title_of(evaluation: Mapping[str, Any]) -> str:
    """Return the heading of an evaluation record: its test set and size."""
    size = size_of_test(evaluation["problems"], evaluation["samples"])
    return f"{one_line(evaluation['set'])}: {size}; 95% intervals"


def duration(seconds: float) -> str:
    """Format seconds as `m:ss` or `h:mm:ss`."""
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}:{minutes:02}:{seconds:02}" if hours else f"{minutes}:{seconds:02}"


def byte_size(size: int) -> str:
    """Format a number of bytes in GiB, or in MiB if it is under a tenth of one."""
    return f"{size / 2**30:,.2f} GiB" if size >= 2**30 // 10 else f"{size / 2**20:.1f} MiB"


def shorten_distinctly(values: Sequence[str], width: int) -> list[str]:
    """Shorten each value to one line, skipping their common prefix if they would otherwise look the same."""
    lines = [one_line(value, width) for value in values]
    if len(set(lines)) == len(set(values)):
        return lines
    shared = takewhile(lambda letters: len(set(letters)) == 1, zip(*values, strict=False))
    start = max(0, len(list(shared)) - width // 8)
    return [one_line("…" * (start > 0) + value[start:], width) for value in values]


def common_prefix(a: Sequence[object], b: Sequence[object], known: int = 0) -> int:
    """Return how many tokens or words two sequences start with in common, given that it is at least `known`."""
    limit = min(len(a), len(b))
    return next((i for i in range(known, limit) if a[i] != b[i]), limit)
