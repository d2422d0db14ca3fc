"""Writing a folder that holds a trained model, and the record of the problems that the model was trained on."""

import json
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from covey.errors import InputError
from covey.run import files

NOTE = "covey.json"
"""In a run's `model/`. It has the `step`, since a run that is made longer keeps its earlier result until it ends.
An adapter's also has `base`, the identity of the weights that it was trained on."""
TRAINED = "trained_problems.npy"
"""In `model/`, checkpoints and exports: sorted 64-bit digests of every problem that went into these weights."""

_WEIGHTS = re.compile(r"(adapter_)?model(-\d+-of-\d+)?\.safetensors")
CARD = "README.md"


def note_of(folder: str | Path) -> dict[str, Any]:
    """What Covey noted in a model's folder. It is empty for a model from elsewhere."""
    if not (path := Path(folder) / NOTE).is_file():
        return {}
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise InputError(f"{path}: is damaged: {error}") from None


def file_digest(path: Path) -> str:
    digest = xxhash.xxh3_128()
    with path.open("rb") as file:
        while chunk := file.read(2**22):
            digest.update(chunk)
    return digest.hexdigest()


def read_trained(folder: str | Path) -> np.ndarray | None:
    """The record in a model's folder or a checkpoint. Format 1 and models from elsewhere have none."""
    if not (path := Path(folder) / TRAINED).is_file():
        return None
    try:
        keys = np.load(path, allow_pickle=False)
    except (ValueError, EOFError) as error:
        raise InputError(f"{path}: is damaged: {error}") from None
    if keys.dtype != np.uint64 or keys.ndim != 1:
        raise InputError(f"{path}: is damaged: it is not a list of 64-bit digests")
    return keys


def write_trained(folder: Path, keys: np.ndarray) -> None:
    with (folder / TRAINED).open("wb") as file:
        header = {"descr": "<u8", "fortran_order": False, "shape": keys.shape}
        np.lib.format.write_array_header_1_0(file, header)
        file.write(keys.astype("<u8").tobytes())  # on a full disk, NumPy's own writer does not say so


@contextmanager
def new_model(path: Path, note: dict[str, Any]) -> Iterator[Path]:
    """Like `files.new_folder`, but the files that the user added to the earlier model, or edited in it, are kept.

    An edited model card keeps its name. Any other file whose name the new model needs is numbered: `config.2.json`.
    """
    with files.new_folder(path) as folder:
        yield folder
        small = (file for file in sorted(folder.rglob("*")) if file.is_file() and not _is_bulk(file))
        written = {file.relative_to(folder).as_posix(): file_digest(file) for file in small}
        (folder / NOTE).write_text(files.to_json(note | {"files": written}, indent=1) + "\n")
        for file in _users_files(path, written):
            _keep(file, folder / file.relative_to(path))


def _is_bulk(file: Path) -> bool:
    return file.name in (NOTE, TRAINED) or bool(_WEIGHTS.fullmatch(file.name))


def _users_files(old: Path, written: dict[str, str]) -> Iterator[Path]:
    listed = note_of(old).get("files")
    for file in sorted(old.rglob("*")):
        name = file.relative_to(old).as_posix()
        if (file.parent == old and _is_bulk(file)) or not (file.is_file() or file.is_symlink()):
            continue
        if listed is None and name in written and name != CARD:
            continue  # format 1 kept no list
        known = {written.get(name), (listed or {}).get(name)} - {None}
        if not (known and file.is_file() and file_digest(file) in known):
            yield file


def _keep(file: Path, target: Path) -> None:
    if target.name == CARD:
        target.unlink(missing_ok=True)
    target = next(free for free in files.numbered(target) if not os.path.lexists(free))
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.copy2(file, target, follow_symlinks=False)
