"""Decoding with recurrent states on a CPU, where copying them out of the cache and back would be most of the work."""

from functools import cached_property

import torch
from torch import Tensor

from covey.kernels.scan import StepScan

_LARGE_STATE = 2**14  # numbers per row, from which a call per row costs less than the copies


class InPlaceStepScan(StepScan):
    """Reads and updates each large state where it lies."""

    @cached_property
    def _rows(self) -> list[int]:
        return self._slots.tolist()

    def _read(self, states: Tensor, probes: Tensor) -> Tensor:
        if states[0].numel() < _LARGE_STATE:
            return super()._read(states, probes)
        return torch.stack([torch.bmm(own, states[slot]) for slot, own in zip(self._rows, probes, strict=True)])

    def _write(self, states: Tensor, decay: Tensor, key: Tensor, value: Tensor) -> None:
        if states[0].numel() < _LARGE_STATE:
            return super()._write(states, decay, key, value)
        for slot, own_decay, own_key, own_value in zip(self._rows, decay, key, value, strict=True):
            states[slot].mul_(own_decay).addcmul_(own_key, own_value)
        return None
