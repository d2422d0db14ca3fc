"""Splitting a batch into micro-batches that fit in memory, and running the model over them."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import chain, groupby, zip_longest
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from covey.algorithm.inputs import Batch
from covey.algorithm.loss import UpdateLoss
from covey.errors import RunError
from covey.learner.config import TrainConfig
from covey.model.activation_checkpointing import recomputing
from covey.model.critic import Critic
from covey.model.footprint import ModelFootprint
from covey.model.memory import is_out_of_memory, reclaim_memory
from covey.model.policy import Policy
from covey.model.prefix_tree import common_prefix
from covey.types import Group, Turn
from covey.utils.distributed import SINGLE_PROCESS, Ranks

# A split group computes its prompt again, so a micro-batch may go this far over its size to keep one whole.
_STRETCH = 2


@dataclass(frozen=True, kw_only=True)
class MicrobatchSize:
    tokens: int
    """Groups are joined up to this many."""
    ceiling: int
    """No micro-batch has more, unless it is one response."""

    def for_a_group(self, one_response: int, shares_prefixes: bool) -> int:
        return min(_STRETCH * max(self.tokens, one_response), self.ceiling) if shares_prefixes else self.tokens

    def largest(self, prompt: int, response: int, group_size: int, groups: int, shares_prefixes: bool) -> int:
        """The most tokens in a micro-batch of an update whose prompts and responses are at most this long."""
        one = prompt + response
        group = prompt + group_size * response if shares_prefixes else group_size * one
        return max(one, min(group, self.for_a_group(one, shares_prefixes)), min(groups * group, self.tokens))


def micro_batches(
    rows: Sequence[int], turns: Sequence[Sequence[Turn]], group_size: int, size: MicrobatchSize, shares_prefixes: bool
) -> list[list[int]]:
    """Split `rows`, which index `turns`, keeping groups whole where they fit. One response is never split."""

    def tokens(some: Sequence[int]) -> int:
        return count_tokens(some, turns, shares_prefixes)

    pieces: list[list[int]] = []
    for _, members in groupby(rows, lambda row: row // group_size):
        group = list(members)
        most = size.for_a_group(tokens(group[:1]), shares_prefixes)
        pieces += [group] if tokens(group) <= most else _join([[row] for row in group], tokens, most)
    # The largest goes first, and the rest then fit in its memory.
    return sorted(_join(pieces, tokens, size.tokens), key=tokens, reverse=True)


def count_tokens(rows: Sequence[int], turns: Sequence[Sequence[Turn]], shares_prefixes: bool) -> int:
    count = _shared_tokens if shares_prefixes else _padded_tokens
    return count([turn for row in rows for turn in turns[row]])


def _join(pieces: list[list[int]], tokens: Callable[[Sequence[int]], int], most: int) -> list[list[int]]:
    """Greedily. Counting tokens is slow, and a supervised batch has many pieces, so each end is found by bisection."""
    joined: list[list[int]] = []
    start = 0

    def rows_up_to(end: int) -> list[int]:
        return list(chain.from_iterable(pieces[start:end]))

    while start < len(pieces):
        ends = range(start + 2, min(start + most, len(pieces)) + 1)
        end = start + 1 + bisect_right(ends, most, key=lambda end: tokens(rows_up_to(end)))
        joined.append(rows_up_to(end))
        start = end
    return joined


def _shared_tokens(turns: Sequence[Turn]) -> int:
    prompts = sorted({turn.prompt_ids for turn in turns})
    repeated = sum(map(common_prefix, prompts, prompts[1:]))
    # A response that the next turn's prompt goes on from is counted there.
    own = (turn for turn, after in zip_longest(turns, turns[1:]) if after is None or not _goes_on(turn, after))
    return sum(map(len, prompts)) - repeated + sum(len(turn.response_ids) for turn in own)


def _goes_on(turn: Turn, after: Turn) -> bool:
    start, fed = len(turn.prompt_ids), turn.response_ids[:-1]
    if len(after.prompt_ids) <= start + len(fed) or after.prompt_ids[start : start + len(fed)] != fed:
        return False
    return after.prompt_ids[:start] == turn.prompt_ids


def _padded_tokens(turns: Sequence[Turn]) -> int:
    return len(turns) * max(len(turn.prompt_ids) + len(turn.response_ids) for turn in turns)


# On a CPU, matrix products are at full speed well below this size, and more tokens only take more memory.
_FASTEST_TOKENS = {"cpu": 1152, "other": 16384}
_FEWEST_TOKENS = 128  # below this a pass is slow, and small beside the weights
_MOST_TOKENS = 2**20
_SHARE_OF_ROOM = 0.8  # the rest is for the estimate's error, and for other processes
FRAGMENTATION = 0.3
"""What the allocator loses between blocks that come and go, as a share of them."""

REDUCE_STATE_ADVICE = 'set model.lora_rank or train.optimizer = "sgd"'


def persistent_memory(footprint: ModelFootprint, config: TrainConfig, reference: bool) -> dict[str, int]:
    """What a learner holds beside the weights, whatever the size of a pass."""
    trained = footprint.trained
    return {
        "gradients": trained,
        "optimiser": 2 * trained if config.optimizer == "adamw" else 0,
        "reference": trained if reference else 0,
    }


def critic_memory(critic: Critic, config: TrainConfig) -> dict[str, int]:
    """Its passes come after the policy's and have no logits, so they need no room of their own."""
    trained = sum(map(critic.placement.bytes_of, critic.trained().values()))
    return {"critic": critic.own_bytes + trained * (3 if config.optimizer == "adamw" else 1)}


def memory_for_microbatch(
    free: int, lasting: dict[str, int], footprint: ModelFootprint, device: torch.device, ranks: Ranks
) -> int:
    """The least on any rank. Ranks share what lasts, and those on one node share a CPU's memory."""
    if ranks.size == 1:
        return free - sum(lasting.values())
    own = free // ranks.local_size if device.type == "cpu" else free
    return min(ranks.gather(own - footprint.gathered - (sum(lasting.values()) + footprint.weights) // ranks.size))


def microbatch_memory(footprint: ModelFootprint, tokens: int, recomputing: bool = False) -> dict[str, int]:
    return {"activations": footprint.pass_activations(tokens, recomputing), "logits": footprint.pass_logits(tokens)}


class MemoryBudget:
    """The size of a run's micro-batches. `room` is the bytes that are left for a pass.

    Under "auto" the size only ever falls, so a run that has met its limit does not keep running into it.
    """

    def __init__(self, footprint: ModelFootprint, config: TrainConfig, device: torch.device, room: int) -> None:
        self._footprint, self._room, self._setting = footprint, room, config.micro_batch_tokens
        self._fastest = _FASTEST_TOKENS.get(device.type, _FASTEST_TOKENS["other"])
        self._checkpointing = config.activation_checkpointing
        self._ceiling = self._tokens_in(_SHARE_OF_ROOM * room)

    @property
    def size(self) -> MicrobatchSize:
        if self._setting == "auto":
            return MicrobatchSize(tokens=min(self._fastest, self._ceiling), ceiling=self._ceiling)
        return MicrobatchSize(tokens=self._setting, ceiling=self._setting)

    @property
    def lowered(self) -> bool:
        return self._setting == "auto" and self._ceiling < self._fastest

    def recomputes(self, tokens: int) -> bool:
        """Under "auto", only for a pass that would not fit otherwise: smaller passes cost less than a second one."""
        return tokens > self._ceiling if self._checkpointing == "auto" else self._checkpointing

    def back_off(self, failed: Sequence[tuple[int, int]]) -> None:
        """Memory ran out in one of these micro-batches, each given as its responses and tokens."""
        divisible = [tokens for responses, tokens in failed if responses > 1]
        longest = max((tokens for _, tokens in failed), default=0)
        kept_whole = [tokens for _, tokens in failed if not self.recomputes(tokens)]
        if not divisible and kept_whole and self._checkpointing == "auto":
            self._ceiling = max(kept_whole) // 2
            return
        if not divisible:
            raise RunError(
                f"out of memory while learning from one response at a time, the longest of {longest:,} tokens with "
                f"its prompt; lower rollout.max_new_tokens or rollout.max_prompt_tokens, or {REDUCE_STATE_ADVICE}"
            )
        if self._setting != "auto":
            raise RunError(
                f"out of memory while learning from {max(divisible):,} tokens at a time; "
                f'lower train.micro_batch_tokens from {self._setting}, or set it to "auto"'
            )
        self._ceiling = max(divisible) // 2

    def saved(self) -> int | None:
        return self._ceiling if self._setting == "auto" else None

    def restore(self, saved: int | None) -> None:
        """Go on at the saved size, so as to round alike, unless it would no longer fit at all."""
        if saved is not None and saved <= self._tokens_in(self._room):
            self._ceiling = saved

    def _tokens_in(self, room: float) -> int:
        def needed(tokens: int) -> float:
            return (1 + FRAGMENTATION) * sum(
                microbatch_memory(self._footprint, tokens, self._checkpointing is True).values()
            )

        return max(_FEWEST_TOKENS, bisect_right(range(1, _MOST_TOKENS + 1), room, key=needed))


PassResult = TypeVar("PassResult")

_FILLER = Turn(
    prompt_ids=(0, 0), response_ids=(0,), logprobs=(), entropies=(), text="", truncated=False, policy_version=0
)


class MicrobatchRunner:
    """Runs the model over a batch's responses, which are named by their rows, g·K + k.

    Every rank has the whole batch, and takes its share of the groups. A sharded model needs all ranks in each pass, so
    one that has run out of micro-batches goes on with empty ones, which pass a filler and count for nothing.
    """

    def __init__(
        self,
        policy: Policy,
        groups: Sequence[Group],
        fit: MemoryBudget,
        temperature: float,
        ranks: Ranks = SINGLE_PROCESS,
    ) -> None:
        self._policy, self._fit, self._temperature, self._ranks = policy, fit, temperature, ranks
        self._episodes = [episode for group in groups for episode in group.episodes]
        self._turns = [[turn for turn in episode.turns if turn.response_ids] for episode in self._episodes]
        self._group_size = len(groups[0].episodes)
        self._latest: list[list[int]] = []
        self.backed_off = False

    def retry_on_oom(self, attempt: Callable[[], PassResult], undo: Callable[[], None] = lambda: None) -> PassResult:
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

    def logprobs(self, batch: Batch) -> Tensor:
        return self.tabulate(lambda rows: self._score(rows)[0], batch.mask)

    def token_statistics(self, batch: Batch) -> Tensor:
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
        return self._ranks.all_reduce(table)

    def backward(self, loss: UpdateLoss, parts: list[list[int]], entropy: bool) -> float:
        """Add the loss's gradient to the weights', and return its value."""
        if loss.needs_scores:
            self._observe_split_groups(loss, parts)
        return self.add_gradients(self._policy, parts, lambda rows: self._score(rows, entropy), loss.microbatch_loss)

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
            own = self._ranks.balanced_shard(list(map(self._tokens, groups)))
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
