"""Identifies a model's weights, to detect that the base of a run or an adapter has changed."""

import os
from contextlib import suppress
from pathlib import Path

import xxhash

from covey.errors import InputError
from covey.run.result import file_digest, note_of

COMMIT = "commit:"

_WEIGHTS = ("*.safetensors", "pytorch_model*.bin", "adapter_model.bin")
_CACHED_FROM_BYTES = 64 * 2**20
_SAME_RUN_SECONDS = 5


def weights_identity(name: str, revision: str | None) -> str:
    """Return a digest of a folder's weight files, or `commit:SHA` for a hub model with a resolved revision."""
    if not os.path.isdir(name):
        return f"{COMMIT}{revision or ''}"
    try:
        return xxhash.xxh3_128_hexdigest(" ".join(map(_cached_digest, _weight_files(name))).encode())
    except OSError as error:
        raise InputError(f"{error.filename}: cannot be read: {error.strerror}") from None


def check_base_unchanged(user: str | Path, base: str, revision: str | None, recorded: str | None, since: Path) -> None:
    """Raise unless `base` still holds the weights that `user`, a run or an adapter, was trained from.

    Format 1 has no `recorded` identity. In that case, a base that is a run's output must be older than the file
    `since`.
    """
    if recorded is not None:
        if weights_identity(base, revision) != recorded:
            raise InputError(
                f"{user} was trained from {base}, whose weights have changed since, as they do when that run is "
                f"trained further; put the earlier weights back (`covey export RUN DIR --step N` makes them from a "
                f"checkpoint), or train again from the new ones"
            )
    elif note_of(base) and any(
        file.stat().st_mtime > since.stat().st_mtime + _SAME_RUN_SECONDS for file in _weight_files(base)
    ):
        raise InputError(
            f"{user} was trained from {base}, whose weights were written later and may not be the same; put the "
            f"earlier weights back, or, if they were only copied, confirm that with `touch {since}`"
        )


def _weight_files(folder: str) -> list[Path]:
    return sorted(file for pattern in _WEIGHTS for file in Path(folder).glob(pattern))


def _cached_digest(path: Path) -> str:
    """Return a file's digest, cached for large files. The key includes ctime, which cannot be set back."""
    status = path.stat()
    if status.st_size < _CACHED_FROM_BYTES:
        return file_digest(path)
    stamp = f"{status.st_size} {status.st_ino} {status.st_mtime_ns} {status.st_ctime_ns}"
    cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "covey" / "digests"
    entry = cache / xxhash.xxh3_128_hexdigest(os.fsencode(path.resolve()))
    with suppress(OSError, ValueError):
        digest, known = entry.read_text().splitlines()
        if known == stamp:
            return digest
    digest = file_digest(path)
    with suppress(OSError):  # a read-only home directory only costs time
        cache.mkdir(parents=True, exist_ok=True)
        entry.write_text(f"{digest}\n{stamp}\n")
    return digest
