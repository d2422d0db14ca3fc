"""Find the answer that a text marks as final. Alternatives come back together, and so match no single value."""

import re
from collections.abc import Sequence

from covey.rewards.markup import MarkedAnswer, answer_tags, boxes
from covey.rewards.math.notation import HEADING_NUMBER, clean, trim, within_limits
from covey.rewards.math.prose import CORRECTION, ENDING, HEDGE, finished, opening_value, opening_words, unmarked_answer

MAX_REVISIONS = 3
MAX_MARKS = 64
_LABEL = (
    rf"(?<!#)####(?!#|{HEADING_NUMBER})|(?m:^A:)|"
    r"(?i:\banswer(?: to [^\n.:=]{1,60}?)?\**(?: is\b:?| would be\b| ?[:=]))"
)
# The rest of a clause that names a mistake labels nothing: "a common wrong answer is 16".
_MISTAKE = r"(?i:\b(?:mistake|wrong|error|incorrect)(?:(?!\b(?:and|but|so)\b)[^-–—.,;:!#\n])*+)"
_VALUE_LABEL = re.compile(rf"{_MISTAKE}|(?P<label>{_LABEL})")
_BOX_LABEL = re.compile(rf"{_MISTAKE}|(?P<label>(?!####[ *]*+\w)(?:{_LABEL})|(?i:\b(?:final|answer)[ *]*+[:\n]))")
_OR_ANOTHER = re.compile(
    r"(?:[\s$,.]|\\[)\]])*+or (?:maybe |perhaps )?\$?(-?\d++)(?![.,]?\d| ?[%/\\:^])", re.IGNORECASE
)
_PROGRESS = re.compile(
    r"\b(?:so|then|thus|hence|therefore|final|finally|total|step)\b|\d ?[-+*/=] ?\d|^ ?= ?$", re.IGNORECASE
)


def marked_answer(text: str, *, words: bool = False, cut_off: bool = False) -> str | None:
    """The answer in tags, in a box or after a label such as `####`. None if there is none, and "" if it is void."""
    if tags := answer_tags(text):
        return _last_group(text, [tag._replace(content=_tagged(tag.content, words)) for tag in tags[-MAX_MARKS:]])
    boxed = boxes(text)[-MAX_MARKS:]
    if not boxed:
        return _labelled(finished(text) if cut_off else text, words)
    after = text[boxed[-1].end :]
    if (correction := CORRECTION.search(after)) and not cut_off:
        revised = _labelled(after[correction.start() :], words)
        if revised is not None:
            return revised
    answer = _last_group(text, [box._replace(content=_cleaned(box.content)) for box in _without_steps(text, boxed)])
    # Between integers only: 1/3 "or 0.33" is no second guess.
    another = _OR_ANOTHER.match(after) if answer.lstrip("-").isdigit() else None
    return f"{answer}; {another[1]}" if another else answer


def every_box(text: str) -> list[str]:
    """The different boxed answers, unless one corrects another. Each may be one part of the answer."""
    boxed = boxes(text)[-MAX_MARKS:]
    if not boxed or CORRECTION.search(text, boxed[0].end, boxed[-1].start):
        return []
    return list(dict.fromkeys(_cleaned(box.content) for box in boxed))


def _without_steps(text: str, boxed: Sequence[MarkedAnswer]) -> list[MarkedAnswer]:
    """Once a box is labelled as the answer, the earlier ones without a label were steps."""
    starts = [0, *(box.end for box in boxed)]
    labelled = [_announces(text[start : box.start][-ENDING:]) for start, box in zip(starts, boxed, strict=False)]
    return [box for place, box in enumerate(boxed) if labelled[place] or not any(labelled[place:])]


def _announces(lead_in: str) -> bool:
    """Whether the text before a box has a label, and no hedge from that label's sentence on."""
    labels = [found.start() for found in _BOX_LABEL.finditer(lead_in) if found["label"]]
    return bool(labels) and not HEDGE.search(lead_in, max(lead_in.rfind(end, 0, labels[-1]) for end in ".\n") + 1)


def _cleaned(answer: str) -> str:
    return trim(clean(answer)) if within_limits(answer) else ""


def _tagged(content: str, words: bool) -> str:
    """Tags may hold a bare answer, or sentences that end in one."""
    marked = marked_answer(content, words=words)
    if marked is not None:
        return marked
    bare = _cleaned(content)
    is_prose = re.search(r"(?<![\\a-zA-Z])(?!and)[a-zA-Z]{3,} |\bis\b", bare) or "\n" in content.strip()
    return unmarked_answer(content, "", words=words) if is_prose and "\\begin" not in bare else bare


def _labelled(text: str, words: bool) -> str | None:
    labels = [found for found in _VALUE_LABEL.finditer(text) if found["label"]][-MAX_MARKS:]
    limits = [*(label.start() for label in labels[1:]), len(text)]
    marks = []
    for label, limit in zip(labels, limits, strict=False):
        rest = clean(text[label.end() : min(limit, label.end() + ENDING)].lstrip("*: \n"))
        if answer := opening_words(rest) if words else opening_value(rest):
            marks.append(MarkedAnswer(label.start(), label.end(), answer))
    return _last_group(text, marks) if marks else None


def _last_group(text: str, marks: Sequence[MarkedAnswer]) -> str:
    """The last mark, with those listed beside it. Earlier ones are steps or corrected mistakes, if they are few."""
    first = len(marks) - 1
    while first and _lists(text[marks[first - 1].end : marks[first].start]):
        first -= 1
    group = dict.fromkeys(mark.content for mark in marks[first:])
    superseded = {mark.content for mark in marks[:first]} - set(group)
    return "" if "" in group or len(superseded) > MAX_REVISIONS else "; ".join(group)


def _lists(between: str) -> bool:
    """Whether the text between two answers leaves both standing."""
    if CORRECTION.search(between):
        return False
    return bool(HEDGE.search(between[-40:])) or (len(between) <= 80 and not _PROGRESS.search(between))
