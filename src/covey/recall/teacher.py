"""The interface of a teacher, and a cache of its replies on disk."""

import hashlib
import json
import re
import sqlite3
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Protocol

from covey.errors import InputError, RunError
from covey.types import ChatReply, Message

Chat = Sequence[Message]
Identity = Sequence[object]
"""Everything except the chat that a reply depends on."""

_REFUSALS_AT_THE_START = 8
_TOO_LONG = re.compile(r"context|too long|too large", re.IGNORECASE)


class Teacher(Protocol):
    """A model that labels decision points."""

    @property
    def identities(self) -> Sequence[Identity]:
        """Replies are cached under the first identity, and looked up under each in turn."""

    def answer(self, chats: Sequence[Chat], on_reply: Callable[[int, ChatReply], None]) -> None:
        """Call `on_reply` with each chat's index and reply, in any order, on the caller's thread."""


class CachedTeacher:
    """Wraps a teacher with a SQLite cache. Each reply is saved as it arrives, and requests are stored as hashes."""

    def __init__(self, teacher: Teacher, path: Path, on_progress: Callable[[int, int], None]) -> None:
        self._teacher, self._path, self._on_progress = teacher, path, on_progress
        self._refusals, self._has_answered = 0, False
        self.asked = self.reused = 0

    def replies(self, chats: Sequence[Chat]) -> list[ChatReply]:
        """Return a reply per chat, asking the teacher only for those that are not cached."""
        identities = self._teacher.identities
        keys = [_cache_key(identities[0], chat) for chat in chats]
        distinct = dict(zip(keys, chats, strict=True))
        with self._database() as database:
            known = {key: reply for key, chat in distinct.items() if (reply := _look_up(database, identities, chat))}
            self.reused += len(known)
            missing = [key for key in distinct if key not in known]

            def keep(index: int, reply: ChatReply) -> None:
                known[missing[index]] = reply
                self._count(reply)
                if reply.refusal is None:  # a refusal costs nothing, and may end with a change to the server
                    row = missing[index], json.dumps(reply.text), reply.truncated
                    database.execute("INSERT OR REPLACE INTO replies VALUES (?, ?, ?)", row)
                self._on_progress(len(known), len(distinct))

            if missing:
                self._teacher.answer([distinct[key] for key in missing], keep)
        return [known[key] for key in keys]

    def _count(self, reply: ChatReply) -> None:
        self.asked += 1
        if reply.refusal is None:
            self._has_answered = True
        elif not _TOO_LONG.search(reply.refusal):  # which says nothing of the next request
            self._refusals += 1
        if self._refusals >= _REFUSALS_AT_THE_START and not (self._has_answered or self.reused):
            raise InputError(f"teacher: refused all of the first {self.asked} requests: {reply.refusal}")

    @contextmanager
    def _database(self) -> Iterator[sqlite3.Connection]:
        try:
            with closing(sqlite3.connect(self._path, timeout=60, isolation_level=None)) as database:
                database.execute("CREATE TABLE IF NOT EXISTS replies (key TEXT PRIMARY KEY, text TEXT, truncated INT)")
                yield database
        except sqlite3.OperationalError as error:
            raise RunError(f"{self._path}: cannot be used: {error}") from None
        except sqlite3.DatabaseError as error:
            raise InputError(f"{self._path}: is damaged ({error}); delete it to ask the teacher again") from None


def _cache_key(identity: Identity, chat: Chat) -> str:
    return hashlib.sha256(json.dumps([identity, chat]).encode()).hexdigest()


def _look_up(database: sqlite3.Connection, identities: Sequence[Identity], chat: Chat) -> ChatReply | None:
    for identity in identities:
        key = _cache_key(identity, chat)
        if row := database.execute("SELECT text, truncated FROM replies WHERE key = ?", (key,)).fetchone():
            return ChatReply(text=json.loads(row[0]), truncated=bool(row[1]))
    return None
