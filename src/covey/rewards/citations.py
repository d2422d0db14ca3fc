"""How reasoning cites a rule: a line of `- its text [its id]`. Reading takes time linear in the response's length.

The text comes first because it follows from what the customer wants, while an id means nothing until it is learnt.
"""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

_TAG = re.compile(r"<(/?(?:think|tool_call|response))>")
_WORD = re.compile(r"\d++(?:[.,]\d++)*+|\w++|[<>=≤≥%$€£]")


@dataclass(frozen=True, kw_only=True)
class Cited:
    """The ids that a response cites. One that is cited both rightly and wrongly is in both sets."""

    real: frozenset[str]
    invented: frozenset[str]

    def __len__(self) -> int:
        return len(self.real) + len(self.invented)


def write_citation(id: str, text: str) -> str:
    return f"- {_one_line(text)} [{id}]"


def write_reasoning(rules: Mapping[str, str], thought: str) -> str:
    lines = [write_citation(id, text) for id, text in rules.items()]
    lines.append(_one_line(thought).lstrip("- "))  # so that it cannot pass for a citation
    return "\n".join(["<think>", *filter(None, lines), "</think>"])


def read_citations(text: str) -> list[tuple[str, str]]:
    """Each id in the reasoning, with the text given for it."""
    found = []
    for line in map(str.strip, _reasoning(text).split("\n")):
        wording, opened, id = line[1:-1].rpartition("[")
        if line.startswith("-") and line.endswith("]") and opened and id.strip():
            found.append((id.strip(), wording.strip()))
    return found


def check_citations(text: str, rulebook: Mapping[str, str], min_overlap: float = 1.0) -> Cited:
    """A citation is invented if the rulebook lacks its id, or if its wording strays from the rule's."""
    real: set[str] = set()
    invented: set[str] = set()
    citations = set(read_citations(text))
    known = {id: words_of(rulebook[id]) for id in {id for id, _ in citations} if id in rulebook}
    for id, wording in citations:
        is_real = id in known and says_the_same(words_of(wording), known[id], min_overlap)
        (real if is_real else invented).add(id)
    return Cited(real=frozenset(real), invented=frozenset(invented))


def words_of(text: str) -> list[str]:
    """Case and punctuation are dropped, but not the signs that change what a number means."""
    return _WORD.findall(without_tags(text).casefold())


def says_the_same(words: Sequence[str], reference: Sequence[str], min_overlap: float) -> bool:
    """At 1, the same words in order. Below it, that F1 score on words, and the same numbers in order."""
    if min_overlap >= 1 or not reference:
        return words == reference
    return overlap(words, reference) >= min_overlap and _numbers(words) == _numbers(reference)


def overlap(words: Sequence[str], reference: Sequence[str]) -> float:
    """The F1 score of two bags of words."""
    total = len(words) + len(reference)
    return 2 * (Counter(words) & Counter(reference)).total() / total if total else 1.0


def without_tags(text: str) -> str:
    """Text that is put inside a block must not be able to close it, or to open another."""
    return _TAG.sub(r"(\1)", text)


def _one_line(text: str) -> str:
    return " ".join(without_tags(text).split())


def _numbers(words: Sequence[str]) -> list[str]:
    return [word for word in words if word[0].isdigit()]


def _reasoning(text: str) -> str:
    """The chat template may have opened the block, and a response that is cut off may not have closed it."""
    before, closed, _ = text.partition("</think>")
    _, opened, inside = before.partition("<think>")
    return inside if opened else before if closed else ""
