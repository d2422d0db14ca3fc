"""Text files as editors and spreadsheets save them."""

import gzip
import json
import zlib

from covey.errors import InputError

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
        raise InputError(f"{path}:{line}: holds a NUL byte; remove it, or save the file as UTF-8")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _read_bytes(path: str) -> bytes:
    content = bytearray()
    try:
        with gzip.open(path) if str(path).lower().endswith(".gz") else open(path, "rb") as file:
            while chunk := file.read(2**24):
                content += chunk
                if len(content) > MAX_BYTES:
                    raise InputError(f"{path}: holds more than {MAX_BYTES:,} bytes, the limit for a text file")
    except (OSError, EOFError, zlib.error) as error:
        raise unreadable(path, error) from None
    return bytes(content)


def unreadable(path: str, error: Exception) -> InputError:
    if isinstance(error, FileNotFoundError):
        return InputError(f"{path}: no such file")
    if isinstance(error, IsADirectoryError):
        return InputError(f"{path}: is a folder, not a file")
    return InputError(f"{path}: cannot be read: {getattr(error, 'strerror', None) or error}")
