"""An outline as clauses that can each be read alone."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import zip_longest

from covey.rulebook.outline import Heading, Statement
from covey.rulebook.plain_text import ends_sentence
from covey.rulebook.rule import ID_PATTERN, essence

_LABEL_WORDS = 4
_PINNED = re.compile(rf"\[(?=[A-Za-z][\w.-]*\d)({ID_PATTERN})\]:?\s+")
# Such a list is one condition or one procedure: an item taken alone would say something false.
_INDIVISIBLE = re.compile(
    r"\b(?:(?:if|when|unless|provided|except)(?: that)?\W*$"
    r"|(?:if|when|unless|provided)\b.{0,300}\bof (?:the following|these)"
    r"|one of (?:the following|these)|(?:these|following) (?:conditions|steps)|in (?:this|the following) order)",
    re.IGNORECASE,
)


@dataclass(frozen=True, kw_only=True)
class Clause:
    section: str
    lead_in: str
    words: str
    line: int
    pinned_id: str | None
    """An id that the document gives, as in `[R7] Refunds take a week.`"""

    @property
    def identity(self) -> str:
        """What the id is made from. A whole sentence is the same rule wherever it stands."""
        is_sentence = ends_sentence(self.words) and not self.words[0].islower()
        return essence(self.words if is_sentence else f"{self.lead_in} {self.words}")


def clauses_of(blocks: Sequence[Heading | Statement]) -> Iterator[Clause]:
    blocks = blocks[1:] if _starts_with_title(blocks) else blocks
    above: list[Heading] = []
    for block, following in zip_longest(blocks, blocks[1:]):
        if isinstance(block, Heading):
            above = [heading for heading in above if heading.level < block.level]
            if not _is_rule(block, following):
                above += [block] if block.text else []
                continue
            block = Statement(block.text, block.line)
        yield from _clauses(block, " > ".join(heading.text for heading in above), "")


def _starts_with_title(blocks: Sequence[Heading | Statement]) -> bool:
    """The heading of the whole document tells no rule from another."""
    if not blocks or not isinstance(first := blocks[0], Heading) or ends_sentence(first.text):
        return False
    is_only_top = first.level == 1 and all(block.level > 1 for block in blocks[1:] if isinstance(block, Heading))
    return is_only_top or (len(blocks) > 1 and _heads_nothing(first, blocks[1]))


def _heads_nothing(heading: Heading, following: Heading | Statement | None) -> bool:
    return following is None or (isinstance(following, Heading) and following.level <= heading.level)


def _is_rule(heading: Heading, following: Heading | Statement | None) -> bool:
    """With nothing under it, a heading is a rule set in large type, or else the name of an empty section."""
    is_long = len(heading.text.split()) >= (2 if heading.text.isupper() else 3)
    return _heads_nothing(heading, following) and (is_long or ends_sentence(heading.text))


def _clauses(statement: Statement, section: str, lead_in: str) -> Iterator[Clause]:
    pinned = _PINNED.match(statement.text)
    text = statement.text[pinned.end() :] if pinned else statement.text
    whole = bool(pinned or _INDIVISIBLE.search(text))
    parts = [item for item in statement.items if not _PINNED.match(item.text) and (whole or _is_part(item, text))]
    if parts or not statement.items or ends_sentence(text):
        words = _with_items(text, parts)
        pinned_id = pinned[1] if pinned else None
        yield Clause(section=section, lead_in=lead_in, words=words, line=statement.line, pinned_id=pinned_id)
    taken = set(map(id, parts))
    for item in statement.items:
        if id(item) not in taken:
            yield from _clauses(item, section, f"{lead_in} {_as_lead_in(text)}".strip())


def _is_part(item: Statement, lead: str) -> bool:
    """Whether an item only completes its lead-in. It is judged alone, so that adding one does not regroup others."""
    if item.verbatim or (len(item.text.split()) <= 2 and not item.items and not ends_sentence(item.text)):
        return True
    if len(lead.split()) <= _LABEL_WORDS or item.items:
        return False
    return item.text[0].islower() or (not item.text[0].isalpha() and not ends_sentence(item.text))


def _with_items(text: str, items: Sequence[Statement]) -> str:
    if not items:
        return text
    written = [f"({_with_items(item.text, item.items)})" if item.items else item.text for item in items]
    listed = "; ".join([*(words.rstrip(".,;") for words in written[:-1]), written[-1].rstrip(",;")])
    return f"{text if ends_sentence(text) else _as_lead_in(text)} {listed}{'' if ends_sentence(listed) else '.'}"


def _as_lead_in(text: str) -> str:
    return text if ends_sentence(text) or text.endswith((":", "：")) else f"{text}:"
