"""Cutting an update into micro-batches."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain, groupby, zip_longest

from covey.model.tree import common_prefix
from covey.types import Turn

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
