"""Communication between the processes that torchrun starts. A single process does not import torch here."""

import atexit
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from itertools import count
from typing import TYPE_CHECKING, Any, TypeVar

from covey.errors import InputError, RunError

if TYPE_CHECKING:
    from torch import Tensor

Value = TypeVar("Value")

# A rank waits while others sample and grade. One that dies closes its sockets, and is noticed at once.
_TIMEOUT = timedelta(hours=2)
_FAILURE_PATIENCE = timedelta(seconds=60)  # how long a failed rank waits for the others to fail too
_LOST_CONTACT = ("gloo", "nccl", "connection closed by peer", "connection reset by peer")


@dataclass
class _Connection:
    """This process's link to the other ranks. It lasts until the process exits, over any number of jobs."""

    failures: Iterator[int] = field(default_factory=count)
    last_job_failed: bool = False


_CONNECTION = _Connection()


@dataclass(frozen=True)
class Ranks:
    """This process's rank among all ranks. Methods that communicate must be called by every rank, in order."""

    rank: int = 0
    size: int = 1
    local_size: int = 1
    """The number of ranks on this node."""

    @property
    def is_main(self) -> bool:
        """Whether this is rank 0, which writes the run folder and prints."""
        return self.rank == 0

    def gather(self, value: Value) -> list[Value]:
        """Return every rank's value, in rank order."""
        if self.size == 1:
            return [value]
        from torch import distributed

        values: list[Any] = [None] * self.size
        distributed.all_gather_object(values, value)
        return values

    def run_on_all(self, work: Callable[[], Value]) -> list[Value]:
        """Call `work` on every rank and return all the results.

        An `InputError`, `RunError` or `OSError` on one rank is raised on all of them, so that none is left waiting.
        """
        if self.size == 1:
            return [work()]
        outcome: Value | Exception
        try:
            outcome = work()
        except (InputError, RunError, OSError) as error:
            outcome = error
        results = []
        for result in self.gather(outcome):
            if isinstance(result, Exception):
                raise result
            results.append(result)
        return results

    def run_on_main(self, work: Callable[[], Value]) -> Value:
        """Call `work` on rank 0, and return its result on every rank."""
        result: Any = self.run_on_all(lambda: work() if self.is_main else None)[0]
        return result

    def all_failed(self) -> bool:
        """Return whether the other ranks have failed too. Call it before communicating in an error handler.

        It uses the rendezvous store and not a collective, because the others may be in the middle of another one.
        """
        if self.size == 1:
            return True
        from torch import distributed

        store, key = distributed.distributed_c10d._get_default_store(), f"covey-failure-{next(_CONNECTION.failures)}"
        try:
            if store.add(key, 1) == self.size:
                store.set(f"{key}-on-all", "")
            store.wait([f"{key}-on-all"], _FAILURE_PATIENCE)
        except distributed.DistError:
            return False
        return True

    def all_reduce(self, values: "Tensor") -> "Tensor":
        """Sum a tensor over all ranks, in place, and return it."""
        if self.size > 1:
            from torch import distributed

            distributed.all_reduce(values)
        return values

    def balanced_shard(self, costs: Sequence[int]) -> list[int]:
        """Return the indices of this rank's items. The costliest go first, each to the least loaded rank."""
        loads, indices = [0] * self.size, []
        for index in sorted(range(len(costs)), key=lambda index: -costs[index]):
            rank = loads.index(min(loads))
            loads[rank] += costs[index]
            if rank == self.rank:
                indices.append(index)
        return sorted(indices)


SINGLE_PROCESS = Ranks()


def ranks_from_env() -> Ranks:
    """Read this process's rank from torchrun's environment variables."""
    if not all(name in os.environ for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR")):
        return SINGLE_PROCESS
    return Ranks(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]), int(os.environ.get("LOCAL_WORLD_SIZE", 1)))


def was_restarted() -> bool:
    """Return whether torchrun restarted this process after a failure."""
    return int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0)) > 0


@contextmanager
def process_group(device: str) -> Iterator[Ranks]:
    """Connect to the other ranks, if any, and turn a lost connection into a `RunError`. `device` is `model.device`."""
    if (ranks := ranks_from_env()).size == 1:
        yield SINGLE_PROCESS
        return
    if device not in ("auto", "cpu", "cuda"):
        raise InputError(
            f'model.device: in distributed training each process chooses its own device, so set "auto", not {device!r}'
        )
    _connect(ranks, device)
    _CONNECTION.last_job_failed = True
    try:
        yield ranks
        _CONNECTION.last_job_failed = False
    except RuntimeError as error:
        if isinstance(error, RunError) or not any(marker in str(error).lower() for marker in _LOST_CONTACT):
            raise
        raise RunError(
            f"rank {ranks.rank} of {ranks.size} lost contact with another rank, which has probably crashed. "
            "To continue from the newest checkpoint, use --resume or torchrun's --max-restarts. The cause: "
            f"{str(error).splitlines()[0]}"
        ) from None


def _connect(ranks: Ranks, device: str) -> None:
    import torch
    from torch import distributed

    if distributed.is_initialized():
        return
    if on_gpus := device != "cpu" and torch.cuda.is_available():
        if ranks.local_size > (gpus := torch.cuda.device_count()):
            raise InputError(
                f"torchrun started {ranks.local_size} processes on this node, which has {gpus} GPUs; "
                "lower --nproc-per-node"
            )
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
    store, _, _ = next(distributed.rendezvous("env://", timeout=_TIMEOUT))
    # torchrun's store survives a restart and still holds the old processes' addresses.
    attempt = distributed.PrefixStore(f"covey-{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
    backend = "cpu:gloo,cuda:nccl" if on_gpus else "gloo"
    distributed.init_process_group(backend, store=attempt, rank=ranks.rank, world_size=ranks.size, timeout=_TIMEOUT)
    atexit.register(_disconnect)


def _disconnect() -> None:
    """Destroy the process group, but only after success: NCCL's teardown waits for ranks that are still working."""
    from torch import distributed

    if not _CONNECTION.last_job_failed and not hasattr(sys, "last_value") and distributed.is_initialized():
        distributed.destroy_process_group()
