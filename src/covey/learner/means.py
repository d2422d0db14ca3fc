"""The figures that a step's parts log."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from covey.ranks import Ranks


class MetricMeans:
    """The mean of everything logged under each name. The names given are always reported.

    What is logged of the whole batch is the same on every rank, so only the first counts it.
    """

    def __init__(self, ranks: Ranks, *names: str) -> None:
        self._ranks, self._counting = ranks, ranks.is_main
        self.sums: dict[str, float] = defaultdict(float, dict.fromkeys(names, 0.0))
        self.counts: Counter[str] = Counter()

    def add(self, name: str, values: Tensor | float) -> None:
        if self._counting:
            tensor = torch.as_tensor(values, dtype=None if isinstance(values, Tensor) else torch.float64).detach()
            self.sums[name] += tensor.sum().item()
            self.counts[name] += tensor.numel()

    @contextmanager
    def of_own_share(self) -> Iterator[None]:
        self._counting = True
        try:
            yield
        finally:
            self._counting = self._ranks.is_main

    def result(self) -> dict[str, float | None]:
        every = self._ranks.gather((self.sums, self.counts))
        counts = {name: sum(counts[name] for _, counts in every) for sums, _ in every for name in sums}
        return {
            name: sum(sums.get(name, 0.0) for sums, _ in every) / count if count else None
            for name, count in counts.items()
        }
