"""The images of a problem. Nothing here imports Pillow until there is an image to read."""

from covey.images.picture import ImageRef

__all__ = ["ImageRef"]
