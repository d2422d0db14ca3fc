"""Taking the policy out of a conversation, and leaving what else its instructions say."""

import re
from collections.abc import Sequence
from difflib import SequenceMatcher
from itertools import groupby, pairwise

from covey.rulebook import Rule
from covey.rulebook.plain_text import ends_sentence, without_number
from covey.rulebook.rule import essence

_TELLING_WORDS = 5
"""Fewer words than this may be in the policy by chance, as `Membership: gold` may."""
_REWORDED_WORDS = 8
_REWORDED_LIKENESS = 0.75
_ITEM = re.compile(r"\s*(?:[-*+•]\s|\||\d+[.)]\s)")
_ID = re.compile(r"\[[\w.-]{1,40}\]")
_SENTENCE_END = re.compile(r"(?<=[.!?])(?=\s)|(?<=[。！？])")
_JOINT = re.compile(r"[:;]\s|\s[>/]\s")


class PolicyRemover:
    """Works sentence by sentence, since a prompt seldom holds the very bytes of the policy's file."""

    def __init__(self, rules: Sequence[Rule], document: str = "") -> None:
        sentences = [sentence for rule in rules for sentence in _SENTENCE_END.split(rule.wording)]
        self._rules = [_words(rule.wording) for rule in rules]
        self._whole = {*self._rules, *map(_words, _logical_lines(document))} - {""}
        self._pieces = {piece for rule in rules for s in _SENTENCE_END.split(rule.text) for piece in _pieces(s)}
        long = (piece.split() for piece in {*self._pieces, *map(_words, sentences)})
        self._long = [(set(words), words) for words in long if len(words) >= _REWORDED_WORDS]
        self._cleaned: dict[str, str] = {}
        self._judged: dict[str, bool] = {}

    def is_pasted_in(self, text: str) -> bool:
        """Whether a user's message holds the policy itself. One that quotes a rule or two is left as it is."""
        if len(text) < sum(map(len, self._rules)) / 2:
            return False
        words = essence(text)
        return sum(rule in words for rule in self._rules) > len(self._rules) / 2

    def cleaned(self, text: str) -> str:
        if text not in self._cleaned:
            self._cleaned[text] = self._clean(text)
        return self._cleaned[text]

    def _clean(self, text: str) -> str:
        lines = _logical_lines(text)
        rests = [self._rest_of(line) for line in lines]
        touched = [index for index, line in enumerate(lines) if rests[index] != line]
        if not touched:
            return text
        self._clear_frame(lines, rests, touched)
        rest = re.sub(r"<([\w-]+)>\s*</\1>", "", "\n".join(line.rstrip() for line in rests))
        return re.sub(r"\n{3,}", "\n\n", rest).strip()

    def _clear_frame(self, lines: Sequence[str], rests: list[str], touched: Sequence[int]) -> None:
        """Clear what is the policy's only by where it stands: the rest of its lists, and the headings above them."""
        written = [index for index, line in enumerate(lines) if line.strip()]
        for is_list, run in groupby(written, lambda index: bool(_ITEM.match(lines[index]))):
            items = list(run)
            if is_list and any(rests[index] != lines[index] for index in items):
                for index in items:
                    rests[index] = "" if touched[0] < index < touched[-1] else rests[index]
        for above, index in pairwise(written):
            pieces = _pieces(lines[index])
            is_near = index < touched[-1] or len(pieces) == 1
            if not rests[above] and is_near and self._pieces >= set(pieces):
                rests[index] = ""
        for index, below in reversed(list(pairwise(written))):
            line = lines[index].strip()
            if not rests[below] and (line.startswith("#") or line.endswith(":") or _words(line) in self._pieces):
                rests[index] = ""

    def _rest_of(self, line: str) -> str:
        if _words(line) in self._whole:
            return ""
        sentences = _SENTENCE_END.split(line)
        kept = [sentence for sentence in sentences if not self._is_policy(sentence)]
        if len(kept) == len(sentences):
            return line
        rest = "".join(sentence for sentence in kept if not self._pieces >= set(_pieces(sentence))).strip()
        return rest if _words(rest) else ""

    def _is_policy(self, sentence: str) -> bool:
        if sentence not in self._judged:
            self._judged[sentence] = self._judge(sentence)
        return self._judged[sentence]

    def _judge(self, sentence: str) -> bool:
        words, pieces = _words(sentence).split(), _pieces(sentence)
        if " ".join(words) in self._whole or (len(words) >= _TELLING_WORDS and self._pieces >= set(pieces)):
            return True
        if len(pieces) > 1 and pieces[-1] in self._whole and len(pieces[-1].split()) >= _TELLING_WORDS:
            return True  # `Our policy: ...`
        if len(words) < _REWORDED_WORDS:
            return False
        distinct = set(words)
        near = (other for its, other in self._long if len(its & distinct) >= 0.6 * len(distinct))
        return any(SequenceMatcher(None, words, other, autojunk=False).ratio() >= _REWORDED_LIKENESS for other in near)


def _logical_lines(text: str) -> list[str]:
    """A line that was wrapped in the middle of a sentence is joined to the next."""
    lines: list[str] = []
    for line in text.split("\n"):
        last, start = (lines[-1].rstrip() if lines else ""), line.lstrip()[:1]
        is_open = bool(last and start) and not ends_sentence(last) and not last.startswith("#")
        if is_open and start != "#" and not _ITEM.match(line) and len(last) >= (30 if start.islower() else 60):
            lines[-1] += f"\n{line}"
        else:
            lines.append(line)
    return lines


def _words(text: str) -> str:
    return essence(_ID.sub("", without_number(text.lstrip(" \t\n-*+•#>"))))


def _pieces(sentence: str) -> list[str]:
    """A rule's text joins its heading, lead-in and items, which a prompt may have on lines of their own."""
    return [words for piece in _JOINT.split(sentence) if (words := _words(piece))]
