"""The folder of prepared data. Preparing it again never overwrites what somebody else wrote there."""

import hashlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from covey.errors import InputError
from covey.recall.preparation.points import SPLITS
from covey.run.files import write_text

RULES = "rules.jsonl"
DROPPED = "dropped.jsonl"
SUMMARY = "summary.json"
CACHE = "teacher-cache.sqlite"
_WRITTEN = ".written"
"""The hashes of the files that were written here."""


class PreparedFolder:
    def __init__(self, path: Path, policy: Path) -> None:
        self.path = path
        # A rules file that was edited in place and is now the policy stays as its author left it.
        self._holds_policy = (path / RULES).resolve() == policy.resolve()

    @contextmanager
    def claimed(self) -> Iterator[None]:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"{self.path}: cannot be made a folder: {error.strerror}") from None
        self._refuse_foreign_files()
        try:
            lock = FileLock(self.path / ".lock").acquire(timeout=0)
        except Timeout:
            raise InputError(f"{self.path}: another process is preparing data there") from None
        with lock:
            yield

    def write(self, files: Mapping[str, str]) -> None:
        self._refuse_foreign_files()  # labelling can take hours
        # Recorded first, so that files left by a crash halfway are still known as ours.
        hashes = self._written() | {_hash(text.encode()) for text in files.values()}
        write_text(self.path / _WRITTEN, "\n".join(sorted(hashes)))
        for name, text in files.items():
            if not (name == RULES and self._holds_policy):
                write_text(self.path / name, text)

    def _refuse_foreign_files(self) -> None:
        ours = self._written()
        for name in (RULES, DROPPED, SUMMARY, *(f"{split}.jsonl" for split in SPLITS)):
            file = self.path / name
            if file.exists() and not (name == RULES and self._holds_policy) and _hash(file.read_bytes()) not in ours:
                raise InputError(
                    f"{file}: was edited, or written by something else, and would be overwritten; "
                    "move it away or choose another folder. An edited file can be given as input"
                )

    def _written(self) -> set[str]:
        record = self.path / _WRITTEN
        return set(record.read_text(errors="replace").split()) if record.exists() else set()


def _hash(content: bytes) -> str:
    return hashlib.sha256(content.replace(b"\r\n", b"\n")).hexdigest()
