"""Saves and loads the learner's state: weights, optimiser states and the states of the algorithm's parts.

A snapshot holds the same in memory, for one process.

Each rank writes its shard to a safetensors file, and any number of ranks can read the shards back. Tensors are stored
by parameter name, so a checkpoint does not depend on parameter order. Loading runs no code, which rules out
torch.distributed.checkpoint: its index is a pickle.
"""

import io
import pickle
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from covey.algorithm.adapters import MODEL
from covey.algorithm.parts import Part
from covey.errors import InputError, RunError
from covey.learner.config import CRITIC, CRITIC_HEAD, SCORER, WEIGHTS, tensor_files
from covey.learner.fsdp import local, local_rows
from covey.learner.learner import Learner
from covey.learner.optimizer import LossScale, Optimizer
from covey.model.critic import Critic
from covey.model.policy import Policy
from covey.model.sets import heads_of, set_of
from covey.model.value_head import LeastSquaresHead
from covey.utils.distributed import SINGLE_PROCESS, Ranks

_STATE_FILE = "learner.pt"

_OptimizerState = dict[str, dict[str, torch.Tensor]]


def save_learner(learner: Learner, folder: Path) -> None:
    """Write this rank's part of a checkpoint to `folder`. It does not communicate with other ranks."""
    ranks = learner.ranks
    _save_weights(learner.policy.trained(), folder, WEIGHTS, ranks, "train")
    if learner.critic is not None:
        _save_weights(learner.critic.model.trained(), folder, CRITIC, ranks, "critic")
    if (head := _fitted_head(learner)) is not None and ranks.is_main:
        _save_shard(head.state(), folder, CRITIC_HEAD, SINGLE_PROCESS)
    if learner.token_scorer is not None:
        _save_weights(learner.token_scorer.model.trained(), folder, SCORER, ranks, "algorithm.scorer")
    parts = {kind: _loadable_state(part) for kind, part in learner.algorithm.parts()}
    state: dict[str, Any] = {"parts": parts, "micro_batch_ceiling": learner.budget.saved()}
    for stem, (optimizer, weights) in _optimizers(learner).items():
        state[stem] = _save_moments(dict(zip(weights, optimizer.states(), strict=True)), folder, stem, ranks)
        if optimizer.loss_scale is not None:
            state[f"{stem}_loss_scale"] = asdict(optimizer.loss_scale)
    if ranks.is_main:
        # torch.save to a path gives an unclear error on a full disk.
        (folder / _STATE_FILE).write_bytes(_pickled(state))


def load_learner(
    learner: Learner, folder: Path, weights: Mapping[str, Tensor] | None = None, fresh_parts: Collection[str] = ()
) -> None:
    """Restore the learner from a checkpoint written by any number of ranks.

    Args:
        weights: the policy's whole weights, for a checkpoint that has neither them nor the optimisers' states.
        fresh_parts: the kinds of algorithm parts whose saved states are not loaded.
    """
    state = torch.load(folder / _STATE_FILE, map_location="cpu", weights_only=True)
    if weights is None:
        _load_weights(learner.policy.trained(), folder, WEIGHTS, learner.ranks)
    else:
        for name, weight in learner.policy.trained().items():
            rows = local_rows(len(weight), learner.ranks)
            if set_of(name, heads_of(learner.policy.causal_lm)) == MODEL:  # a saved model has no heads
                local(weight).copy_(weights[name].detach()[rows.start : rows.stop])
    if learner.critic is not None and "critic_optimizer" in state:  # a branch may add a critic
        _load_critic(learner.critic.model, folder, learner.ranks)
    if SCORER in fresh_parts:  # a branch has another scorer
        state.pop("scorer_optimizer", None)
    if learner.token_scorer is not None and "scorer_optimizer" in state:
        _load_weights(learner.token_scorer.model.trained(), folder, SCORER, learner.ranks)
    for stem, (optimizer, names) in _optimizers(learner).items():
        if weights is not None or stem not in state:
            continue
        moments = _load_moments(folder, stem, learner.ranks)
        states = {_in_any_class(name): scalars | moments.get(name, {}) for name, scalars in state[stem].items()}
        optimizer.restore(states[_in_any_class(name)] for name in names)
        if optimizer.loss_scale is not None:  # the run may have been saved in another precision
            optimizer.loss_scale = LossScale(**state.get(f"{stem}_loss_scale", {}))
    learner.budget.restore(state["micro_batch_ceiling"])
    learner.algorithm.restore({kind: part for kind, part in state["parts"].items() if kind not in fresh_parts})


def snapshot_learner(learner: Learner) -> dict[str, Any]:
    """Return a copy on the CPU of all that a checkpoint has of the learner, and of the reference model."""
    optimizers = {stem: optimizer for stem, (optimizer, _) in _optimizers(learner).items()}
    return {
        "weights": {role: _copies(weights) for role, weights in _weights_by_role(learner).items()},
        "optimizers": {stem: list(map(_copies, optimizer.states())) for stem, optimizer in optimizers.items()},
        "loss_scales": {stem: asdict(each.loss_scale) for stem, each in optimizers.items() if each.loss_scale},
        "parts": {kind: _loadable_state(part) for kind, part in learner.algorithm.parts()},
        "micro_batch_ceiling": learner.budget.saved(),
        CRITIC_HEAD: None if (head := _fitted_head(learner)) is None else _copies(head.state()),
    }


def restore_learner(learner: Learner, snapshot: Mapping[str, Any]) -> None:
    """Put the learner back to a snapshot, which stays as it is. One that does not fit changes nothing."""
    weights = _weights_by_role(learner)
    if _shapes(snapshot["weights"]) != _shapes(weights):
        raise InputError("snapshot: has other weights than this trainer's model, adapter, critic or reference model")
    for role, own in weights.items():
        for name, weight in own.items():
            weight.detach().copy_(snapshot["weights"][role][name])
    for stem, (optimizer, _) in _optimizers(learner).items():
        optimizer.zero_grad()  # a step may have been interrupted
        optimizer.restore(map(_copies, snapshot["optimizers"][stem]))  # torch would update these tensors in place
        if optimizer.loss_scale is not None:
            optimizer.loss_scale = LossScale(**snapshot["loss_scales"].get(stem, {}))
    if (head := _fitted_head(learner)) is not None:
        head.restore(snapshot[CRITIC_HEAD])
    learner.budget.restore(snapshot["micro_batch_ceiling"])
    learner.algorithm.restore(snapshot["parts"])


def _fitted_head(learner: Learner) -> LeastSquaresHead | None:
    return None if learner.critic is None else learner.critic.model.fitted_head


def _weights_by_role(learner: Learner) -> dict[str, Mapping[str, Tensor]]:
    found: dict[str, Mapping[str, Tensor]] = {
        stem: dict(zip(names, optimizer.weights, strict=True))
        for stem, (optimizer, names) in _optimizers(learner).items()
    }
    if learner.reference is not None:
        found["reference"] = dict(zip(learner.policy.trained(), learner.reference.weights, strict=True))
    return found


def _shapes(weights: Mapping[str, Mapping[str, Tensor]]) -> dict[tuple[str, str], torch.Size]:
    return {(role, name): weight.shape for role, own in weights.items() for name, weight in own.items()}


def _copies(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: tensor.detach().to("cpu", copy=True) for name, tensor in tensors.items()}


def load_weights(policy: Policy, folder: Path) -> None:
    """Load only a checkpoint's trainable weights into an unsharded policy."""
    _load_weights(policy.trained(), folder, WEIGHTS, SINGLE_PROCESS)


def warm_start_critic(learner: Learner, folder: Path) -> None:
    """Load the critic's weights, but not its optimiser state, from another run's checkpoint."""
    assert learner.critic is not None
    weights = learner.critic.model.trained()
    try:
        with _open_shards(folder, CRITIC) as saved:
            shapes = {_in_any_class(name): shape for name, shape in saved.shapes().items()}
    except InputError as error:
        raise InputError(f"critic.start: {error}") from None
    if shapes != {_in_any_class(name): list(weight.shape) for name, weight in weights.items()}:
        raise InputError(f"critic.start: the critic in {folder} was made from a model or an adapter of another shape")
    _load_critic(learner.critic.model, folder, learner.ranks)


def _load_critic(critic: Critic, folder: Path, ranks: Ranks) -> None:
    _load_weights(critic.trained(), folder, CRITIC, ranks)
    if critic.fitted_head is not None:
        with _open_shards(folder, CRITIC_HEAD) as saved:
            critic.fitted_head.restore(
                {name: saved.read(name, range(size[0])) for name, size in saved.shapes().items()}
            )


def _optimizers(learner: Learner) -> dict[str, tuple[Optimizer, list[str]]]:
    """Map each optimiser's file stem to the optimiser and the names of its weights."""
    found = {"optimizer": (learner.optimizer, list(learner.policy.trained()))}
    if learner.critic is not None:
        found["critic_optimizer"] = learner.critic.optimizer, list(learner.critic.model.trained())
    if learner.token_scorer is not None:
        found["scorer_optimizer"] = learner.token_scorer.optimizer, list(learner.token_scorer.model.trained())
    return found


def _save_weights(weights: dict[str, nn.Parameter], folder: Path, stem: str, ranks: Ranks, section: str) -> None:
    rows = {name: local(weight) for name, weight in weights.items()}
    for name, shard in rows.items():
        if shard.numel() and not torch.stack(shard.aminmax()).isfinite().all():
            raise RunError(f"{name} has overflowed, so no checkpoint was saved; lower {section}.learning_rate")
    _save_shard(rows, folder, stem, ranks)


def _load_weights(weights: dict[str, nn.Parameter], folder: Path, stem: str, ranks: Ranks) -> None:
    with _open_shards(folder, stem) as saved:
        shapes = saved.shapes()
        names = {_in_any_class(name): name for name in shapes}
        for name, weight in weights.items():
            if (saved_name := names.get(_in_any_class(name))) is None:
                raise InputError(f"{folder} does not fit this model: its {stem} have no {name}")
            if shapes[saved_name] != list(weight.shape):
                raise InputError(f"{folder} does not fit this model: {name} of its {stem} has another shape")
            local(weight).copy_(saved.read(saved_name, local_rows(len(weight), ranks)))


def _in_any_class(name: str) -> str:
    """Return a weight's name in the text-only class, in which format 1 trained some multimodal models."""
    return name.replace("language_model.", "")


def _save_moments(states: _OptimizerState, folder: Path, stem: str, ranks: Ranks) -> _OptimizerState:
    """Save the optimiser's sharded tensors, and return its scalars, such as step counts."""
    moments = {
        f"{name}.{key}": value
        for name, local_state in states.items()
        for key, value in local_state.items()
        if value.dim()
    }
    _save_shard(moments, folder, stem, ranks)
    return {
        name: {key: value for key, value in local_state.items() if not value.dim()}
        for name, local_state in states.items()
    }


def _load_moments(folder: Path, stem: str, ranks: Ranks) -> _OptimizerState:
    states: _OptimizerState = {}
    with _open_shards(folder, stem) as saved:
        for saved_name, shape in saved.shapes().items():
            name, _, key = saved_name.rpartition(".")
            states.setdefault(name, {})[key] = saved.read(saved_name, local_rows(shape[0], ranks))
    return states


def _pickled(value: Any) -> bytes:
    buffer = io.BytesIO()
    torch.save(value, buffer)
    return buffer.getvalue()


def _loadable_state(part: Part) -> dict[str, Any]:
    """Return a part's state after a round trip, so that unloadable state fails on saving and not on resuming."""
    try:
        return torch.load(io.BytesIO(_pickled(part.state)), weights_only=True)
    except (pickle.PickleError, AttributeError, TypeError):
        raise InputError(
            f"algorithm: the state of {part.name} may hold only Python's numbers, text, lists and dicts, and tensors"
        ) from None


def _save_shard(tensors: Mapping[str, Tensor], folder: Path, stem: str, ranks: Ranks) -> None:
    part = f".{ranks.rank:05}-of-{ranks.size:05}" if ranks.size > 1 else ""
    save_file(dict(tensors), folder / f"{stem}{part}.safetensors")


class _ShardReader:
    """Reads tensors that were split along their first dimension across several files."""

    def __init__(self, files: list[Any]) -> None:
        self._files = files

    def shapes(self) -> dict[str, list[int]]:
        per_file = {name: [file.get_slice(name).get_shape() for file in self._files] for name in self._files[0].keys()}  # noqa: SIM118
        return {name: [sum(shape[0] for shape in shapes), *shapes[0][1:]] for name, shapes in per_file.items()}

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
def _open_shards(folder: Path, stem: str) -> Iterator[_ShardReader]:
    paths = tensor_files(folder, stem)
    expected = int(paths[0].stem.rpartition("-of-")[2]) if paths and "-of-" in paths[0].stem else 1
    if len(paths) != expected:
        raise InputError(f"{folder} is damaged: it has {len(paths)} of its {expected} {stem} files")
    with ExitStack() as stack:
        try:
            files = [stack.enter_context(safe_open(path, "pt")) for path in paths]
        except (OSError, SafetensorError) as error:
            raise InputError(f"{folder} is damaged: its {stem} cannot be read: {error}") from None
        yield _ShardReader(files)
