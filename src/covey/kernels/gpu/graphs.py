"""Replaying a pass as a CUDA graph, which launches its hundreds of kernels in one call."""

import warnings
from functools import cache

import torch
from torch import Tensor

from covey.kernels.interface import Pass


class CudaGraphs:
    """A `Recorder`. Where a pass cannot be recorded, it is run as it is."""

    def __init__(self, device: torch.device) -> None:
        torch.cuda.empty_cache()  # the pools of earlier graphs stay reserved, and a capture could not release them
        self._device, self._pool, self._able = device, torch.cuda.graph_pool_handle(), True

    def __call__(self, forward: Pass) -> Pass:
        if not self._able:
            return forward
        usual, aside = torch.cuda.current_stream(self._device), _side_stream(self._device)
        aside.wait_stream(usual)
        with torch.cuda.stream(aside):
            forward()  # libraries set themselves up for a stream at their first call, which a graph could not hold
            replay = self._record(forward)
        usual.wait_stream(aside)
        return replay

    def _record(self, forward: Pass) -> Pass:
        graph = torch.cuda.CUDAGraph()
        try:
            graph.capture_begin(self._pool, capture_error_mode="thread_local")  # the learner may be at work meanwhile
            try:
                results = forward()
            finally:
                graph.capture_end()
        except RuntimeError as error:
            if "out of memory" in str(error):
                raise
            reason = str(error).partition("\n")[0]
            warnings.warn(f"Sampling goes without CUDA graphs, which is slower ({reason})", stacklevel=1)
            self._able = False
            return forward

        def replay() -> list[Tensor]:
            graph.replay()
            return results

        return replay


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """Always the same one, since torch keeps freed memory and cuBLAS's workspace for each stream apart."""
    return torch.cuda.Stream(device)
