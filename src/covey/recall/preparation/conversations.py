"""Files of conversations: OpenAI messages, tau-bench trajectories and transcripts, and rows prepared earlier."""

import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from covey.errors import InputError, brief, unknown
from covey.recall.preparation.messages import cells_of, openai_message, transcript_messages
from covey.recall.preparation.points import SPLITS, Label
from covey.recall.preparation.schemas import Schemas, as_schemas
from covey.recall.preparation.user_labels import UserLabels
from covey.tasks.columns import messages_in
from covey.tasks.readers import read_file
from covey.tasks.tables import located
from covey.types import Message, Row

MAX_MESSAGES = 1000
TRIAL = "/trial-"
"""Stands between a task and one attempt at it, in a conversation's id."""
_MESSAGE_COLUMNS = ("messages", "traj", "messagesdisplay", "conversation", "conversations")


@dataclass(frozen=True, kw_only=True)
class LoggedConversation:
    id: str
    where: str
    messages: Sequence[Message]
    labels: Mapping[int, Label]
    """By the message's place, from 0."""
    context_only: frozenset[int]
    """The places of messages that are not to be imitated."""
    tools: Schemas | None
    failed: bool
    split: str | None


def read_conversations(path: Path, labels: UserLabels) -> Iterator[LoggedConversation]:
    table = read_file(str(path.expanduser()), _MESSAGE_COLUMNS)
    if not table.rows:
        raise InputError(f"{path}: holds no conversations")
    rows = table.rows
    if all("role" in cells_of(row) for row in rows) and not any(
        cells_of(row).keys() & _MESSAGE_COLUMNS for row in rows
    ):
        if "conversationid" in cells_of(rows[0]):
            raise InputError(f"{path}: has a row for each message; give each conversation a row, with its `messages`")
        with located(str(path)):  # a bare list of messages is one conversation
            yield _conversation({"messages": list(rows)}, str(path), labels)
        return
    for index, row in enumerate(rows):
        with located(table.where(index)):
            yield _conversation(row, table.where(index), labels)


def _conversation(row: Row, where: str, user_labels: UserLabels) -> LoggedConversation:
    cells = cells_of(row)
    is_prepared = "action" in cells and "prompt" in cells
    given = _prepared_messages(cells) if is_prepared else _given_messages(cells, row)
    if len(given) > MAX_MESSAGES:
        raise InputError(f"has {len(given):,} messages; the limit for a conversation is {MAX_MESSAGES:,}")
    messages = [openai_message(message, number) for number, message in enumerate(given, 1)]
    unweighted = {index for index, message in enumerate(given) if cells_of(message).get("weight") == 0}
    return LoggedConversation(
        id=_name(cells, messages),
        where=where,
        messages=messages,
        labels=_labels(cells, given, messages, user_labels),
        context_only=frozenset(range(len(given) - 1) if is_prepared else unweighted),
        tools=as_schemas(_parsed(tools)) if (tools := cells.get("tools") or cells.get("functions")) else None,
        failed="traj" in cells and isinstance(reward := cells.get("reward"), int | float) and reward < 1 - 1e-6,
        split=_split(cells["split"]) if "split" in cells else None,
    )


def _given_messages(cells: Row, row: Row) -> Sequence[Any]:
    value = messages_in(_parsed(next((cells[name] for name in _MESSAGE_COLUMNS if name in cells), None)))
    if isinstance(value, str):
        value = list(transcript_messages(value))
    if not isinstance(value, list):
        raise InputError(f"should have a list of `messages`, or tau-bench's `traj`; its keys are {brief(list(row))}")
    system = cells.get("system")
    if isinstance(system, str) and value and openai_message(value[0], 1)["role"] != "system":
        return [{"role": "system", "content": system}, *value]
    return value


def _prepared_messages(cells: Row) -> Sequence[Any]:
    prompt, action = _parsed(cells["prompt"]), _parsed(cells["action"])
    if not isinstance(prompt, list) or not isinstance(action, Mapping):
        raise InputError("`prompt` should be a list of messages, and `action` the assistant's message")
    return [*prompt, {**action, "role": "assistant"}]


def _parsed(value: Any) -> Any:
    """Spreadsheets and databases hold a list as JSON text."""
    if not isinstance(value, str) or not value.lstrip().startswith(("[", "{")):
        return value
    try:
        return json.loads(value)
    except (ValueError, RecursionError):
        raise InputError(f"{brief(value)} starts like JSON, but is not valid JSON") from None


def _labels(cells: Row, given: Sequence[Any], messages: Sequence[Message], reader: UserLabels) -> dict[int, Label]:
    labels = {}
    for index, message in enumerate(given):
        with located(f"message {index + 1}"):
            if (label := reader.read(cells_of(message))) is None:
                continue
            if messages[index]["role"] != "assistant":
                raise InputError("has `rules`, which belong on the assistant's message that follows them")
            labels[index] = label
    replies = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    if replies and (label := reader.read(cells)) is not None:
        labels.setdefault(replies[-1], label)
    return labels


def _name(cells: Row, messages: Sequence[Message]) -> str:
    """Never from the conversation's file or place, so that its split depends on neither."""
    if "taskid" in cells:
        return f"task-{_plain_id(cells['taskid'])}{TRIAL}{_plain_id(cells.get('trial', 0))}"
    is_messages = not cells.keys() & {"messages", "traj", "messagesdisplay", "action"}
    for key in ("conversationid", "id") if is_messages else ("conversationid", "conversation", "id"):
        if key in cells:
            return _plain_id(cells[key])
    spoken = [(m["role"], m["content"].split(), m.get("tool_calls")) for m in messages if m["role"] != "system"]
    return hashlib.sha256(json.dumps(spoken).encode()).hexdigest()[:12]


def _plain_id(value: Any) -> str:
    """A data frame with a gap makes 6.0 of 6."""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value).strip()


def _split(value: Any) -> str:
    name = str(value).strip().lower()
    name = "validation" if name in ("dev", "val", "valid") else name
    if name not in SPLITS:
        raise InputError(unknown("split", str(value), SPLITS))
    return name
