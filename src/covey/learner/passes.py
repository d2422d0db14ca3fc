"""Running the model over a batch, a micro-batch at a time, and again in smaller ones if memory runs out."""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from itertools import groupby
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from covey.algorithm.inputs import Batch
from covey.algorithm.loss import UpdateLoss
from covey.errors import RunError
from covey.learner.fitting import MemoryBudget
from covey.learner.packing import count_tokens, micro_batches
from covey.model.capacity import is_out_of_memory, reclaim_memory
from covey.model.policy import Policy
from covey.model.recomputation import recomputing
from covey.ranks import ALONE, Ranks
from covey.types import Group, Turn

PassResult = TypeVar("Result")

_FILLER = Turn(
    prompt_ids=(0, 0), response_ids=(0,), logprobs=(), entropies=(), text="", truncated=False, policy_version=0
)


class MicrobatchRunner:
    """Runs the model over a batch's responses, which are named by their rows, g·K + k.

    Every rank has the whole batch, and takes its share of the groups. A sharded model needs all ranks in each pass, so
    one that has run out of micro-batches goes on with empty ones, which pass a filler and count for nothing.
    """

    def __init__(
        self, policy: Policy, groups: Sequence[Group], fit: MemoryBudget, temperature: float, ranks: Ranks = ALONE
    ) -> None:
        self._policy, self._fit, self._temperature, self._ranks = policy, fit, temperature, ranks
        self._episodes = [episode for group in groups for episode in group.episodes]
        self._turns = [[turn for turn in episode.turns if turn.response_ids] for episode in self._episodes]
        self._group_size = len(groups[0].episodes)
        self._latest: list[list[int]] = []
        self.backed_off = False

    def until_it_fits(self, attempt: Callable[[], PassResult], undo: Callable[[], None] = lambda: None) -> PassResult:
        """`attempt` must `split` its rows anew each time."""
        while True:
            try:
                return attempt()
            except (MemoryError, RuntimeError) as error:
                if not is_out_of_memory(error):
                    raise
                if self._ranks.size > 1:  # the others are in the middle of a pass, and cannot go back
                    raise RunError(
                        f"rank {self._ranks.rank} ran out of memory while learning; set train.micro_batch_tokens "
                        f"below {self._fit.size.tokens:,}, and resume"
                    ) from None
            undo()
            reclaim_memory()
            self._fit.back_off([(len(rows), self._tokens(rows)) for rows in self._latest])
            self.backed_off = True

    def score_all(self, batch: Batch) -> Tensor:
        return self.tabulate(lambda rows: self._score(rows)[0], batch.mask)

    def describe_all(self, batch: Batch) -> Tensor:
        """[3, G, K, T]: log-probs, entropies and Σπ²."""

        def compute(rows: list[int]) -> Tensor:
            scores = self._policy(self.turns(rows), self._temperature, entropy=True, square_sums=True)
            return self.padded(torch.stack(tuple(scores), -1), rows)

        return self.tabulate(compute, batch.mask, 3).movedim(-1, 0)

    @torch.no_grad()
    def tabulate(self, compute: Callable[[list[int]], Tensor], mask: Tensor, *depth: int) -> Tensor:
        """[G, K, T, ...] of what `compute` gives for the responses that have a token in `mask`, and 0 for the rest."""
        table = torch.zeros(*mask.shape, *depth, dtype=torch.float64)
        for rows in self.split(mask.any(-1).flatten().nonzero()[:, 0].tolist()):
            computed = compute(rows)
            if rows:
                table.flatten(0, 1)[rows, : computed.shape[1]] = computed.cpu().to(table)
        return self._ranks.summed(table)

    def backward(self, loss: UpdateLoss, parts: list[list[int]], entropy: bool) -> float:
        """Add the loss's gradient to the weights', and return its value."""
        if loss.needs_scores:
            self._observe_split_groups(loss, parts)
        return self.add_gradients(self._policy, parts, lambda rows: self._score(rows, entropy), loss.share)

    def add_gradients(
        self,
        model: nn.Module,
        parts: list[list[int]],
        compute: Callable[[list[int]], tuple[Any, ...]],
        share_of: Callable[..., Tensor],
    ) -> float:
        """`share_of` takes the rows and what was computed for them. Returns the sum of every rank's shares."""
        value = 0.0
        for rows in parts:
            with recomputing(model) if rows and self._fit.recomputes(self._tokens(rows)) else nullcontext():
                computed = compute(rows)
            share = share_of(rows, *computed) if rows else torch.zeros(())
            value += share.item()
            if self._ranks.size > 1:  # FSDP2 takes the ranks' mean, and needs a backward pass from each
                share = share * self._ranks.size + 0 * computed[0].sum()
            if share.requires_grad:
                share.backward()
        return sum(self._ranks.gather(value))

    @torch.no_grad()
    def _observe_split_groups(self, loss: UpdateLoss, parts: list[list[int]]) -> None:
        """A group that spans micro-batches needs all its scores before its first gradient, so it is scored twice."""
        spans = Counter(group for rows in parts for group in {row // self._group_size for row in rows})
        split = ([row for row in rows if spans[row // self._group_size] > 1] for rows in parts)
        for rows in self._with_fillers(list(filter(None, split))):
            logprobs, _ = self._score(rows)
            if rows:
                loss.observe(rows, logprobs)

    def split(self, rows: list[int]) -> list[list[int]]:
        """This rank's micro-batches."""
        shares = self._policy.shares_prefixes
        if self._ranks.size > 1:
            groups = [list(members) for _, members in groupby(rows, lambda row: row // self._group_size)]
            own = self._ranks.own(list(map(self._tokens, groups)))
            rows = [row for place in own for row in groups[place]]
        self._latest = micro_batches(rows, self._turns, self._group_size, self._fit.size, shares)
        return self._with_fillers(self._latest)

    def _tokens(self, rows: list[int]) -> int:
        return count_tokens(rows, self._turns, self._policy.shares_prefixes)

    def _with_fillers(self, parts: list[list[int]]) -> list[list[int]]:
        return parts + [[]] * (max(self._ranks.gather(len(parts))) - len(parts))

    def turns(self, rows: list[int]) -> list[Turn]:
        return [turn for row in rows for turn in self._turns[row]] if rows else [_FILLER]

    def padded(self, flat: Tensor, rows: list[int]) -> Tensor:
        """A figure for each token of these responses, as [N, T], padded with zeros."""
        return pad_sequence(list(flat.split([self._episodes[row].length for row in rows] or 1)), batch_first=True)

    def _score(self, rows: list[int], entropy: bool = False) -> tuple[Tensor, Tensor | None]:
        """[N, T] log-probs and entropies."""
        logprobs, entropies, _ = self._policy(self.turns(rows), self._temperature, entropy)
        return self.padded(logprobs, rows), None if entropies is None else self.padded(entropies, rows)
