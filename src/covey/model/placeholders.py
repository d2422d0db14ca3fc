"""The tokens that stand for a picture in a prompt."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, Self

from covey.images import ImageRef


def _by_picture_too(compare: Callable[[Any, Any], bool]) -> Callable[["Placeholder", Any], Any]:
    def method(self: "Placeholder", other: Any) -> Any:
        if not isinstance(other, int):
            return NotImplemented
        digest = other.picture.digest if isinstance(other, Placeholder) else ""
        return compare((int(self), self.picture.digest), (int(other), digest))

    return method


class Placeholder(int):
    """The model's image token, knowing its picture.

    To a tensor, a tokenizer or JSON it is that token's id. But it equals only the placeholders of the same picture, so
    whatever shares work between equal tokens keeps two pictures apart. The bare id, which a user may write and a model
    may sample, is an ordinary token.
    """

    picture: ImageRef
    tokens: int
    """How many stand for the picture."""
    grid: tuple[int, int] | None
    """Their rows and columns, if the model's rotary positions go by those."""

    @classmethod
    def of(cls, id: int, picture: ImageRef, tokens: int, grid: tuple[int, int] | None) -> Self:
        made = cls(id)
        made.picture, made.tokens, made.grid = picture, tokens, grid
        return made

    __eq__ = _by_picture_too(operator.eq)
    __ne__ = _by_picture_too(operator.ne)
    __lt__ = _by_picture_too(operator.lt)
    __le__ = _by_picture_too(operator.le)
    __gt__ = _by_picture_too(operator.gt)
    __ge__ = _by_picture_too(operator.ge)

    def __hash__(self) -> int:
        return hash(self.picture.digest)

    @property
    def lag(self) -> int:
        """A grid takes as many positions as its longer side, so the text after it is behind its place by the rest."""
        return 0 if self.grid is None else self.tokens - max(self.grid)


def image_placeholders(tokens: Sequence[int]) -> list[tuple[Placeholder, list[int]]]:
    """Each picture with its places, in a sequence or in a prefix tree's row, which never branches inside one."""
    found: list[tuple[Placeholder, list[int]]] = []
    for place, token in enumerate(tokens):
        if type(token) is Placeholder:
            if not found or len(found[-1][1]) == found[-1][0].tokens:
                found.append((token, []))
            found[-1][1].append(place)
    return found


def rope_delta(tokens: Sequence[int]) -> int:
    """By how much the rotary positions of what follows are less than its places."""
    return sum(placeholder.lag for placeholder, _ in image_placeholders(tokens))
