"""Rewards for the format and the length of a response."""

import re
from collections.abc import Callable
from typing import ClassVar, Literal

from pydantic import PositiveInt, field_validator, model_validator

from covey.rewards.base import Reward
from covey.rewards.markup import answer_tags, boxes, question_of, without_echo, without_thinking
from covey.types import Response
from covey.utils.settings import SettingError


class Format(Reward):
    """1 if the response has the format of `style`, or matches `pattern`, else 0."""

    style: Literal["boxed", "answer", "think-answer", "hashes"] = "boxed"
    """The built-in format to require, if `pattern` is not set."""
    pattern: str | None = None
    """A regular expression to search the response for, in which `.` also matches a line break."""

    @field_validator("pattern")
    @classmethod
    def _compiles(cls, pattern: str | None) -> str | None:
        try:
            re.compile(pattern or "")
        except (re.error, RecursionError, OverflowError) as error:
            raise ValueError(f"is no regular expression: {error}") from None
        return pattern

    @model_validator(mode="after")
    def _one_rule(self) -> "Format":
        if self.pattern is not None and self.style != "boxed":
            raise SettingError("pattern", "replaces `style`; set only one of them")
        return self

    def score(self, response: Response) -> float:
        if self.pattern is not None:
            return float(re.search(self.pattern, response.text, re.DOTALL) is not None)
        return float(_STYLES[self.style](without_echo(response.text, question_of(response.problem))))


def _has_box(text: str) -> bool:
    return bool(boxes(without_thinking(text)))


def _ends_with_answer_tag(text: str) -> bool:
    text = without_thinking(text).rstrip()
    return text.count("<answer>") == 1 and [tag.end for tag in answer_tags(text)] == [len(text)]


def _thinks_then_answers(text: str) -> bool:
    # The opening tag is optional, since many chat templates write it themselves.
    thinking, _, answer = text.strip().removeprefix("<think>").partition("</think>")
    is_plain = thinking.strip() and not re.search(r"</?think>|</?answer>", thinking) and "think>" not in answer
    return bool(is_plain) and answer.lstrip().startswith("<answer>") and _ends_with_answer_tag(answer)


def _ends_with_hashes(text: str) -> bool:
    _, hashes, answer = without_thinking(text).rstrip().rpartition("\n")[2].partition("####")
    return bool(hashes and answer.strip("# "))


_STYLES: dict[str, Callable[[str], bool]] = {
    "boxed": _has_box,
    "answer": _ends_with_answer_tag,
    "think-answer": _thinks_then_answers,
    "hashes": _ends_with_hashes,
}


class Length(Reward):
    """1 if the response ends by itself within `max_tokens` tokens, else 0."""

    runs_inline: ClassVar[bool] = True

    max_tokens: PositiveInt | None = None
    """The limit, including the stop token. If it is not set, every response that is not truncated gets 1."""

    @property
    def needs_token_ids(self) -> bool:
        return self.max_tokens is not None

    def score(self, response: Response) -> float:
        if response.truncated or self.max_tokens is None:
            return float(not response.truncated)
        assert response.token_ids is not None
        return float(len(response.token_ids) <= self.max_tokens)
