"""Conversations to decision points, with the policy taken out of their prompts."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from covey.errors import InputError
from covey.recall.preparation.conversations import LoggedConversation
from covey.recall.preparation.messages import has_readable_calls
from covey.recall.preparation.points import DecisionPoint
from covey.recall.preparation.removal import PolicyRemover
from covey.recall.preparation.schemas import Schemas
from covey.types import Message


@dataclass(kw_only=True)
class DecisionExtractor:
    """Also keeps count of what it leaves out, and of what it leaves in that the user may not expect."""

    remover: PolicyRemover
    tools: Schemas | None = None
    """For conversations that have none of their own."""
    drop_system: bool = False
    skipped: Counter[str] = field(default_factory=Counter)
    kept_instructions: Counter[str] = field(default_factory=Counter)
    undeclared_tools: set[str] = field(default_factory=set)

    def points(self, conversation: LoggedConversation) -> Iterator[DecisionPoint]:
        tools = conversation.tools or self.tools
        prompt: list[Message] = []
        size = _size(tools, conversation.where)
        for index, given in enumerate(conversation.messages):
            where = f"{conversation.where}: message {index + 1}"
            if (message := self._without_policy(given, prompt)) is None:
                continue
            size += _size(message, where)
            if message["role"] == "assistant" and index not in conversation.context_only:
                if reason := _why_skipped(conversation, message, prompt):
                    self.skipped[reason] += 1
                else:
                    self._note_calls(message, tools)
                    yield DecisionPoint(
                        conversation=conversation.id,
                        where=where,
                        prompt=tuple(prompt),
                        tools=tools,
                        action={key: value for key, value in message.items() if value},
                        size=size,
                        label=conversation.labels.get(index),
                        split=conversation.split,
                    )
            if message["role"] != "assistant" or _says_something(message):
                prompt.append(message)

    def _without_policy(self, message: Message, before: Sequence[Message]) -> Message | None:
        is_system = message["role"] == "system"
        opens = message["role"] == "user" and all(earlier["role"] != "user" for earlier in before)
        if not is_system and not (opens and self.remover.is_pasted_in(message["content"])):
            return message
        rest = "" if is_system and self.drop_system else self.remover.cleaned(message["content"])
        if rest and is_system:
            self.kept_instructions[rest] += 1
        return {**message, "content": rest} if rest else None

    def _note_calls(self, action: Message, tools: Schemas | None) -> None:
        if tools:
            called = {call["function"]["name"] for call in action.get("tool_calls", ())}
            self.undeclared_tools |= called - {tool["function"]["name"] for tool in tools}


def _why_skipped(conversation: LoggedConversation, action: Message, prompt: Sequence[Message]) -> str | None:
    if conversation.failed:
        return "in a trajectory that failed its task"
    if not _says_something(action):
        return "empty, or a call that was not recorded"
    if all(message["role"] == "system" for message in prompt):
        return "before the user has spoken"
    return None if has_readable_calls(action) else "a call whose arguments are not a JSON object"


def _says_something(message: Message) -> bool:
    return bool(message["content"] or message.get("tool_calls"))


def _size(value: object, where: str) -> int:
    try:
        text = json.dumps(value, ensure_ascii=False)
        return len(text.encode())
    except UnicodeEncodeError as error:
        raise InputError(f"{where}: holds {error.object[error.start]!a}, which is half of a character") from None
    except TypeError as error:
        raise InputError(f"{where}: cannot be written as JSON: {error}") from None
