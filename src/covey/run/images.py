"""A run's `images/`: small copies of the images of its logged problems, so that a report needs no data file."""

import re
from collections.abc import Iterable
from pathlib import Path

from covey.images import ImageRef
from covey.images.thumbnails import thumbnail
from covey.run import files

_NAME = re.compile(r"images/[0-9a-f]{16}\.webp")
_MOST_BYTES = 2**18  # over twice what a thumbnail of noise takes


def image_name(picture: ImageRef) -> str:
    """From the run's folder."""
    return f"images/{picture.digest[:16]}.webp"


def save_image(run: Path, pictures: Iterable[ImageRef]) -> None:
    for picture in pictures:
        if not (path := run / image_name(picture)).exists():
            path.parent.mkdir(exist_ok=True)
            with files.filling(path.parent) as folder:
                (folder / path.name).write_bytes(thumbnail(picture))


def load_image(run: Path, name: str) -> bytes | None:
    """None for all but a thumbnail: a log from elsewhere must not get another of the user's files into a page."""
    path = run.resolve() / name
    if _NAME.fullmatch(name) and path.is_file() and path.resolve() == path and path.stat().st_size <= _MOST_BYTES:
        return path.read_bytes()
    return None
