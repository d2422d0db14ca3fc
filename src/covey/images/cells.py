"""An image in any of the forms that data files and libraries give it."""

import base64
import os
import re
from collections.abc import Mapping
from pathlib import PureWindowsPath
from typing import Any
from urllib.parse import unquote, unquote_to_bytes

from covey.errors import InputError
from covey.images.picture import ImageRef

KEYS = ("bytes", "image", "image_url", "base64", "url", "path")
"""Of a dict that holds an image: the first that is filled. `datasets` keeps a file's old name beside its bytes."""

_ADDRESS = re.compile(r"([a-z][a-z0-9+.-]+)://", re.IGNORECASE)
# How PNG, JPEG, GIF and WebP files begin.
_BARE_BASE64 = re.compile(r"(?:iVBORw0KGgo|/9j/|R0lGOD|UklGR)[A-Za-z0-9+/=\s]{30,}")
_LONGEST_NAME = 200


def held_in(cell: Any) -> Any:
    """Whatever the dicts around it. None if they are empty."""
    while isinstance(cell, Mapping):
        cell = next((cell[key] for key in KEYS if cell.get(key) is not None), None)
    return cell


def read_image(cell: Any, *, folder: str, fetch: bool, row: str, number: int) -> ImageRef:
    """A relative path starts from `folder`. `number` counts the row's images."""
    name = f"image {number}"
    try:
        value = held_in(cell)
        if isinstance(value, ImageRef):
            return value
        if isinstance(value, str | os.PathLike):
            value = _from_text(os.fsdecode(value).strip(), folder)
        if isinstance(value, str):
            name = f"the image {value[:_LONGEST_NAME]!r}"
            value = _fetched(value, fetch) if _ADDRESS.match(value) else value
        elif isinstance(value, bytearray | memoryview):
            value = bytes(value)
        elif not (isinstance(value, bytes) or hasattr(value, "getbands")):
            kind = f"a dict with none of {', '.join(KEYS)}" if isinstance(cell, Mapping) else type(cell).__name__
            raise InputError(f"should be a path, bytes, a data: URI or a PIL image, not {kind}")
        return ImageRef.of(value, f"{row}: {name}")
    except InputError as error:
        raise InputError(f"{name} {error}") from None
    except ValueError as error:  # a NUL, or half of a character
        raise InputError(f"{name} cannot be read: {error}") from None


def as_text(picture: ImageRef) -> str:
    """For a JSON file, from which `read_picture` gives it back."""
    if isinstance(picture.content, str):
        return picture.content
    return f"data:application/octet-stream;base64,{base64.b64encode(picture.content).decode()}"


def _from_text(text: str, folder: str) -> bytes | str:
    """The bytes, an address or an absolute path."""
    if text[:5].lower() == "data:":
        kind, _, payload = text.partition(",")
        return _decoded(unquote_to_bytes(payload)) if kind.lower().endswith(";base64") else unquote_to_bytes(payload)
    if _BARE_BASE64.fullmatch(text):
        return _decoded(text.encode())
    if text[:7].lower() == "file://":
        text = unquote(text[7:].removeprefix("localhost"))
    elif _ADDRESS.match(text):
        return text
    return os.path.abspath(os.path.join(folder, os.path.expanduser(PureWindowsPath(text).as_posix())))


def _decoded(text: bytes) -> bytes:
    try:
        return base64.b64decode(text + b"==", altchars=b"-_" if b"-" in text or b"_" in text else None)
    except ValueError:
        raise InputError("is not valid base64") from None


def _fetched(url: str, allowed: bool) -> str:
    if url.partition(":")[0].lower() not in ("http", "https"):
        raise InputError("is an address that cannot be fetched; download it, and give its path")
    if not allowed:
        raise InputError("is an address, and none is fetched unless you set task.fetch_images = true")
    from covey.images.fetching import fetched

    return fetched(url)
