"""A decision point: what the assistant had seen, what it did, and why."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from covey.types import Message

USER = "user"
SPLITS = ("train", "validation", "test")


@dataclass(frozen=True, kw_only=True)
class Label:
    rules: tuple[str, ...]
    thought: str
    by: str
    """`user`, or `model:NAME`."""


@dataclass(frozen=True, kw_only=True)
class DecisionPoint:
    conversation: str
    where: str
    """The file, line and message."""
    prompt: Sequence[Message]
    tools: Sequence[Mapping[str, Any]] | None
    action: Message
    size: int
    """Of the prompt, tools and action together, as JSON."""
    label: Label | None
    split: str | None
    """The one that the user chose."""

    def row(self) -> dict[str, Any]:
        assert self.label is not None
        return {
            "conversation": self.conversation,
            "prompt": list(self.prompt),
            **({"tools": list(self.tools)} if self.tools else {}),
            "action": dict(self.action),
            "rules": list(self.label.rules),
            "thought": self.label.thought,
            "labelled_by": self.label.by,
        }
