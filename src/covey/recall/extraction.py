"""Extracting decision points from conversations, with the policy removed from their prompts."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from difflib import SequenceMatcher
from itertools import groupby, pairwise

from covey.errors import InputError
from covey.recall.conversations import LoggedConversation, Schemas, has_readable_calls
from covey.recall.decision_points import DecisionPoint
from covey.recall.rules import Rule
from covey.recall.rules.document import ends_sentence, without_number
from covey.recall.rules.rule import normalise
from covey.types import Message

_MIN_DISTINCTIVE_WORDS = 5
"""A shorter sentence, such as `Membership: gold`, may match the policy by chance."""
_REWORDED_WORDS = 8
_REWORDED_SIMILARITY = 0.75
_ITEM = re.compile(r"\s*(?:[-*+•]\s|\||\d+[.)]\s)")
_ID = re.compile(r"\[[\w.-]{1,40}\]")
_TAG = re.compile(r"</?[\w-]+>")
_SENTENCE_END = re.compile(r"(?<=[.!?])(?=\s)|(?<=[。！？])")
_JOINT = re.compile(r"[:;]\s|\s[>/]\s")


class PolicyRemover:
    """Removes a policy from a prompt sentence by sentence, since prompts rarely quote its file exactly."""

    def __init__(self, rules: Sequence[Rule], document: str = "") -> None:
        sentences = [sentence for rule in rules for sentence in _SENTENCE_END.split(rule.wording)]
        self._rules = [_words(rule.wording) for rule in rules]
        self._whole = {*self._rules, *map(_words, _logical_lines(document))} - {""}
        self._pieces = {piece for rule in rules for s in _SENTENCE_END.split(rule.text) for piece in _pieces(s)}
        long = (piece.split() for piece in {*self._pieces, *map(_words, sentences)})
        self._long = [(set(words), words) for words in long if len(words) >= _REWORDED_WORDS]
        self._cleaned: dict[str, str] = {}
        self._is_policy_cache: dict[str, bool] = {}

    def is_pasted_in(self, text: str) -> bool:
        """Whether a user's message holds the policy itself. One that quotes a rule or two is left as it is."""
        if len(text) < sum(map(len, self._rules)) / 2:
            return False
        words = normalise(text)
        return sum(rule in words for rule in self._rules) > len(self._rules) / 2

    def cleaned(self, text: str) -> str:
        """Return `text` without the policy."""
        if text not in self._cleaned:
            self._cleaned[text] = self._clean(text)
        return self._cleaned[text]

    def _clean(self, text: str) -> str:
        lines = _logical_lines(text)
        rests = [self._remainder(line) for line in lines]
        touched = [index for index, line in enumerate(lines) if rests[index] != line]
        if not touched:
            return text
        self._clear_frame(lines, rests, touched)
        return _tidy(rests)

    def _clear_frame(self, lines: Sequence[str], rests: list[str], touched: Sequence[int]) -> None:
        """Clear the lines that are policy only by position: the rest of its lists, and the headings above them."""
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

    def _remainder(self, line: str) -> str:
        if _words(line) in self._whole:
            return ""
        sentences = _SENTENCE_END.split(line)
        kept = [sentence for sentence in sentences if not self._is_policy(sentence)]
        if len(kept) == len(sentences):
            return line
        rest = "".join(sentence for sentence in kept if not self._pieces >= set(_pieces(sentence))).strip()
        return rest if _words(rest) else ""

    def _is_policy(self, sentence: str) -> bool:
        if sentence not in self._is_policy_cache:
            self._is_policy_cache[sentence] = self._matches_policy(sentence)
        return self._is_policy_cache[sentence]

    def _matches_policy(self, sentence: str) -> bool:
        words, pieces = _words(sentence).split(), _pieces(sentence)
        if " ".join(words) in self._whole or (len(words) >= _MIN_DISTINCTIVE_WORDS and self._pieces >= set(pieces)):
            return True
        if len(pieces) > 1 and pieces[-1] in self._whole and len(pieces[-1].split()) >= _MIN_DISTINCTIVE_WORDS:
            return True  # `Our policy: ...`
        if len(words) < _REWORDED_WORDS:
            return False
        distinct = set(words)
        near = (other for its, other in self._long if len(its & distinct) >= 0.6 * len(distinct))
        return any(
            SequenceMatcher(None, words, other, autojunk=False).ratio() >= _REWORDED_SIMILARITY for other in near
        )


def _logical_lines(text: str) -> list[str]:
    """Split text into lines, rejoining those that were wrapped in mid-sentence."""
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
    return normalise(_ID.sub("", without_number(text.lstrip(" \t\n-*+•#>"))))


def _pieces(sentence: str) -> list[str]:
    """Split a sentence into heading, lead-in and items, which a prompt may have on separate lines."""
    return [words for piece in _JOINT.split(sentence) if (words := _words(piece))]


@dataclass(kw_only=True)
class DecisionExtractor:
    """Turns conversations into decision points, and counts what it skips and which instructions it keeps."""

    remover: PolicyRemover
    tools: Schemas | None = None
    """The tool schemas for conversations that have none."""
    drop_system: bool = False
    skipped: Counter[str] = field(default_factory=Counter)
    kept_instructions: Counter[str] = field(default_factory=Counter)
    undeclared_tools: set[str] = field(default_factory=set)
    shared_sentences: frozenset[str] = frozenset()
    """Instructions to remove along with the policy. `find_shared_sentences` sets them."""

    def find_shared_sentences(self, conversations: Iterable[LoggedConversation]) -> None:
        """Treat the instructions that all conversations share as policy.

        An edited rules file no longer has the wording of a rule that was rewritten or deleted. That wording is the
        same in every conversation, whereas facts about a customer vary.
        """
        per_conversation = []
        for conversation in conversations:
            messages = conversation.messages
            texts = [m["content"] for index, m in enumerate(messages) if self._holds_instructions(m, messages[:index])]
            if texts:
                per_conversation.append(frozenset().union(*(_sentences(self.remover.cleaned(t)) for t in texts)))
        if len(per_conversation) > 1:
            self.shared_sentences = frozenset.intersection(*per_conversation)

    def points(self, conversation: LoggedConversation) -> Iterator[DecisionPoint]:
        """Yield a decision point per assistant message that can be trained on."""
        tools = conversation.tools or self.tools
        prompt: list[Message] = []
        size = _size(tools, conversation.where)
        for index, given in enumerate(conversation.messages):
            where = f"{conversation.where}: message {index + 1}"
            if (message := self._without_policy(given, prompt)) is None:
                continue
            size += _size(message, where)
            if message["role"] == "assistant" and index not in conversation.context_only:
                if reason := _skip_reason(conversation, message, prompt):
                    self.skipped[reason] += 1
                else:
                    self._note_calls(message, tools)
                    yield DecisionPoint(
                        conversation=conversation.id,
                        where=where,
                        prompt=tuple(prompt),
                        tools=tools,
                        action={key: value for key, value in message.items() if value},
                        size=size,
                        label=conversation.labels.get(index),
                        split=conversation.split,
                    )
            if message["role"] != "assistant" or _has_content(message):
                prompt.append(message)

    def _holds_instructions(self, message: Message, before: Sequence[Message]) -> bool:
        """Whether this is a system message, or a first user message with the policy pasted into it."""
        is_first = message["role"] == "user" and all(earlier["role"] != "user" for earlier in before)
        return message["role"] == "system" or (is_first and self.remover.is_pasted_in(message["content"]))

    def _without_policy(self, message: Message, before: Sequence[Message]) -> Message | None:
        if not self._holds_instructions(message, before):
            return message
        is_system = message["role"] == "system"
        rest = "" if is_system and self.drop_system else self.remover.cleaned(message["content"])
        if self.shared_sentences:
            rest = _without_sentences(rest, self.shared_sentences)
        if rest and is_system:
            self.kept_instructions[rest] += 1
        return {**message, "content": rest} if rest else None

    def _note_calls(self, action: Message, tools: Schemas | None) -> None:
        if tools:
            called = {call["function"]["name"] for call in action.get("tool_calls", ())}
            self.undeclared_tools |= called - {tool["function"]["name"] for tool in tools}


def _sentences(text: str) -> set[str]:
    return {_words(sentence) for line in _logical_lines(text) for sentence in _SENTENCE_END.split(line)} - {""}


def _without_sentences(text: str, sentences: frozenset[str]) -> str:
    """Remove `sentences`, but keep markup, and any heading or lead-in directly above a line that stays."""
    kept: list[str] = []
    next_line_stays = False
    for line in reversed(_logical_lines(text)):
        is_heading = line.lstrip().startswith("#") or line.rstrip().endswith((":", "{", "["))
        if not _words(_TAG.sub("", line)) or (is_heading and next_line_stays):
            kept.append(line)
            continue
        rest = "".join(sentence for sentence in _SENTENCE_END.split(line) if _words(sentence) not in sentences)
        if next_line_stays := bool(_words(rest)):
            kept.append(rest)
    return _tidy(reversed(kept))


def _tidy(lines: Iterable[str]) -> str:
    """Join lines, dropping the empty tag pairs and runs of blank lines that removal leaves."""
    text = re.sub(r"<([\w-]+)>\s*</\1>", "", "\n".join(line.rstrip() for line in lines))
    return re.sub(r"\n{3,}", "\n\n", text).strip()


def _skip_reason(conversation: LoggedConversation, action: Message, prompt: Sequence[Message]) -> str | None:
    if conversation.failed:
        return "in a trajectory that failed its task"
    if not _has_content(action):
        return "empty, or a call that was not recorded"
    if all(message["role"] == "system" for message in prompt):
        return "before the user has spoken"
    return None if has_readable_calls(action) else "a call whose arguments are not a JSON object"


def _has_content(message: Message) -> bool:
    return bool(message["content"] or message.get("tool_calls"))


def _size(value: object, where: str) -> int:
    try:
        text = json.dumps(value, ensure_ascii=False)
        return len(text.encode())
    except UnicodeEncodeError as error:
        raise InputError(
            f"{where}: contains {error.object[error.start]!a}, which is invalid Unicode (a lone surrogate); remove it"
        ) from None
    except TypeError as error:
        raise InputError(f"{where}: cannot be written as JSON: {error}") from None
