"""Image references, which are decoded within size limits and only when their pixels are needed.

Error messages here are phrased to follow the image's name, as in "does not exist".
"""

import hashlib
import io
import os
import stat
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import ModuleType
from typing import TYPE_CHECKING, Self

from covey.errors import InputError
from covey.types import ImageRef

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_BYTES = 64 * 2**20
MAX_PIXELS = 64_000_000
MAX_ASPECT = 200
"""The largest aspect ratio, which is the limit of Qwen's processors."""
FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")
"""The formats that may be decoded. Pillow supports more, but runs an external program for one of them."""

_ORIENTATION = 0x0112
_SIDEWAYS = (5, 6, 7, 8)
_END_OF_JPEG = b"\xff\xd9"

THUMBNAIL_SIDE = 384
"""The longest side of a thumbnail, in pixels."""
MAX_LOGGED_IMAGES = 8
"""The most images per problem that logs and reports show."""


def pillow() -> ModuleType:
    """Import `PIL.Image`, or explain how to install it."""
    try:
        from PIL import Image
    except ImportError:
        raise InputError("needs Pillow, which is not installed: pip install pillow") from None
    return Image


def check_bytes(count: int) -> None:
    if count > MAX_BYTES:
        raise InputError(f"is larger than {MAX_BYTES >> 20} MB")


def checked_size(data: bytes) -> tuple[int, int]:
    """Check that an image file is complete, and return its displayed width and height in pixels."""
    # Pillow would warn of its own limit on pixels, which is above ours, and of odd EXIF data.
    with warnings.catch_warnings(action="ignore"), _opened(data) as image:
        size = image.size[::-1] if _orientation(image) in _SIDEWAYS else image.size
        if image.format == "PNG":
            image.verify()
        elif image.format != "WEBP" and not (image.format == "JPEG" and data.endswith(_END_OF_JPEG)):
            image.load()
    return size


def decode_image(data: bytes) -> "Image":
    """Decode an image as a viewer would: upright, in 8-bit sRGB, on white, and only its first frame."""
    with _opened(data) as image:
        return _upright_rgb(image)


def unread_file(image: "Image") -> str | None:
    """Return the path of a PIL image that is opened but not yet loaded, so that it need not stay in memory."""
    path = getattr(image, "filename", None)
    is_unread = path and getattr(image, "tile", None) and image.format in FORMATS and not image.tell()
    return os.path.abspath(os.fsdecode(path)) if path and is_unread and os.path.isfile(path) else None


def encode_png(image: "Image") -> bytes:
    """Encode a PIL image losslessly as PNG."""
    file = io.BytesIO()
    with _faults():
        _check_size(*image.size)
        _upright_rgb(image).save(file, "PNG", compress_level=1)
    return file.getvalue()


def _upright_rgb(image: "Image") -> "Image":
    from PIL import ImageOps

    orientation = _orientation(image)
    image.load()
    shown = _in_rgb(image)
    shown.info.clear()  # the other EXIF data may be broken, and a processor would turn the image a second time
    shown.getexif()[_ORIENTATION] = orientation
    ImageOps.exif_transpose(shown, in_place=True)
    return shown


@contextmanager
def _opened(data: bytes) -> Iterator["Image"]:
    with _faults(), pillow().open(io.BytesIO(data), formats=FORMATS) as image:
        _check_size(*image.size)
        yield image


@contextmanager
def _faults() -> Iterator[None]:
    library = pillow()
    try:
        yield
    except InputError:
        raise
    except library.DecompressionBombError:
        raise InputError(f"has more than {MAX_PIXELS:,} pixels") from None
    except library.UnidentifiedImageError:
        raise InputError(f"is corrupt, or is not in a supported format: {', '.join(FORMATS)}") from None
    except Exception as error:  # decoders raise a dozen unrelated types
        raise InputError(f"is corrupt: {error}") from None


def _check_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise InputError(f"has more than {MAX_PIXELS:,} pixels: {width:,} × {height:,}")
    if not width * height or max(width, height) > MAX_ASPECT * min(width, height):
        raise InputError(f"is {width:,} × {height:,} pixels; one side may be at most {MAX_ASPECT} times the other")


def _orientation(image: "Image") -> int:
    if image.format == "TIFF":  # Pillow turns these itself
        return 1
    with suppress(Exception):  # a viewer ignores EXIF data that it cannot read
        # A PNG's own method decodes the whole image, in search of data that browsers ignore.
        return int(pillow().Image.getexif(image).get(_ORIENTATION, 1))
    return 1


def _in_rgb(image: "Image") -> "Image":
    """Return an RGB copy of the image, with any transparency composited on white."""
    if image.mode == "F" or image.mode.startswith("I"):
        image = _in_8_bits(image)
    if not image.has_transparency_data:
        return _in_srgb(image, image.info.get("icc_profile"))
    layered = image.convert("RGBA")
    shown = pillow().new("RGB", image.size, "white")
    shown.paste(_in_srgb(layered.convert("RGB"), image.info.get("icc_profile")), mask=layered.getchannel("A"))
    return shown


def _in_8_bits(image: "Image") -> "Image":
    """Rescale a 16-bit, 32-bit or float image to 8 bits. Pillow's own conversion would clip it at 255."""
    import numpy as np

    values = np.nan_to_num(np.asarray(image, dtype=np.float32), posinf=0, neginf=0)
    if image.mode.startswith("I;16") or (image.mode == "I" and image.format == "PPM"):
        white = 65535.0
    else:  # 32 bits have no agreed white
        brightest = float(values.max())
        white = next(level for level in (1.0, 255.0, 65535.0, brightest) if brightest <= level)
    grey = pillow().fromarray(np.rint(values.clip(0) * (255 / white)).astype(np.uint8))
    if "transparency" in image.info:
        grey.putalpha(pillow().fromarray(values != image.info["transparency"]))
    return grey


def _in_srgb(image: "Image", profile: bytes | None) -> "Image":
    if profile:
        with suppress(Exception):  # a viewer ignores a profile that is broken, or for other channels
            from PIL import ImageCms

            source = image.convert("RGB") if image.mode == "P" else image
            managed = ImageCms.profileToProfile(
                source, io.BytesIO(profile), ImageCms.createProfile("sRGB"), outputMode="RGB"
            )
            assert managed is not None
            return managed
    return image.convert("RGB")


class EncodedImage(ImageRef):
    """An image file, in memory or on disk, that Pillow decodes."""

    @classmethod
    def of(cls, content: "bytes | str | Image", where: str = "image") -> Self:
        """Check a file's bytes, the file at a path, or a PIL image."""
        if not isinstance(content, bytes | str):
            content = unread_file(content) or encode_png(content)
        data = _bytes_of(content)
        return cls(digest=_digest(data), size=checked_size(data), content=content, where=where)

    def open(self) -> "Image":
        """Decode the image to RGB, as a viewer would show it."""
        try:
            data = _bytes_of(self.content)
            if isinstance(self.content, str) and _digest(data) != self.digest:
                raise InputError("has changed since the data was read")
            return decode_image(data)
        except InputError as error:
            raise InputError(f"{self.where} {error}") from None


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _bytes_of(content: bytes | str) -> bytes:
    if isinstance(content, bytes):
        check_bytes(len(content))
        return content
    try:
        status = os.stat(content)
        if not stat.S_ISREG(status.st_mode):  # reading a pipe or a device might never end
            raise InputError("is not a file")
        check_bytes(status.st_size)
        with open(content, "rb") as file:
            return file.read()
    except FileNotFoundError:
        raise InputError("does not exist") from None
    except (OSError, ValueError) as error:
        raise InputError(f"cannot be read: {getattr(error, 'strerror', None) or error}") from None


def thumbnail(ref: ImageRef) -> bytes:
    """Return a small copy of the image, encoded as WebP."""
    image, file = ref.open(), io.BytesIO()
    image.thumbnail((THUMBNAIL_SIDE, THUMBNAIL_SIDE))
    image.save(file, "WEBP", quality=80)
    return file.getvalue()
