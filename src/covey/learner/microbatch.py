"""Splits a batch into micro-batches and runs the model over them, retrying if memory runs out."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from itertools import chain, groupby, zip_longest
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from covey.algorithm.inputs import Batch
from covey.algorithm.loss import UpdateLoss
from covey.errors import RunError
from covey.learner.budget import MemoryBudget, MicrobatchSize
from covey.model.activation_checkpointing import recomputing
from covey.model.memory import is_out_of_memory, reclaim_memory
from covey.model.policy import Policy
from covey.types import Group, Turn, pieces_of
from covey.utils.distributed import SINGLE_PROCESS, Ranks
from covey.utils.text import common_prefix

PassResult = TypeVar("PassResult")

_FILLER = Turn(
    prompt_ids=(0, 0), response_ids=(0,), logprobs=(), entropies=(), text="", truncated=False, policy_version=0
)


class MicrobatchRunner:
    """Runs a model over a batch in micro-batches. Responses are identified by their row, g·K + k.

    Every rank holds the whole batch and computes a shard of its groups. FSDP needs all ranks in every pass, so a rank
    that runs out of micro-batches continues with empty ones, which feed a dummy turn and contribute nothing.
    """

    def __init__(
        self,
        policy: Policy,
        groups: Sequence[Group],
        budget: MemoryBudget,
        temperature: float,
        ranks: Ranks = SINGLE_PROCESS,
    ) -> None:
        self._policy, self.budget, self.temperature, self.ranks = policy, budget, temperature, ranks
        self._episodes = [episode for group in groups for episode in group.episodes]
        self._turns = [pieces_of(episode.turns) for episode in self._episodes]
        self._group_size = len(groups[0].episodes)
        self._last_split: list[list[int]] = []
        self.backed_off = False

    def on(self, groups: Sequence[Group]) -> "MicrobatchRunner":
        """Return a runner with the same model and budget, for other groups."""
        return MicrobatchRunner(self._policy, groups, self.budget, self.temperature, self.ranks)

    def retry_on_oom(self, attempt: Callable[[], PassResult], undo: Callable[[], None] = lambda: None) -> PassResult:
        """Call `attempt`. If memory runs out, call `undo`, shrink the micro-batches and try again.

        `attempt` must call `split` each time, to pick up the new size.
        """
        while True:
            try:
                return attempt()
            except (MemoryError, RuntimeError) as error:
                if not is_out_of_memory(error):
                    raise
                if self.ranks.size > 1:  # the other ranks are mid-pass and cannot retry
                    raise RunError(
                        f"rank {self.ranks.rank} ran out of memory while learning; set train.micro_batch_tokens "
                        f"below {self.budget.size.tokens:,}, and resume"
                    ) from None
            undo()
            reclaim_memory()
            self.budget.back_off([(len(rows), self._tokens(rows)) for rows in self._last_split])
            self.backed_off = True

    def logprobs(self, mask: Tensor, temperature: float | None = None, replay: bool = False) -> Tensor:
        """Return the log-probs, [G, K, T], of the responses in `mask`, without gradients.

        The weights in place choose their own experts, unless they `replay` the sampler's.
        """

        def forward(rows: list[int]) -> Tensor:
            turns = [turn if replay else replace(turn, routes=()) for turn in self.turns(rows)]
            return self.padded(self._policy(turns, temperature or self.temperature).logprobs, rows)

        return self.tabulate(forward, mask)

    def token_statistics(self, batch: Batch) -> Tensor:
        """Return the policy's log-probs, entropies and Σπ², stacked as [3, G, K, T], without gradients."""

        def forward(rows: list[int]) -> Tensor:
            scores = self._policy(self.turns(rows), self.temperature, entropy=True, square_sums=True)
            return self.padded(torch.stack(tuple(scores), -1), rows)

        return self.tabulate(forward, batch.mask, 3).movedim(-1, 0)

    @torch.no_grad()
    def tabulate(self, forward: Callable[[list[int]], Tensor], mask: Tensor, *depth: int) -> Tensor:
        """Collect `forward`'s outputs from all ranks into [G, K, T, *depth]. Responses outside `mask` get 0."""
        table = torch.zeros(*mask.shape, *depth, dtype=torch.float64)
        for rows in self.split(mask.any(-1).flatten().nonzero()[:, 0].tolist()):
            outputs = forward(rows)
            if rows:
                table.flatten(0, 1)[rows, : outputs.shape[1]] = outputs.cpu().to(table)
        return self.ranks.all_reduce(table)

    def backward(self, loss: UpdateLoss, microbatches: list[list[int]], entropy: bool, scale: float = 1.0) -> float:
        """Accumulate the gradient of the policy loss times `scale`, and return the loss."""
        if loss.needs_scores:
            self._observe_split_groups(loss, microbatches)
        return self.add_gradients(
            self._policy, microbatches, lambda rows: self._score(rows, entropy), loss.microbatch_loss, scale
        )

    def add_gradients(
        self,
        model: nn.Module,
        microbatches: list[list[int]],
        forward: Callable[[list[int]], tuple[Any, ...]],
        loss_fn: Callable[..., Tensor],
        scale: float = 1.0,
    ) -> float:
        """Accumulate gradients of `scale * loss_fn(rows, *forward(rows))`, and return the loss summed over ranks."""
        total = 0.0
        for rows in microbatches:
            with recomputing(model) if rows and self.budget.recomputes(self._tokens(rows)) else nullcontext():
                outputs = forward(rows)
            loss = loss_fn(rows, *outputs) if rows else torch.zeros(())
            total += loss.item()
            if self.ranks.size > 1:  # FSDP2 averages over ranks, and needs a backward pass on each
                loss = loss * self.ranks.size + 0 * outputs[0].sum()
            if loss.requires_grad:
                (loss * scale).backward()
        return sum(self.ranks.gather(total))

    @torch.no_grad()
    def _observe_split_groups(self, loss: UpdateLoss, microbatches: list[list[int]]) -> None:
        """Score the groups that span micro-batches in advance, as a listwise loss needs a whole group's scores."""
        spans = Counter(group for rows in microbatches for group in {row // self._group_size for row in rows})
        split = ([row for row in rows if spans[row // self._group_size] > 1] for rows in microbatches)
        for rows in self._with_fillers(list(filter(None, split))):
            logprobs, _ = self._score(rows)
            if rows:
                loss.observe(rows, logprobs)

    def split(self, rows: list[int]) -> list[list[int]]:
        """Return this rank's micro-batches of `rows`, padded with empty ones to the same count on every rank."""
        shares_prefixes = self._policy.shares_prefixes
        if self.ranks.size > 1:
            groups = [list(members) for _, members in groupby(rows, lambda row: row // self._group_size)]
            shard = self.ranks.balanced_shard(list(map(self._tokens, groups)))
            rows = [row for index in shard for row in groups[index]]
        self._last_split = micro_batches(rows, self._turns, self._group_size, self.budget.size, shares_prefixes)
        return self._with_fillers(self._last_split)

    def _tokens(self, rows: list[int]) -> int:
        return count_tokens(rows, self._turns, self._policy.shares_prefixes)

    def _with_fillers(self, microbatches: list[list[int]]) -> list[list[int]]:
        return microbatches + [[]] * (max(self.ranks.gather(len(microbatches))) - len(microbatches))

    def turns(self, rows: list[int]) -> list[Turn]:
        """Return the turns of these responses, or a dummy turn for an empty micro-batch."""
        return [turn for row in rows for turn in self._turns[row]] if rows else [_FILLER]

    def padded(self, flat: Tensor, rows: list[int]) -> Tensor:
        """Reshape these responses' concatenated per-token values to [N, T], padded with zeros."""
        return pad_sequence(list(flat.split([self._episodes[row].length for row in rows] or 1)), batch_first=True)

    def _score(self, rows: list[int], entropy: bool = False) -> tuple[Tensor, Tensor | None]:
        """Return log-probs and, if requested, entropies, each [N, T]."""
        logprobs, entropies, _ = self._policy(self.turns(rows), self.temperature, entropy)
        return self.padded(logprobs, rows), None if entropies is None else self.padded(entropies, rows)


def micro_batches(
    rows: Sequence[int], turns: Sequence[Sequence[Turn]], group_size: int, size: MicrobatchSize, shares_prefixes: bool
) -> list[list[int]]:
    """Split `rows`, which index `turns`, into micro-batches. Groups stay whole if they fit; responses always do."""

    def tokens(subset: Sequence[int]) -> int:
        return count_tokens(subset, turns, shares_prefixes)

    pieces: list[list[int]] = []
    for _, members in groupby(rows, lambda row: row // group_size):
        group = list(members)
        limit = size.group_limit(tokens(group[:1]), shares_prefixes)
        pieces += [group] if tokens(group) <= limit else _pack([[row] for row in group], tokens, limit)
    # Largest first, so that the others reuse its allocations.
    return sorted(_pack(pieces, tokens, size.tokens), key=tokens, reverse=True)


def count_tokens(rows: Sequence[int], turns: Sequence[Sequence[Turn]], shares_prefixes: bool) -> int:
    """Count the tokens in a forward pass over these responses, with shared prefixes or with padding."""
    count = _shared_tokens if shares_prefixes else _padded_tokens
    return count([turn for row in rows for turn in turns[row]])


def _pack(pieces: list[list[int]], tokens: Callable[[Sequence[int]], int], limit: int) -> list[list[int]]:
    """Greedily merge consecutive pieces up to `limit` tokens. Counting is slow, so each end is found by bisection."""
    joined: list[list[int]] = []
    start = 0

    def rows_up_to(end: int) -> list[int]:
        return list(chain.from_iterable(pieces[start:end]))

    while start < len(pieces):
        ends = range(start + 2, min(start + limit, len(pieces)) + 1)
        end = start + 1 + bisect_right(ends, limit, key=lambda end: tokens(rows_up_to(end)))
        joined.append(rows_up_to(end))
        start = end
    return joined


def _shared_tokens(turns: Sequence[Turn]) -> int:
    prompts = sorted({turn.prompt_ids for turn in turns})
    repeated = sum(map(common_prefix, prompts, prompts[1:]))
    # A response that is part of the next turn's prompt has already been counted.
    uncounted = (
        turn for turn, after in zip_longest(turns, turns[1:]) if after is None or not _is_continued_by(turn, after)
    )
    return sum(map(len, prompts)) - repeated + sum(len(turn.response_ids) for turn in uncounted)


def _is_continued_by(turn: Turn, after: Turn) -> bool:
    start, inputs = len(turn.prompt_ids), turn.response_ids[:-1]
    if len(after.prompt_ids) <= start + len(inputs) or after.prompt_ids[start : start + len(inputs)] != inputs:
        return False
    return after.prompt_ids[:start] == turn.prompt_ids


def _padded_tokens(turns: Sequence[Turn]) -> int:
    return len(turns) * max(len(turn.prompt_ids) + len(turn.response_ids) for turn in turns)
