"""Generated images of four shapes, with a question that the text alone cannot answer."""

import io
import random
from collections.abc import Iterator
from itertools import count, cycle, islice
from typing import Annotated

from pydantic import Field

from covey.data.images import pillow
from covey.errors import InputError
from covey.tasks.base import Split, Task
from covey.types import Row

PROMPT = "What color is the {position} shape? Answer with one word."
COLOURS = {"red": (220, 40, 40), "green": (30, 160, 60), "blue": (40, 80, 220), "yellow": (240, 200, 20)}
POSITIONS = {"left": (28, 64), "right": (100, 64), "top": (64, 28), "bottom": (64, 100)}
SIDE = 128
HELD_OUT = 200


class Pictures(Task):
    """Generated images, for a vision-language model: name the colour of the shape in a given position."""

    train_size: Annotated[int, Field(ge=4, le=20_000)] = 1000
    """Training problems. Four in a row share an image, which a frozen vision encoder then encodes once."""

    def rows(self, split: Split) -> list[Row]:
        try:
            pillow()
        except InputError as error:
            raise InputError(f"task.name: 'pictures' {error}") from None
        rng = random.Random(split)
        if split == "train":
            return list(islice((row for _ in count() for row in _questions(rng)), self.train_size))
        # An image each, since intervals take problems to be independent; and each answer equally often.
        answers = islice(cycle(COLOURS), HELD_OUT)
        return [row for answer in answers for row in _questions(rng) if row["answer"] == answer]


def _questions(rng: random.Random) -> Iterator[Row]:
    """Draw an image, and yield a question about each of its shapes."""
    colours = rng.sample(list(COLOURS), len(POSITIONS))
    image = _drawn(colours, rng)
    for colour, position in zip(colours, POSITIONS, strict=True):
        yield {"prompt": PROMPT.format(position=position), "image": image, "answer": colour}


def _drawn(colours: list[str], rng: random.Random) -> bytes:
    from PIL import Image, ImageDraw

    image, file = Image.new("RGB", (SIDE, SIDE), "white"), io.BytesIO()
    for colour, (x, y) in zip(colours, POSITIONS.values(), strict=True):
        circle = (x + rng.randint(-4, 4), y + rng.randint(-4, 4), rng.randint(14, 19))
        ImageDraw.Draw(image).regular_polygon(circle, rng.choice((3, 4, 6, 40)), fill=COLOURS[colour])
    image.save(file, "PNG", compress_level=1)
    return file.getvalue()
