"""What a teacher is asked, and what it answers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from covey.types import Message

Chat = Sequence[Message]


@dataclass(frozen=True, kw_only=True)
class Reply:
    text: str = ""
    truncated: bool = False
    refusal: str | None = None
    """Why this one request was not answered, as when it is too long for the model."""


class Teacher(Protocol):
    @property
    def identity(self) -> Sequence[object]:
        """Everything but the chat that a reply depends on. The cache is keyed by it."""

    def answer(self, chats: Sequence[Chat], on_reply: Callable[[int, Reply], None]) -> None:
        """Hand over each reply as it comes, in any order, with its chat's place, on the caller's thread."""
