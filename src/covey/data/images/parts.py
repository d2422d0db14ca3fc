"""Helpers for a message's content, which is text or a list of text and image parts."""

import re
from collections.abc import Callable, Mapping
from typing import Any

from covey.types import ImageRef, Row

MARK = "<image>"
"""Where an image goes in plain text, as verl writes it."""
_REPEATED_MARK = re.compile(r"(<[^<>\s]{1,30}>)\1{3,}")
_IMAGE_TYPES = ("image", "image_url", "input_image")


def is_image(part: Any) -> bool:
    return isinstance(part, Mapping) and part.get("type") in _IMAGE_TYPES


def as_parts(content: Any) -> list[Mapping[str, Any]]:
    if isinstance(content, str):
        return [{"type": "text", "text": content}] if content else []
    return list(content or ())


def words_in(content: Any, image: str = "") -> str:
    """Return the text of a message's content, with `image` in place of each image."""
    if not isinstance(content, list):
        return str(content)
    return "".join(image if is_image(part) else _words(part) for part in content)


def _words(part: Any) -> str:
    text = part.get("text") if isinstance(part, Mapping) else None
    return text if isinstance(text, str) else str(part)


def counted_marks(rendered: str) -> str:
    """Shorten runs of an image token in a rendered prompt for display, as in `<image>×64`."""
    return _REPEATED_MARK.sub(lambda run: f"{run[1]}×{len(run[0]) // len(run[1])}", rendered)


def images_in(cell: Any) -> list[ImageRef]:
    """Return the images in one of a problem's columns."""
    if isinstance(cell, ImageRef):
        return [cell]
    return cell if isinstance(cell, list) and cell and isinstance(cell[0], ImageRef) else []


def map_images(columns: Row, change: Callable[[ImageRef], Any]) -> Row:
    """Return the columns with `change` applied to each image."""

    def changed(cell: Any) -> Any:
        return change(cell) if isinstance(cell, ImageRef) else list(map(change, images_in(cell))) or cell

    return {name: changed(cell) for name, cell in columns.items()}
