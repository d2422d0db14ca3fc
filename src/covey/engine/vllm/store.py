"""The folder through which weights reach vLLM, and the labels that tie a server to it."""

import re
import secrets
import shutil
import socket
import tempfile
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from filelock import FileLock, Timeout


class WeightStore:
    """One engine's own folder. It is locked while that lives, so the next can clear up after one that was killed."""

    def __init__(self, parent: str | None) -> None:
        self.id = secrets.token_hex(8)
        self.path = _path(parent, self.id)
        for lock in self.path.parent.glob(f"{_path(parent, '?' * len(self.id)).name}.lock"):
            with suppress(Timeout, OSError):
                if lock.with_suffix("").is_dir():
                    with FileLock(lock, timeout=0):
                        _remove(lock.with_suffix(""))
        self._lock = FileLock(f"{self.path}.lock", thread_local=False)
        self._lock.acquire()
        self.path.mkdir(mode=0o777 if parent else 0o700)

    def keep_only(self, folders: Collection[str | None]) -> None:
        for folder in self.path.iterdir():
            if folder.is_dir() and str(folder) not in folders:
                shutil.rmtree(folder, ignore_errors=True)

    def remove(self) -> None:
        _remove(self.path)
        self._lock.release()


def label_for(shelf: str, stage: int | str) -> str:
    return f"covey-{shelf}-{stage}"


def store_of(label: str) -> str | None:
    """None if no run gave the label."""
    return match[1] if (match := re.fullmatch(r"covey-([0-9a-f]{16})-\w+", label)) else None


def is_in_use(parent: str | None, shelf: str) -> bool:
    """As far as this host can tell."""
    if not (path := _path(parent, shelf)).is_dir():
        return False
    try:
        with FileLock(f"{path}.lock", timeout=0):
            return False
    except OSError as error:
        return isinstance(error, Timeout)


def _path(parent: str | None, shelf: str) -> Path:
    """With the host's name, since not every network file system shares its locks."""
    return Path(parent or tempfile.gettempdir(), f"covey-weights-{socket.gethostname()}-{shelf}")


def _remove(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    Path(f"{folder}.lock").unlink(missing_ok=True)
