"""The processes that torchrun starts for one run, and what they tell each other. One process needs no torch here.

Every method is collective: all the ranks have to call it, in the same order.
"""

import atexit
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import TYPE_CHECKING, Any, TypeVar

from covey.errors import InputError, RunError

if TYPE_CHECKING:
    from torch import Tensor

Value = TypeVar("Value")

# A rank waits while others sample and grade. One that dies closes its sockets, and is noticed at once.
_PATIENCE = timedelta(hours=2)
_LOST_CONTACT = ("gloo", "nccl", "connection closed by peer", "connection reset by peer")


@dataclass(frozen=True)
class Ranks:
    rank: int = 0
    size: int = 1
    local_size: int = 1
    group: Any = None
    """By default torch's own."""

    @property
    def is_main(self) -> bool:
        """Rank 0 writes the run folder, and speaks for all."""
        return self.rank == 0

    def with_new_group(self) -> "Ranks":
        """The same ranks on a channel of their own, for another thread."""
        if self.size == 1:
            return self
        from torch import distributed

        return replace(self, group=distributed.new_group(backend="gloo", timeout=_PATIENCE))

    def gather(self, value: Value) -> list[Value]:
        """Every rank's value, in order."""
        if self.size == 1:
            return [value]
        from torch import distributed

        values: list[Any] = [None] * self.size
        distributed.all_gather_object(values, value, self.group)
        return values

    def run_on_all(self, work: Callable[[], Value]) -> list[Value]:
        """Every rank's result. If one meets bad input or a fault all raise it, so that none is left waiting."""
        if self.size == 1:
            return [work()]
        outcome: Value | Exception
        try:
            outcome = work()
        except (InputError, RunError, OSError) as error:
            outcome = error
        results = []
        for theirs in self.gather(outcome):
            if isinstance(theirs, Exception):
                raise theirs
            results.append(theirs)
        return results

    def run_on_main(self, work: Callable[[], Value]) -> Value:
        """Rank 0 does the work, and all wait for its result."""
        result: Any = self.run_on_all(lambda: work() if self.is_main else None)[0]
        return result

    def all_reduce(self, values: "Tensor") -> "Tensor":
        """In place."""
        if self.size > 1:
            from torch import distributed

            distributed.all_reduce(values, group=self.group)
        return values

    def balanced_shard(self, costs: Sequence[int]) -> list[int]:
        """This rank's places, when the costliest item goes first, each to the rank that has least so far."""
        loads, places = [0] * self.size, []
        for place in sorted(range(len(costs)), key=lambda place: -costs[place]):
            taker = loads.index(min(loads))
            loads[taker] += costs[place]
            places += [place] * (taker == self.rank)
        return sorted(places)


SINGLE_PROCESS = Ranks()


def ranks_from_env() -> Ranks:
    """This process's place, as torchrun gave it."""
    if not all(name in os.environ for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR")):
        return SINGLE_PROCESS
    return Ranks(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]), int(os.environ.get("LOCAL_WORLD_SIZE", 1)))


def was_restarted() -> bool:
    return int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0)) > 0


@contextmanager
def process_group(device: str) -> Iterator[Ranks]:
    """Connect to the other ranks, if there are any. `device` is `model.device`."""
    if (ranks := ranks_from_env()).size == 1:
        yield SINGLE_PROCESS
        return
    if device not in ("auto", "cpu", "cuda"):
        raise InputError(
            f'model.device: each of several processes takes a device of its own, so set "auto", not {device!r}'
        )
    _connect(ranks, device)
    try:
        yield ranks
    except RuntimeError as error:
        if isinstance(error, RunError) or not any(sign in str(error).lower() for sign in _LOST_CONTACT):
            raise
        raise RunError(
            f"rank {ranks.rank} of {ranks.size} lost contact with another, which has probably died; --resume, or "
            f"torchrun's --max-restarts, goes on from the newest checkpoint. The cause: {str(error).splitlines()[0]}"
        ) from None


def _connect(ranks: Ranks, device: str) -> None:
    import torch
    from torch import distributed

    if distributed.is_initialized():
        return
    if on_gpus := device != "cpu" and torch.cuda.is_available():
        if ranks.local_size > (count := torch.cuda.device_count()):
            raise InputError(f"torchrun started {ranks.local_size} processes on this node, which has {count} GPUs")
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
    store, _, _ = next(distributed.rendezvous("env://", timeout=_PATIENCE))
    # torchrun's store outlives a restart, and still has the addresses of the dead.
    attempt = distributed.PrefixStore(f"covey-{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
    backend = "cpu:gloo,cuda:nccl" if on_gpus else "gloo"
    distributed.init_process_group(backend, store=attempt, rank=ranks.rank, world_size=ranks.size, timeout=_PATIENCE)
    atexit.register(distributed.destroy_process_group)
