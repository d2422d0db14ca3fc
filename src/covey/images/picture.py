"""A reference to an image, which is decoded only when it is needed."""

import hashlib
import os
import stat
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Self

from covey.errors import InputError
from covey.images import decoding

if TYPE_CHECKING:
    from PIL.Image import Image


@dataclass(frozen=True, kw_only=True)
class ImageRef:
    """Two are equal when their files' bytes are."""

    digest: str
    """SHA-256 of the file."""
    size: tuple[int, int] = field(compare=False)
    """Width and height of what `open` gives."""
    content: bytes | str = field(compare=False, repr=False)
    """The file's bytes, or its absolute path."""
    where: str = field(default="image", compare=False)
    """Its row, for a fault that shows only when it is decoded."""

    @classmethod
    def of(cls, content: "bytes | str | Image", where: str = "image") -> Self:
        """Check a file's bytes, the file at a path, or a PIL image."""
        if not isinstance(content, bytes | str):
            content = decoding.unread_file(content) or decoding.encoded(content)
        data = _bytes_of(content)
        return cls(digest=_digest(data), size=decoding.checked_size(data), content=content, where=where)

    def open(self) -> "Image":
        """In RGB, as a viewer shows it."""
        try:
            data = _bytes_of(self.content)
            if isinstance(self.content, str) and _digest(data) != self.digest:
                raise InputError("has changed since the data was read")
            return decoding.as_shown(data)
        except InputError as error:
            raise InputError(f"{self.where} {error}") from None


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _bytes_of(content: bytes | str) -> bytes:
    if isinstance(content, bytes):
        decoding.check_bytes(len(content))
        return content
    try:
        status = os.stat(content)
        if not stat.S_ISREG(status.st_mode):  # reading a pipe or a device might never end
            raise InputError("is not a file")
        decoding.check_bytes(status.st_size)
        with open(content, "rb") as file:
            return file.read()
    except FileNotFoundError:
        raise InputError("does not exist") from None
    except (OSError, ValueError) as error:
        raise InputError(f"cannot be read: {getattr(error, 'strerror', None) or error}") from None
