"""How `episodes.jsonl` stores the prompts of an episode's turns, in space that is linear in the number of turns.

The first turn has its `prompt_ids`. Each later turn has a `prompt_delta`: a list in which a number is a token id, and a
pair `[start, stop]` stands for that slice of the previous turn's `prompt_ids + response_ids`. Slices may come from
anywhere, because a chat template may drop reasoning, move the system prompt or forget the oldest messages.
"""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

LoggedTurn = dict[str, Any]
Delta = list[int | list[int]]

_SHORTEST_SLICE = 8  # tokens


def pack(turns: Sequence[LoggedTurn]) -> list[LoggedTurn]:
    """Replace the `prompt_ids` of every turn after the first with a `prompt_delta`."""
    packed = list(turns[:1])
    for previous, turn in pairwise(turns):
        rest = {key: value for key, value in turn.items() if key != "prompt_ids"}
        packed.append({"prompt_delta": _delta(_context(previous), turn["prompt_ids"]), **rest})
    return packed


def unpack(turns: Sequence[LoggedTurn]) -> list[LoggedTurn]:
    """Give every turn its whole `prompt_ids`. Turns of format 1 have them already."""
    whole: list[LoggedTurn] = []
    for turn in turns:
        if "prompt_delta" in turn:
            rest = {key: value for key, value in turn.items() if key != "prompt_delta"}
            whole.append({"prompt_ids": list(_expand(turn["prompt_delta"], _context(whole[-1]))), **rest})
        else:
            whole.append(turn)
    return whole


def _context(turn: LoggedTurn) -> list[int]:
    return [*turn["prompt_ids"], *turn["response_ids"]]


def _expand(delta: Delta, context: Sequence[int]) -> Iterator[int]:
    for item in delta:
        yield from context[item[0] : item[1]] if isinstance(item, list) else (item,)


def _delta(context: Sequence[int], prompt: Sequence[int]) -> Delta:
    # With one character per token, `str.find` does the searching.
    letters = {token: chr(place) for place, token in enumerate({*context, *prompt})}
    old, new = ("".join(map(letters.__getitem__, ids)) for ids in (context, prompt))
    delta: Delta = []
    done = 0
    while done < len(new):
        if length := _longest_match(old, new, done):
            start = old.find(new[done : done + length])
            delta.append([start, start + length])
        else:
            delta += prompt[done : done + _SHORTEST_SLICE]
        done += length or _SHORTEST_SLICE
    return delta


def _longest_match(old: str, new: str, start: int) -> int:
    """How many characters of `new`, from `start` on, occur together in `old`. 0 if too few for a slice."""
    lengths = range(_SHORTEST_SLICE, len(new) - start + 1)
    if not lengths or new[start : start + _SHORTEST_SLICE] not in old:
        return 0
    return lengths[bisect_left(lengths, True, key=lambda length: new[start : start + length] not in old) - 1]
