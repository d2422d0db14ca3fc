"""Tensors in safetensors files, one a rank, which any number of ranks can read back.

torch's own distributed checkpoint keeps its index as a pickle, so opening one would run its author's code.
"""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from covey.errors import InputError
from covey.learner.config import tensor_files
from covey.ranks import Ranks


def save_rows(tensors: Mapping[str, Tensor], folder: Path, stem: str, ranks: Ranks) -> None:
    part = f".{ranks.rank:05}-of-{ranks.size:05}" if ranks.size > 1 else ""
    save_file(dict(tensors), folder / f"{stem}{part}.safetensors")


class SavedRows:
    def __init__(self, files: list[Any]) -> None:
        self._files = files

    def shapes(self) -> dict[str, list[int]]:
        each = {name: [file.get_slice(name).get_shape() for file in self._files] for name in self._files[0].keys()}  # noqa: SIM118
        return {name: [sum(shape[0] for shape in shapes), *shapes[0][1:]] for name, shapes in each.items()}

    def read(self, name: str, rows: range) -> Tensor:
        pieces, start = [], 0
        for file in self._files:
            saved = file.get_slice(name)
            length, *others = saved.get_shape()
            if wanted := range(max(rows.start - start, 0), min(rows.stop - start, length)):
                pieces.append(saved[wanted.start : wanted.stop])
            start += length
        return torch.cat(pieces) if pieces else torch.empty(0, *others)


@contextmanager
def saved_rows(folder: Path, stem: str) -> Iterator[SavedRows]:
    paths = tensor_files(folder, stem)
    expected = int(paths[0].stem.rpartition("-of-")[2]) if paths and "-of-" in paths[0].stem else 1
    if len(paths) != expected:
        raise InputError(f"{folder} is damaged: it has {len(paths)} of its {expected} {stem} files")
    with ExitStack() as stack:
        try:
            files = [stack.enter_context(safe_open(path, "pt")) for path in paths]
        except (OSError, SafetensorError) as error:
            raise InputError(f"{folder} is damaged: its {stem} cannot be read: {error}") from None
        yield SavedRows(files)
