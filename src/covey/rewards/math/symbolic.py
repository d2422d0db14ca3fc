"""Compares formulas with math-verify, but without its rounding. Importing this module takes about a second."""

import re
import threading
from functools import lru_cache
from typing import Any

import math_verify
import sympy
from math_verify.errors import TimeoutException
from sympy.core.evalf import PrecisionExhausted

from covey.rewards.math.notation import LITERAL, read_number

TIMEOUT_SECONDS = 5
MAX_DIGITS = 100_000
MAX_ARGUMENT = 100_000

# Its list of units would take the last letters off `a + b t`, so units are dropped before it sees them.
_LATEX = math_verify.LatexExtractionConfig(
    boxed_match_priority=0,
    normalization_config=math_verify.LatexNormalizationConfig(malformed_operators=True, units=False),
)


def equivalent(gold: str, answer: str) -> bool:
    """Whether two LaTeX formulas are equal. It raises if it cannot tell, since the answer could be right."""
    capitals = _ambiguous_capitals(gold) | _ambiguous_capitals(answer)
    try:
        if _has_huge_argument(answer) and not _has_huge_argument(gold):
            return False
        expected, given = (_parse(_subscript_capitals(latex, capitals)) for latex in (gold, answer))
        return expected is not None and given is not None and _equivalent(expected, given)
    except TimeoutException:
        raise TimeoutError(f"math-verify took over {TIMEOUT_SECONDS} s to compare {answer!r} with {gold!r}") from None


def _ambiguous_capitals(latex: str) -> set[str]:
    """Return the capitals that also occur in lower case, as in 2R + r, because math-verify ignores case."""
    letters = set(re.sub(r"\\[a-zA-Z]+|[a-z]{3,}", "", latex))
    return {letter for letter in letters if letter.isupper() and letter.lower() in letters}


def _subscript_capitals(latex: str, capitals: set[str]) -> str:
    return re.sub(r"\\[a-zA-Z]+|[A-Z](?!_)", lambda m: f"{m[0]}_{{99}}" if m[0] in capitals else m[0], latex)


def _has_huge_argument(latex: str) -> bool:
    """Whether an exponent or binomial is too large to parse, since the parser evaluates some of them."""
    opened = []
    for brace in re.finditer(r"(\^|\\[dt]?binom)? ?\{|\}", latex):
        if brace[0] != "}":
            opened.append(brace)
        elif opened and (start := opened.pop())[1]:
            argument = latex[start.end() : brace.start()]
            value = _parse(argument) if re.search(r"\d{6}|[\^!]", argument) else None
            if value is not None and (_too_large(value, {}) or _size(value, {}) > MAX_ARGUMENT):
                return True
    return False


def _timeout() -> Any:
    """Return math-verify's timeout, or None outside the main thread, where its signal cannot be handled."""
    return TIMEOUT_SECONDS if threading.current_thread() is threading.main_thread() else None


@lru_cache(maxsize=1024)
def _parse(latex: str) -> Any:
    found = math_verify.parse(
        rf"\boxed{{{LITERAL.sub(_as_fraction, latex)}}}",
        [_LATEX],
        fallback_mode="no_fallback",
        extraction_mode="first_match",
        parsing_timeout=_timeout(),
        raise_on_error=True,
    )
    return found[0] if found else None


def _as_fraction(literal: re.Match[str]) -> str:
    """Rewrite a decimal exactly, since math-verify rounds to six places and reads the e of `1e3` as Euler's number."""
    if "," in literal[0]:  # a thousands mark only in a lone number, and those never come here
        return ", ".join(LITERAL.sub(_as_fraction, part) for part in literal[0].split(","))
    number = read_number(literal[0])
    if number is None or literal[0].isdigit():
        return literal[0]
    value = number.value
    return str(value) if value.denominator == 1 else rf"{{\frac{{{value.numerator}}}{{{value.denominator}}}}}"


def _equivalent(gold: Any, answer: Any) -> bool:
    if gold == answer:
        return True
    if isinstance(gold, sympy.MatrixBase) and isinstance(answer, sympy.MatrixBase):
        return gold.shape == answer.shape and all(map(_equivalent, gold, answer))
    point = _sample_point(gold, answer)
    huge = [_too_large(side, point) for side in (gold, answer)]
    if all(huge):
        raise OverflowError("the answer and the expected answer are both too large to compare")
    if any(huge) or any(side.has(sympy.nan, sympy.zoo) for side in (gold, answer)):
        return False
    if all(isinstance(side, sympy.Eq) and _is_scalar(side.lhs) and _is_scalar(side.rhs) for side in (gold, answer)):
        return _same_equation(gold.lhs - gold.rhs, answer.lhs - answer.rhs)
    if _is_scalar(gold) and _is_scalar(answer):
        vanishes = _vanishes((gold - answer).xreplace(point))
        # One point can show that two formulas differ, but not that they agree.
        if vanishes is False or (vanishes and not point):
            return vanishes
    return math_verify.verify(
        gold, answer, allow_set_relation_comp=True, timeout_seconds=_timeout(), raise_on_error=True
    )


def _same_equation(gold: Any, answer: Any) -> bool:
    """Compare equations given as left side minus right. math-verify would solve both, which may never end."""
    if _equivalent(gold, answer) or _equivalent(gold, -answer):
        return True
    expected, given = (sympy.together(side.doit()).as_numer_denom()[0] for side in (gold, answer))
    ratio = sympy.cancel(expected / given)
    return bool(ratio.is_number and ratio.is_finite and ratio != 0)


def _sample_point(gold: Any, answer: Any) -> dict[Any, Any]:
    symbols = gold.free_symbols | answer.free_symbols
    names = sorted({str(symbol) for symbol in symbols})
    return {symbol: sympy.Rational(17 + 6 * names.index(str(symbol)), 13) for symbol in symbols}


def _is_scalar(value: Any) -> bool:
    """True for a formula that can be evaluated quickly at a point."""
    calculus = (sympy.Sum, sympy.Product, sympy.Integral, sympy.Derivative, sympy.Limit)
    return isinstance(value, sympy.Expr) and not value.is_Matrix and not value.has(*calculus)


def _vanishes(difference: Any) -> bool | None:
    """Whether a constant is 0, or None if it has no value. math-verify takes anything below about 1e-16 for 0."""
    difference = difference.doit()
    if difference.is_Rational:
        return bool(difference == 0)
    try:
        value = difference.evalf(strict=True, maxn=1000)
    except PrecisionExhausted:  # no digit of it is left at 1,000 places
        return True
    if not value.is_number or not value.is_finite:
        return None
    return bool(value == 0)


def _size(value: Any, point: dict[Any, Any]) -> Any:
    estimate = abs(value.evalf(subs=point)) if _is_scalar(value) else sympy.nan
    return estimate if estimate.is_Float else sympy.Float(1)


def _too_large(value: Any, point: dict[Any, Any]) -> bool:
    """Whether a formula is too large to evaluate. Sizes are estimated from the leaves up, so each is cheap."""
    if isinstance(value, sympy.MatrixBase):
        return any(_too_large(entry, point) for entry in value)

    for node in sympy.postorder_traversal(value):
        if isinstance(node, sympy.Pow | sympy.exp):
            if _size(node.exp, point) * max(1, abs(sympy.log(_size(node.base, point), 10).evalf())) > MAX_DIGITS:
                return True
        elif isinstance(node, sympy.factorial | sympy.gamma) and _size(node.args[0], point) > MAX_ARGUMENT:
            return True
    return False
