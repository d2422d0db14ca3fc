"""A checkpoint's `checksums.json`, which shows whether its files are as they were written."""

import errno
import json
import zlib
from collections.abc import Iterable
from pathlib import Path

from covey.ranks import ALONE, Ranks
from covey.run import files

_FILE = "checksums.json"

Checksum = dict[str, int]


def seal(folder: Path, ranks: Ranks) -> None:
    """Once every rank has written its files."""
    sums = _checksums(folder, ranks.run_on_main(lambda: sorted(path.name for path in folder.iterdir())), ranks)
    if None in sums.values():
        raise OSError(errno.EIO, "what was written cannot be read back", str(folder))
    ranks.run_on_main(lambda: (folder / _FILE).write_text(files.to_json(sums, indent=1) + "\n"))


def damage(folder: Path, stem: str = "", ranks: Ranks = ALONE) -> str | None:
    """What is wrong with the checkpoint, or with only those of its files whose names begin with `stem`."""
    recorded = ranks.run_on_main(lambda: _recorded(folder))
    if not recorded:
        return f"{_FILE} is missing or cannot be read"
    present = ranks.run_on_main(lambda: {path.name for path in folder.iterdir() if path.is_file()})
    names = [name for name in recorded if name.startswith(stem)]
    for name in names:
        if name not in present:
            return f"{name} is missing"
    for name, actual in _checksums(folder, names, ranks).items():
        if actual is None:
            return f"{name} cannot be read"
        if actual != recorded[name]:
            shorter = actual["bytes"] < recorded[name]["bytes"]
            return f"{name} is cut short" if shorter else f"{name} has changed since it was written"
    return None


def added_files(folder: Path) -> list[str]:
    """What the user has put in a checkpoint. Hidden files are taken to be a file manager's."""
    own = {_FILE, *recorded} if (recorded := _recorded(folder)) else None
    return [path.name for path in folder.iterdir() if own and path.name not in own and not path.name.startswith(".")]


def _recorded(folder: Path) -> dict[str, Checksum]:
    if not (folder / _FILE).is_file():
        return {}
    try:
        sums = json.loads((folder / _FILE).read_bytes())
        return {name: {key: int(own[key]) for key in ("bytes", "crc32")} for name, own in sums.items()}
    except (ValueError, TypeError, KeyError, AttributeError, OverflowError):
        return {}


def _checksums(folder: Path, names: Iterable[str], ranks: Ranks) -> dict[str, Checksum | None]:
    """The ranks share the reading."""
    own = list(names)[ranks.rank :: ranks.size]
    shares = ranks.each(lambda: {name: _checksum(folder / name) for name in own})
    return {name: checksum for share in shares for name, checksum in share.items()}


def _checksum(path: Path) -> Checksum | None:
    """CRC-32 is for accidents, not forgery, and is faster than a disk."""
    size = crc = 0
    try:
        with path.open("rb") as file:
            while chunk := file.read(2**20):
                size, crc = size + len(chunk), zlib.crc32(chunk, crc)
    except OSError as error:
        if error.errno != errno.EIO:  # such as a lack of permission, which is no damage
            raise
        return None
    return {"bytes": size, "crc32": crc}
