"""Read a data set's answer, which may be a value, a list of values or a whole worked solution."""

import math
import re
from decimal import Decimal
from fractions import Fraction
from functools import lru_cache
from typing import Any

from covey.rewards.markup import without_thinking
from covey.rewards.math.marked import marked_answer
from covey.rewards.math.notation import MAX_DEPTH, MAX_LENGTH, clean, trim, within_limits
from covey.rewards.math.prose import unmarked_answer

MAX_WORDS = 12
_NO_VALUE = re.compile(r"NaN|nan|NULL|N/A|n/a|#N/A|#NAME\?|#(?:DIV/0|NULL|NUM|REF|VALUE)!")


class UnreadableGold(ValueError):
    """No response could match this answer."""


def read_gold(answer: Any) -> str:
    """The expected answer as cleaned text. The members of a list are the parts of one answer."""
    if hasattr(answer, "tolist"):  # NumPy
        answer = answer.tolist()
    if isinstance(answer, list | tuple) and answer:
        return "; ".join(_read_value(part) for part in answer)
    return _read_value(answer)


def _read_value(answer: Any) -> str:
    if answer is None or answer in ([], ()) or (isinstance(answer, float) and math.isnan(answer)):
        raise UnreadableGold("the answer is missing")
    if not isinstance(answer, str | int | float | Decimal | Fraction):
        raise UnreadableGold(f"the answer should be text, a number or a list of those, not {type(answer).__name__}")
    return _read_text(str(answer))


@lru_cache(maxsize=4096)
def _read_text(text: str) -> str:
    if re.fullmatch(r"-?[0-9]{1,100}", text):
        return text
    if _NO_VALUE.fullmatch(text.strip()):
        raise UnreadableGold(f"the answer {text.strip()!r} marks a missing value or a spreadsheet's error")
    text = without_thinking(text)
    gold = marked_answer(text)
    if gold is None:
        gold = marked_answer(text, words=True) or text
    if not within_limits(gold):
        raise UnreadableGold(f"the answer is over {MAX_LENGTH} characters long or {MAX_DEPTH} brackets deep")
    gold = trim(clean(gold))
    if not gold or gold.endswith(("\\boxed{}", "####")):
        raise UnreadableGold("the answer is empty")
    if len(re.findall(r"(?<!\\)\{", gold)) != len(re.findall(r"(?<!\\)\}", gold)):
        raise UnreadableGold(f"the braces of the answer {gold[:60]!r} do not match")
    if len(re.findall(r"(?<![\\\w])[A-Za-z]{3,}", gold)) > MAX_WORDS:
        raise UnreadableGold(r"the answer reads as a worked solution, but no \boxed{} or #### marks its result")
    is_sentence = re.match(r"[A-Za-z]{2,} ", gold) and re.search(r"\b(?:is|are|has|have)\b.*\d", gold)
    return (unmarked_answer(gold, "") or gold) if is_sentence else gold
