"""Parsing `[RUN.toml] [key.path=value ...]`, and choosing the run folder."""

import os
from pathlib import Path
from typing import Any

from covey.errors import InputError
from covey.run.reader import load_run
from covey.run.writer import holds_a_run
from covey.training.destination import new_folder_name, newest_run


def split(arguments: list[str] | None) -> tuple[Path | None, list[str]]:
    """Split arguments into the config file, if one comes first, and the overrides."""
    first, *rest = arguments or ["="]
    if "=" in first and not os.path.exists(first):
        return None, list(arguments or ())
    return Path(first), rest


def locate_run(
    file: Path | None, out: Path | None, resume: bool, unnamed: str = "run"
) -> tuple[Path | dict[str, Any] | None, Path]:
    """Return the config's source and the run folder. A run resumed without a file uses its saved config."""
    if file is not None and file.is_dir():
        file = load_run(file).path / "config.toml"
    is_saved_config = file is not None and file.name == "config.toml" and holds_a_run(file.parent)
    label = unnamed if file is None or is_saved_config else file.stem
    if not resume:
        return file, out or new_folder_name(label)
    out = out or (file.parent if file is not None and is_saved_config else newest_run(label))
    if out is None:
        raise InputError(f"--resume: there is no run called runs/{label}-*; name its folder with --out")
    return (load_run(out).config if file is None and holds_a_run(out) else file), out
