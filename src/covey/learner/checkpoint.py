"""Saving and loading the learner's state. Each rank writes its own shard, and any number of ranks can read them.

What the learner puts in a checkpoint. Each rank writes its own rows. Reading one runs no code.

Everything is saved by its weight's name, so a checkpoint does not depend on how torch or transformers order them.

Tensors in safetensors files, one a rank, which any number of ranks can read back.

torch's own distributed checkpoint keeps its index as a pickle, so opening one would run its author's code.
"""

import io
import pickle
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from covey.algorithm.parts import Part
from covey.errors import InputError, RunError
from covey.learner.config import CRITIC, WEIGHTS, tensor_files
from covey.learner.fsdp import local, own_rows
from covey.learner.learner import Learner
from covey.learner.optimizer import Optimizer
from covey.model.policy import Policy
from covey.utils.distributed import SINGLE_PROCESS, Ranks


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


STATE = "learner.pt"

States = dict[str, dict[str, torch.Tensor]]
"""An optimiser's, by weight."""


def save_learner(learner: Learner, folder: Path) -> None:
    """It needs no other rank."""
    ranks = learner.ranks
    _save_weights(learner.policy.trained(), folder, WEIGHTS, ranks, "train")
    if learner.critic is not None:
        _save_weights(learner.critic.model.trained(), folder, CRITIC, ranks, "critic")
    parts = {kind: _loadable_state(part) for kind, part in learner.algorithm.parts()}
    state: dict[str, Any] = {"parts": parts, "micro_batch_ceiling": learner.fit.saved()}
    for stem, (optimizer, weights) in _optimizers(learner).items():
        state[stem] = _save_moments(dict(zip(weights, optimizer.states(), strict=True)), folder, stem, ranks)
    if ranks.is_main:
        (folder / STATE).write_bytes(_pickled(state))  # on a full disk, torch's own writer does not say so


def load_learner(learner: Learner, folder: Path) -> None:
    _load_weights(learner.policy.trained(), folder, WEIGHTS, learner.ranks)
    if learner.critic is not None:
        _load_weights(learner.critic.model.trained(), folder, CRITIC, learner.ranks)
    state = torch.load(folder / STATE, map_location="cpu", weights_only=True)
    for stem, (optimizer, weights) in _optimizers(learner).items():
        moments = _load_moments(folder, stem, learner.ranks)
        optimizer.restore(state[stem][name] | moments.get(name, {}) for name in weights)
    learner.fit.restore(state["micro_batch_ceiling"])
    learner.algorithm.restore(state["parts"])


def load_weights(policy: Policy, folder: Path) -> None:
    _load_weights(policy.trained(), folder, WEIGHTS, SINGLE_PROCESS)


def warm_start_critic(learner: Learner, folder: Path) -> None:
    """From another run's checkpoint. Its optimiser starts afresh."""
    assert learner.critic is not None
    weights = learner.critic.model.trained()
    try:
        with saved_rows(folder, CRITIC) as saved:
            shapes = saved.shapes()
    except InputError as error:
        raise InputError(f"critic.start: {error}") from None
    if shapes != {name: list(weight.shape) for name, weight in weights.items()}:
        raise InputError(f"critic.start: the critic in {folder} was made from a model or an adapter of another shape")
    _load_weights(weights, folder, CRITIC, learner.ranks)


def _optimizers(learner: Learner) -> dict[str, tuple[Optimizer, list[str]]]:
    """By the stem of its files, each with the names of its weights."""
    found = {"optimizer": (learner.optimizer, list(learner.policy.trained()))}
    if learner.critic is not None:
        found["critic_optimizer"] = learner.critic.optimizer, list(learner.critic.model.trained())
    return found


def _save_weights(weights: dict[str, nn.Parameter], folder: Path, stem: str, ranks: Ranks, section: str) -> None:
    rows = {name: local(weight) for name, weight in weights.items()}
    for name, own in rows.items():
        if own.numel() and not torch.stack(own.aminmax()).isfinite().all():
            raise RunError(f"{name} has overflowed, so no checkpoint was saved; lower {section}.learning_rate")
    save_rows(rows, folder, stem, ranks)


def _load_weights(weights: dict[str, nn.Parameter], folder: Path, stem: str, ranks: Ranks) -> None:
    with saved_rows(folder, stem) as saved:
        for name, weight in weights.items():
            local(weight).copy_(saved.read(name, own_rows(len(weight), ranks)))


def _save_moments(states: States, folder: Path, stem: str, ranks: Ranks) -> States:
    """Saves what has a row for each of its weight's, and returns the rest."""
    moments = {f"{name}.{key}": value for name, own in states.items() for key, value in own.items() if value.dim()}
    save_rows(moments, folder, stem, ranks)
    return {name: {key: value for key, value in own.items() if not value.dim()} for name, own in states.items()}


def _load_moments(folder: Path, stem: str, ranks: Ranks) -> States:
    states: States = {}
    with saved_rows(folder, stem) as saved:
        for saved_name, shape in saved.shapes().items():
            name, _, key = saved_name.rpartition(".")
            states.setdefault(name, {})[key] = saved.read(saved_name, own_rows(shape[0], ranks))
    return states


def _pickled(value: Any) -> bytes:
    buffer = io.BytesIO()
    torch.save(value, buffer)
    return buffer.getvalue()


def _loadable_state(part: Part) -> dict[str, Any]:
    """Find out now, and not on resuming, that a part's state cannot be read back."""
    try:
        return torch.load(io.BytesIO(_pickled(part.state)), weights_only=True)
    except (pickle.PickleError, AttributeError, TypeError):
        raise InputError(
            f"algorithm: the state of {part.name} may hold only Python's numbers, text, lists and dicts, and tensors"
        ) from None
