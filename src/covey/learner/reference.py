"""The model that a run started from, for KL terms."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from torch import nn

from covey.learner.sharding import local
from covey.model.placement import is_sharded


class ReferenceModel:
    """A copy of this rank's trained weights only. Under LoRA that is the adapter, so the model itself is held once."""

    def __init__(self, weights: Iterable[nn.Parameter]) -> None:
        self._pairs = [(weight, local(weight).clone()) for weight in weights]

    @contextmanager
    def in_place_of_policy(self) -> Iterator[None]:
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def _swap(self) -> None:
        for weight, other in self._pairs:
            if is_sharded(weight):  # FSDP2 gathers from the memory that a shard began in, so the values have to move
                held = other.clone()
                other.copy_(local(weight))
                local(weight).copy_(held)
            else:
                weight.data, other.data = other.data, weight.data
