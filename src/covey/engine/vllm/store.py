"""The folder through which weights reach vLLM, and the labels that tie a server to that folder."""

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
    """A temporary folder for one engine's weights.

    It is locked while the engine lives, so that a new store can delete the folders that killed runs left behind.
    """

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
        """Delete all other weight folders in the store."""
        for folder in self.path.iterdir():
            if folder.is_dir() and str(folder) not in folders:
                shutil.rmtree(folder, ignore_errors=True)

    def remove(self) -> None:
        _remove(self.path)
        self._lock.release()


def request_marker(folder: str) -> Path:
    """Return the file with which any rank asks rank 0 to write the weights that it holds in memory to `folder`."""
    return Path(f"{folder}.wanted")


def label_for(store_id: str, stage: int | str) -> str:
    return f"covey-{store_id}-{stage}"


def store_id_of(label: str) -> str | None:
    """Return the store id in a weight label, or None if Covey did not set the label."""
    return match[1] if (match := re.fullmatch(r"covey-([0-9a-f]{16})-\w+", label)) else None


def is_in_use(parent: str | None, store_id: str) -> bool:
    """Return whether a live process on this host holds the store's lock."""
    if not (path := _path(parent, store_id)).is_dir():
        return False
    try:
        with FileLock(f"{path}.lock", timeout=0):
            return False
    except OSError as error:
        return isinstance(error, Timeout)


def _path(parent: str | None, store_id: str) -> Path:
    """Return a store's folder. It includes the host name, because not every network file system shares locks."""
    return Path(parent or tempfile.gettempdir(), f"covey-weights-{socket.gethostname()}-{store_id}")


def _remove(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    Path(f"{folder}.lock").unlink(missing_ok=True)
