"""Repeating a step as a CUDA graph, which launches its hundreds of kernels in one call."""

import warnings
from collections.abc import Callable
from functools import cache

import torch

from covey.model.memory import is_out_of_memory

Step = Callable[[], None]


class Recorder:
    """Its graphs share their memory, so none may leave a result in a tensor that it made."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._able = device, device.type == "cuda"
        self._pool = torch.cuda.graph_pool_handle() if self._able else None

    def run_and_record(self, step: Step) -> Step | None:
        """Take the step once. Where graphs can be had, return one that takes it again on the same tensors."""
        if not self._able:
            step()
            return None
        usual, aside = torch.cuda.current_stream(self._device), _side_stream(self._device)
        aside.wait_stream(usual)
        with torch.cuda.stream(aside):
            step()  # libraries set themselves up for a stream at their first call, which a graph could not hold
            again = self._record(step)
        usual.wait_stream(aside)
        return again

    def _record(self, step: Step) -> Step | None:
        graph = torch.cuda.CUDAGraph()
        try:
            graph.capture_begin(self._pool, capture_error_mode="thread_local")  # the learner may be at work meanwhile
            try:
                step()
            finally:
                graph.capture_end()
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise
            reason = str(error).partition("\n")[0]
            warnings.warn(f"Sampling goes without CUDA graphs, which is slower ({reason})", stacklevel=1)
            self._able = False
            return None
        return graph.replay


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """Always the same one, since torch keeps freed memory and cuBLAS's workspace for each stream apart."""
    return torch.cuda.Stream(device)
