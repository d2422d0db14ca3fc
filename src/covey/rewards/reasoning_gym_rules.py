"""Our own rules for the reasoning-gym tasks whose scorers call `eval`, or give full marks to a wrong answer."""

import re
from collections.abc import Callable
from fractions import Fraction

from covey.rewards.expressions import NUMERAL, evaluate
from covey.types import Row

ScoringRule = Callable[[str, str, Row], bool]
"""From the answer, the reference and the entry's metadata."""

_NUMBER = re.compile(r"[-+]?(?:\d{1,60}/[1-9]\d{0,60}|(?:\d{1,60}(?:\.\d{0,60})?|\.\d{1,60})(?:[eE][-+]?\d{1,2})?)")


def _exact(answer: str, reference: str, metadata: Row) -> bool:
    return answer == reference


def _any_case(answer: str, reference: str, metadata: Row) -> bool:
    return answer.replace(" ", "").lower() == reference.replace(" ", "").lower()


def _any_valid_board(answer: str, reference: str, metadata: Row) -> bool:
    return answer in metadata["valid_answers"]


def _same_integer(answer: str, reference: str, metadata: Row) -> bool:
    try:
        return int(answer, 0) == int(reference, 0)
    except ValueError:
        return False


def _same_quantity(answer: str, reference: str, metadata: Row) -> bool:
    """One number, with any words or unit around it."""
    numbers = _numbers(answer.replace(",", "").replace("$", ""))
    return len(numbers) == 1 and numbers == _numbers(reference)


def _same_probability(answer: str, reference: str, metadata: Row) -> bool:
    return bool(_NUMBER.fullmatch(answer)) and abs(Fraction(answer) - Fraction(reference)) <= Fraction(1, 10_000)


def _same_numbers(answer: str, reference: str, metadata: Row) -> bool:
    return not _NUMBER.sub("", answer).strip("[]'\", \n") and _numbers(answer) == _numbers(reference)


def _numbers(text: str) -> list[Fraction]:
    return [Fraction(number) for number in _NUMBER.findall(text)]


def _reaches_target(answer: str, reference: str, metadata: Row) -> bool:
    uses_each_once = sorted(NUMERAL.findall(answer)) == sorted(map(str, metadata["numbers"]))
    return uses_each_once and evaluate(answer) == metadata.get("target", 24)


OWN_RULES: dict[str, ScoringRule] = {
    # These use `eval` on the answer, but only to give part marks.
    "binary_matrix": _exact,
    "spiral_matrix": _exact,
    "string_insertion": _exact,
    "n_queens": _any_valid_board,
    # These hand it to SymPy's `eval`. Also, puzzle24 takes any four numbers and rounds 24.5 down.
    "countdown": _reaches_target,
    "puzzle24": _reaches_target,
    # These use `eval` on the row. Also, number_sorting takes NaN, and any number within 1 of the right one.
    "bitwise_arithmetic": _same_integer,
    "number_sorting": _same_numbers,
    "coin_flip": _same_probability,  # takes any prefix of the digits, such as 0
    "figlet_font": _any_case,  # takes any ten right letters
    "game_of_life_halting": _any_case,  # takes any text at all
    "gsm_symbolic": _same_quantity,  # takes the first of many numbers, and drops its sign
}
