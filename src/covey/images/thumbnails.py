"""Small copies of images, for a run's folder and its pages."""

import io

from covey.images.picture import ImageRef

SIDE = 384
"""Of the longer side, at most."""
MOST_SHOWN = 8
"""Of one problem's images."""


def thumbnail(picture: ImageRef) -> bytes:
    """A WebP file."""
    image, file = picture.open(), io.BytesIO()
    image.thumbnail((SIDE, SIDE))
    image.save(file, "WEBP", quality=80)
    return file.getvalue()
