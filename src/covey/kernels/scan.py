"""Convolutions and linear recurrences in plain torch: over a tree of runs, and for one step of decoding."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from covey.kernels.interface import Recurrence, ScanRun, widened

_CHUNK_SIZES = (16, 32, 64)
_CHUNK_OVERHEAD = 16  # handing a state to a chunk costs about as much as this many tokens
_NEGLIGIBLE = -30.0  # a log-decay below this counts as total, since denormal numbers slow a CPU down


@dataclass(frozen=True)
class _Level:
    """The chunks that are equally far from a root, which are computed together."""

    size: int
    parents: Tensor | None
    """Each chunk's parent in the level before. None in the first level, and where chunk i continues chunk i."""
    saved: Tensor | None
    """[2, n]: slots to write, and the chunks whose last states go there."""


@dataclass(frozen=True)
class _Chunks:
    """Runs cut into chunks of one size, in the order of their levels."""

    tokens: Tensor
    """[chunks, size]: indices into the row."""
    present: Tensor
    """[chunks, size]: false for padding."""
    places: Tensor
    """[T]: each token's index in the flattened chunks."""
    levels: list[_Level]


class TreeScan:
    """A `Scan` over runs of tokens, each of which continues from its parent's state.

    Autograd adds up the gradients that a state gets from its children.
    """

    def __init__(self, runs: Sequence[ScanRun], device: torch.device) -> None:
        self._runs, self._device, self._length = runs, device, runs[-1].stop
        self._roots = [run for run in runs if run.parent is None]
        self._sources = self._tensor([run.source for run in self._roots])
        self._windows: dict[int, tuple[Tensor, Tensor, Tensor]] = {}

    def convolve(self, x: Tensor, weight: Tensor, bias: Tensor | None, states: Tensor | None = None) -> Tensor:
        if (width := weight.shape[1]) not in self._windows:
            self._windows[width] = self._plan_windows(width)
        earlier, slots, saved = self._windows[width]
        before = x.new_zeros(len(self._roots), width - 1, x.shape[1]) if states is None else self._initial(states)
        row = torch.cat([x, before.flatten(0, 1)])
        if states is not None:
            states.index_copy_(0, slots, row[saved])
        output = _Convolution.apply(row, widened(weight).T.contiguous(), earlier)
        return (output if bias is None else output + bias).to(x.dtype)

    def recur(self, inputs: Recurrence, states: Tensor | None = None) -> Tensor:
        """Compute what stays within a chunk for all chunks at once, and then pass states on, level by level."""
        query, key, value, log_decay, beta = inputs
        chunks, key_heads, dtype = self._chunks, key.shape[1], value.dtype
        size = chunks.tokens.shape[1]

        def chunked(x: Tensor) -> Tensor:
            """Turn [T, heads, D] into [chunks, K, heads per key head, size, D]."""
            x = x.index_select(0, chunks.tokens.flatten()).view(
                -1, size, key_heads, x.shape[1] // key_heads, x.shape[2]
            )
            return widened(x.permute(0, 2, 3, 1, 4).contiguous())

        # Padding neither decays the state nor writes to it.
        present = chunks.present[:, None, None, :, None]
        query, key, value = chunked(query), chunked(key), chunked(value)
        total = (chunked(log_decay[..., None]) * present).cumsum(-2)
        causal = torch.ones(size, size, dtype=torch.bool, device=self._device).tril()
        between = _decay((total - total.mT).where(causal, -torch.inf))
        from_start, to_end = _decay(total), _decay(total[..., -1:, :] - total) * present
        parts = [query, key, value, (query @ key.mT) * between, from_start, to_end]
        if beta is not None:
            # Each token's write depends on the earlier writes of its chunk, which makes a triangular system.
            beta, identity = chunked(beta[..., None]), torch.eye(size, dtype=key.dtype, device=self._device)
            inverse = torch.linalg.solve_triangular((key @ key.mT) * beta, identity, upper=False, unitriangular=True)
            parts.append(inverse * between * beta.mT)

        state = None if states is None else self._initial(states).unflatten(1, (key_heads, -1))
        sizes, outputs = [level.size for level in chunks.levels], []
        for level, *own in zip(chunks.levels, *(part.split(sizes) for part in parts), strict=True):
            if state is not None and level.parents is not None:
                state = state.index_select(0, level.parents)
            output, state = _advance(state, *own)
            outputs.append(output)
            if states is not None and level.saved is not None:
                states.index_copy_(0, level.saved[0], state[level.saved[1]].flatten(1, 2))
        return torch.cat(outputs).to(dtype).flatten(1, 2).transpose(1, 2).flatten(0, 1).index_select(0, chunks.places)

    def _initial(self, states: Tensor) -> Tensor:
        """Return a copy of the state that each root starts from."""
        return states[self._sources].masked_fill_((self._sources == 0).view(-1, *[1] * (states.dim() - 1)), 0)

    def _plan_windows(self, width: int) -> tuple[Tensor, Tensor, Tensor]:
        """Return each token's ancestors, [width − 1, T], the slots to write, and their tokens, [slots, width − 1].

        Ancestors are listed oldest first. Those from before a root follow the row's own tokens.
        """
        previous, before = list(range(-1, self._length + len(self._roots) * (width - 1) - 1)), self._length - 1
        for run in self._runs:
            before += (width - 1) * (run.parent is None)
            previous[run.start] = before if run.parent is None else self._runs[run.parent].stop - 1
        parent_of, taps = self._tensor(previous), [torch.arange(self._length, device=self._device)]
        for _ in range(width - 1):
            taps.insert(0, parent_of[taps[0]])
        windows = torch.stack(taps)
        lasts = self._tensor([run.stop - 1 for run in self._runs for _ in run.targets])
        return windows[:-1], self._tensor([slot for run in self._runs for slot in run.targets]), windows[1:, lasts].T

    @cached_property
    def _chunks(self) -> _Chunks:
        lengths = [run.stop - run.start for run in self._runs]
        size = min(_CHUNK_SIZES, key=lambda size: sum(-(-each // size) for each in lengths) * (size + _CHUNK_OVERHEAD))
        by_level: list[list[tuple[int, ScanRun, int]]] = []  # each chunk's start, run and parent
        lasts: list[tuple[int, int]] = []  # the level of each run's last chunk, and its index there
        for run in self._runs:
            depth, index = (-1, 0) if run.parent is None else lasts[run.parent]
            for start in range(run.start, run.stop, size):
                if (depth := depth + 1) == len(by_level):
                    by_level.append([])
                by_level[depth].append((start, run, index))
                index = len(by_level[depth]) - 1
            lasts.append((depth, index))
        levels: list[_Level] = []
        for level in by_level:
            parents = [parent for _, _, parent in level]
            in_order = not levels or parents == list(range(levels[-1].size))
            ends = [(index, run) for index, (start, run, _) in enumerate(level) if start + size >= run.stop]
            saved = [(slot, index) for index, run in ends for slot in run.targets]
            gathered = None if in_order else self._tensor(parents)
            levels.append(_Level(len(level), gathered, self._tensor(saved).T if saved else None))
        starts, stops = torch.tensor([(start, run.stop) for level in by_level for start, run, _ in level]).split(1, 1)
        tokens = starts + torch.arange(size)
        present = tokens < stops
        places = present.flatten().nonzero()[:, 0][tokens[present].argsort()]
        # Padding repeats a token of its own run, so that a value that is not finite stays in its sequence.
        tokens, present, places = (each.to(self._device) for each in (tokens.minimum(stops - 1), present, places))
        return _Chunks(tokens, present, places, levels)

    def _tensor(self, values: Sequence[Any]) -> Tensor:
        return torch.tensor(values, dtype=torch.long, device=self._device)


def _decay(log_decay: Tensor) -> Tensor:
    return log_decay.clamp(min=_NEGLIGIBLE).exp() * (log_decay > _NEGLIGIBLE)


def _advance(
    state: Tensor | None,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scores: Tensor,
    from_start: Tensor,
    to_end: Tensor,
    correction: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Take chunks from their first states, or from zeros if None. Returns their outputs and their last states."""
    if correction is not None:
        value = correction @ (value if state is None else torch.addcmul(value, key @ state, from_start, value=-1))
    output, written = scores @ value, key.mT @ (value * to_end)
    if state is None:
        return output, written
    return torch.addcmul(output, query @ state, from_start), torch.addcmul(written, state, from_start[..., -1:, :])


class _Convolution(torch.autograd.Function):
    """Sums each token and its ancestors, by taps of shape [width, channels]. It keeps no gathered copies."""

    @staticmethod
    def forward(ctx: Any, row: Tensor, taps: Tensor, earlier: Tensor) -> Tensor:
        ctx.save_for_backward(row, taps, earlier)
        output = row[: earlier.shape[1]] * taps[-1]
        for tap, indices in zip(taps[:-1], earlier, strict=True):
            output.addcmul_(row.index_select(0, indices), tap)
        return output

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (row, taps, earlier), (grad,) = ctx.saved_tensors, grads
        grad_row = torch.nn.functional.pad(grad * taps[-1], (0, 0, 0, len(row) - len(grad)))
        for tap, indices in zip(taps[:-1], earlier, strict=True):
            grad_row.index_add_(0, indices, grad * tap)
        if not ctx.needs_input_grad[1]:
            return grad_row, None, None
        sums = [(grad * row.index_select(0, indices)).sum(0) for indices in earlier]
        return grad_row, torch.stack([*sums, (grad * row[: len(grad)]).sum(0)]), None


class StepScan:
    """A `Scan` for decoding: row i has one token, and advances the state in `slots[i]`."""

    def __init__(self, slots: Tensor) -> None:
        self._slots = slots

    def convolve(self, x: Tensor, weight: Tensor, bias: Tensor | None, states: Tensor | None = None) -> Tensor:
        assert states is not None
        window = torch.cat([states.index_select(0, self._slots), x[:, None]], 1)
        states.index_copy_(0, self._slots, window[:, 1:])
        output = (window * widened(weight).T.contiguous()).sum(1)
        return (output if bias is None else output.add_(bias)).to(x.dtype)

    def recur(self, inputs: Recurrence, states: Tensor | None = None) -> Tensor:
        assert states is not None
        repeats = inputs.value.shape[1] // inputs.key.shape[1]
        query, key = (widened(each)[:, :, None].expand(-1, -1, repeats, -1).flatten(1, 2) for each in inputs[:2])
        decay, value = _decay(widened(inputs.log_decay))[..., None], widened(inputs.value)
        # The old state is read once, for both the query and the key. The new token's own part is added after.
        recalled = self._read(
            states, torch.stack([query] if inputs.beta is None else [query, key], 2) * decay[..., None]
        )
        if inputs.beta is not None:
            value = (value - recalled[:, :, 1]) * inputs.beta[..., None]
        self._write(states, decay[..., None], key[..., None], value[:, :, None])
        return torch.addcmul(recalled[:, :, 0], (query * key).sum(-1, keepdim=True), value).to(inputs.value.dtype)

    def _read(self, states: Tensor, probes: Tensor) -> Tensor:
        """Multiply each row's probes, [rows, H, n, key size], by its state."""
        return probes @ states.index_select(0, self._slots)

    def _write(self, states: Tensor, decay: Tensor, key: Tensor, value: Tensor) -> None:
        states.index_copy_(0, self._slots, states.index_select(0, self._slots).mul_(decay).addcmul_(key, value))
