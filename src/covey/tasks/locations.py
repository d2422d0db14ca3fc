"""Where rows are kept: a file, a folder or glob of shards, or `hf:owner/name[/subset][@split]` on the hub."""

import os
import re
from typing import Annotated, Any

from pydantic import BeforeValidator

from covey.paths import absolute

HUB = "hf:"
_HUB_NAME = re.compile(r"(?P<repository>\w[\w.-]*/\w[\w.-]*)(?:/(?P<subset>[\w.+-]+))?(?:@(?P<split>[^@/]+))?")
_WILDCARD = re.compile(r"[*?[]")
_FILE_SUFFIX = re.compile(r"\.[A-Za-z]{2,8}$")


def resolve(location: Any) -> Any:
    """An absolute path, or a hub name with its `hf:`."""
    if isinstance(location, os.PathLike):
        return absolute(location)
    if not isinstance(location, str):
        return location
    if not location.strip():
        raise ValueError("should be a file or a hub data set, not empty")
    if location.startswith(HUB):
        hub_parts(location)
        return location
    if re.match(r"\w{2,}://", location):
        raise ValueError(f"should be a file or hf:owner/name[/subset]@split, not the address {location!r}")
    return HUB + location if _is_bare_hub_name(location) else absolute(location)


Location = Annotated[str, BeforeValidator(resolve)]


def hub_parts(location: str) -> tuple[str, str | None, str | None]:
    """The repository, subset and split."""
    match = _HUB_NAME.fullmatch(location.removeprefix(HUB))
    if match is None:
        raise ValueError(f"should be written as hf:owner/name[/subset]@split, not {location!r}")
    return match["repository"], match["subset"], match["split"]


def short_name(location: str) -> str:
    """A name that stays the same wherever the file is kept."""
    if location.startswith(HUB):
        return location.removeprefix(HUB)
    if is_glob(location):  # what comes before the first wildcard: `train` for train-*.parquet and for train/*.csv
        return os.path.basename(_WILDCARD.split(location)[0].rstrip("/-_.")) or "data"
    return os.path.basename(location)


def is_glob(path: str) -> bool:
    return bool(_WILDCARD.search(path)) and not os.path.exists(path)


def _is_bare_hub_name(name: str) -> bool:
    """A mistyped path must be reported as a missing file, and not be sent to the hub."""
    if not _HUB_NAME.fullmatch(name) or _FILE_SUFFIX.search(name):
        return False
    return not os.path.exists(absolute(os.path.join(getattr(name, "folder", ""), name.partition("/")[0])))
