"""Token sequences as a prefix tree, laid out in one flat row."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

from covey.kernels.interface import Segment
from covey.utils.text import common_prefix

TokenIds = tuple[int, ...]

# A segment can cost an attention call in each layer, which is about what this many tokens cost.
_WORTH_SHARING = 2


@dataclass(frozen=True, kw_only=True)
class PrefixTree:
    tokens: list[int]
    positions: list[int]
    segments: list[Segment]
    paths: list[list[int]]
    """For each sequence, where its tokens lie in the row."""


def build_tree(sequences: Sequence[TokenIds], switch: int | None = None) -> PrefixTree:
    """Lay the sequences out depth first, with common prefixes once.

    Sequences longer than `switch` share nothing with the others.
    """
    tokens: list[int] = []
    positions: list[int] = []
    spans: list[list[int]] = []
    paths: list[list[int]] = [[] for _ in sequences]
    # Each entry holds sequences that agree up to a depth, and the spans of their ancestors.
    pending: list[tuple[list[int], int, tuple[list[int], ...]]] = []
    order = sorted(range(len(sequences)), key=sequences.__getitem__)
    for long in (True, False):
        if roots := [each for each in order if (switch is not None and len(sequences[each]) > switch) == long]:
            pending.append((roots, 0, ()))
    while pending:
        members, depth, ancestors = pending.pop()
        first = sequences[members[0]]
        common = common_prefix(first, sequences[members[-1]], depth)
        saving = (common - depth) * (len(members) - 1)
        if common > depth and (saving >= _WORTH_SHARING or common == len(first)):
            span = [len(tokens), len(tokens) + common - depth, 0]
            tokens += first[depth:common]
            positions += range(depth, common)
            spans.append(span)
            depth, ancestors = common, (*ancestors, span)
            for ancestor in ancestors:
                ancestor[2] = len(tokens)
            for member in members:
                paths[member] += range(span[0], span[1])
        following = {member: sequences[member][common] for member in members if len(sequences[member]) > common}
        branches = [list(branch) for _, branch in groupby(following, following.get)]
        pending += [(branch, depth, ancestors) for branch in reversed(branches)]
    segments = [Segment(start=start, stop=stop, end=end) for start, stop, end in spans]
    return PrefixTree(tokens=tokens, positions=positions, segments=segments, paths=paths)
