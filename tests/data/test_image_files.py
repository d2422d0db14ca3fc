"""An image file becomes what a viewer shows, or is refused with the cause."""

import io
import os
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps

from covey.data import images as decoding
from covey.data.images import EncodedImage
from covey.errors import InputError

NOISE = Image.fromarray(np.random.RandomState(0).randint(0, 256, (24, 40, 3), dtype=np.uint8))


def saved(image, format="PNG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def row_of(mode, *pixels):
    image = Image.new(mode, (len(pixels), 1))
    image.putdata(pixels)
    return image


def shown(content):
    image = EncodedImage.of(content).open()
    assert image.mode == "RGB"
    return np.asarray(image)[0].tolist()


@pytest.mark.parametrize(
    ("image", "format", "options", "greys"),
    [
        (row_of("L", 0, 100, 255), "PNG", {}, [0, 100, 255]),
        (row_of("1", 0, 255), "PNG", {}, [0, 255]),
        (row_of("I;16", 0, 25700, 65535), "PNG", {}, [0, 100, 255]),
        (row_of("F", 0.0, 0.2, 1.0), "TIFF", {}, [0, 51, 255]),
        (row_of("CMYK", (0, 0, 0, 255), (0, 0, 0, 0)), "TIFF", {}, [0, 255]),
        (row_of("RGBA", (0, 0, 0, 0), (0, 0, 0, 51), (0, 0, 0, 255)), "PNG", {}, [255, 204, 0]),
        (row_of("LA", (0, 0), (0, 255)), "PNG", {}, [255, 0]),
        (row_of("L", 7, 9), "PNG", {"transparency": 7}, [255, 9]),
        (row_of("L", 7, 9).convert("P"), "PNG", {"transparency": 7}, [255, 9]),
        (row_of("L", 7), "GIF", {"save_all": True, "append_images": [row_of("L", 200)]}, [7]),
    ],
    ids="grey bits 16-bit float cmyk alpha grey-alpha colour-key palette animation".split(),
)
def test_grey_and_transparent_images_are_shown_in_rgb_on_white(image, format, options, greys):
    file, expected = saved(image, format, **options), [[grey] * 3 for grey in greys]
    assert shown(file) == expected
    assert shown(Image.open(io.BytesIO(file))) == expected


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF"])
def test_every_exif_orientation_is_set_upright_once(format):
    for orientation in range(1, 9):
        exif = Image.Exif()
        exif[0x0112] = orientation
        file = saved(NOISE, format, exif=exif)
        expected = ImageOps.exif_transpose(Image.open(io.BytesIO(file)))
        assert expected.size == ((24, 40) if orientation > 4 else (40, 24))
        for picture in (
            EncodedImage.of(file),
            EncodedImage.of(Image.open(io.BytesIO(file))),
            EncodedImage.of(expected),
        ):
            assert picture.size == expected.size
            assert ImageOps.exif_transpose(picture.open()).tobytes() == expected.tobytes()


def claiming(width, height):
    """A small PNG file whose header gives this size."""
    file = saved(NOISE)
    header = b"IHDR" + struct.pack(">II", width, height) + file[24:29]
    return file[:12] + header + struct.pack(">I", zlib.crc32(header)) + file[33:]


@pytest.mark.parametrize(
    ("file", "cause"),
    [
        (b"", "is corrupt, or is not in a supported format"),
        (b"<html>Not found</html>", "is corrupt, or is not in a supported format"),
        (saved(NOISE, "EPS"), "not in a supported format"),
        *((saved(NOISE, format)[:-200], "is corrupt") for format in ("PNG", "JPEG", "WEBP", "GIF", "BMP")),
        (saved(NOISE)[:200] + b"x" * 9 + saved(NOISE)[209:], "is corrupt"),
        (claiming(9000, 9000), "has more than 64,000,000 pixels: 9,000 × 9,000"),
        (claiming(90_000, 90_000), "has more than 64,000,000 pixels"),
        (claiming(500, 2), "one side may be at most 200 times the other"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused_as_it_is_read(file, cause):
    with pytest.raises(InputError, match=cause):
        EncodedImage.of(file)


def test_a_huge_file_or_a_pipe_is_refused_unread(tmp_path):
    with (tmp_path / "huge.png").open("wb") as file:
        file.truncate(decoding.MAX_BYTES + 1)
    with pytest.raises(InputError, match="is larger than 64 MB"):
        EncodedImage.of(str(tmp_path / "huge.png"))
    os.mkfifo(tmp_path / "pipe.png")
    with pytest.raises(InputError, match="is not a file"):
        EncodedImage.of(str(tmp_path / "pipe.png"))


def test_a_file_that_changes_during_a_run_names_its_row(tmp_path):
    NOISE.save(tmp_path / "a.png")
    picture = EncodedImage.of(str(tmp_path / "a.png"), "train.jsonl:3: the image")
    NOISE.rotate(90).save(tmp_path / "a.png")
    with pytest.raises(InputError, match=r"train\.jsonl:3: the image has changed"):
        picture.open()


def test_a_pil_image_that_was_drawn_on_is_not_taken_for_its_file(tmp_path):
    row_of("L", 1, 2).save(tmp_path / "a.png")
    with Image.open(tmp_path / "a.png") as image:
        assert EncodedImage.of(image).content == str(tmp_path / "a.png")
        image.putpixel((0, 0), 9)
        assert shown(image) == [[9] * 3, [2] * 3]
