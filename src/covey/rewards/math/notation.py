"""Bring the many ways of typing an answer to one, and split it into its parts."""

import re
import unicodedata
from collections.abc import Callable

from covey.rewards.math.numbers import SCALE, SPELLED
from covey.rewards.math.units import spelled_out

MAX_LENGTH = 1000
MAX_DEPTH = 20

MATHS_WORDS = (
    r"(?:(?:arc)?(?:sin|cos|tan|cot|sec(?= ?[(a-z\\])|csc)h?|log|ln|exp|sqrt|squared|cubed|factorial|"
    rf"{SCALE}|abcd?|a[bc]|bc|mn|pqr?|[x-z]{{2,3}})\b"
)
"""Words, and the usual products of variables, that change the value beside them: neither prose nor units."""
HEADING_NUMBER = r" \**\d++(?:\) |[.:] (?=[A-Z*]))"

_SYMBOLS = str.maketrans(
    {"−": "-", "–": "-", "‐": "-", "—": " — ", "⁄": "/", "∕": "/", "×": "*", "·": "*", "⋅": "*", "÷": "/"}
    | {"π": r"\pi ", "∞": r"\infty ", "±": r"\pm ", "≤": r"\le ", "≥": r"\ge ", "≠": r"\ne ", "≈": r"\approx "}
    | {"∪": r"\cup ", "∈": r"\in ", "∅": r"\emptyset ", "θ": r"\theta ", "°": r"^\circ ", "。": ". "}
    | dict.fromkeys("€£¥₹¢\u200b", "")
)
_UNICODE: list[tuple[str, str | Callable[[re.Match[str]], str]]] = [
    ("[¼-¾⅐-⅞]", lambda m: r"\frac{{{}}}{{{}}}".format(*unicodedata.normalize("NFKC", m[0]).split("⁄"))),
    ("[⁰¹²³⁴-⁹⁺⁻]+", r"^{\g<0>}"),
    ("[₀-₉]+", r"_{\g<0>}"),
    (r"√ ?(\d+(?:\.\d+)?|[a-z])", r"\\sqrt{\1}"),
    ("√", "sqrt"),
]
_DEGREE = r"(?:(?:\{ ?\})?\^ ?(?:\\circ|\{ ?\\circ ?\})|\\degree)"
_TEXT = r"\\(?:text(?:bf|it|rm|normal|sf|tt)?|math(?:rm|bf|it|sf)|mbox|boldsymbol|boxed|fbox|underline) ?"
_REWRITES: list[tuple[str, str | Callable[[re.Match[str]], str]]] = [
    # Delimiters, sizes and spacing.
    (r"<<[^<>]*>>|<\|\w+\|>|\bUS(?=\\?\$)", ""),  # GSM8K's calculator notes, special tokens and the US of US$
    (r"(?<!\\)\\[()\[\]]|\\?\$|`|\\(?:left|right|[bB]igg?[lr]?|displaystyle|rm|bf)(?![a-zA-Z])", ""),
    (r"\\(?:begin|end)\{(?:align|equation|gather)[a-z]*\*?\}|&(?= ?=)", ""),
    (r"(?<=\d),\\! ?(?=\d)", "{,}"),
    (r"(?<!\\)\\!", ""),
    (r"(?<!\\)\\[,;: ]|\\q?quad|~|[^\S\n]", " "),
    (r"  +", " "),
    (r"(?<![\d.])[1-9]\d{0,2}(?:(?: |\{,\}|')\d{3}(?!\d))+", lambda m: re.sub(r"\D", "", m[0])),
    (r"(?<=\d)\{,\}(?=\d)", "."),
    (r"(?<=\d) ?\n ?([-+*] ?\d[\d,.]*+) ?\n(?:[-_= ]++\n)? ?(?=\d)", r" \1 = "),  # a sum set out in a column
    # Decoration.
    (r"(?<=[\w)])\*\*(?=[-\d(])|(?<=[\d)]) \*\* (?=[-\d(])", "^"),
    (rf"^#++{HEADING_NUMBER}(?!.*\.$)", ""),
    # A dash is a bullet only in a list of several or before a word. Otherwise it is a minus.
    (r"^ ?- .*+(?:\n++ ?- .*+)++", lambda m: re.sub(r"(?m)^ ?- ", "", m[0])),
    (rf"\*\*|^ ?[*•] (?=\S)|^ ?- (?!{MATHS_WORDS})(?=\*\*|[A-Z][a-z]|[a-z]{{3}})", ""),
    (rf"(sin|cos|tan|cot|sec|csc) ?(\()?(\d+){_DEGREE}(?(2) ?\))", r"\1(\3 \\pi/180)"),
    (_DEGREE, ""),
    (
        rf"(?<=[\d}}]) ?{_TEXT}\{{ ?([A-Za-df-hj-z]|(?i:(?![ap]m|or|to|pi)[a-z]{{2}}))\}}",
        lambda m: f" {spelled_out(m[1])}",
    ),
    (rf"{_TEXT}\{{((?:[^{{}}]|\{{[^{{}}]*+\}})*+)\}}", r" \1 "),
    (rf"{_TEXT}\{{((?:[^{{}}]|\{{[^{{}}]*+\}})*+)\}}", r" \1 "),  # again, for one inside another
    # Synonyms.
    (r"\\varnothing", r"\\emptyset"),
    (r"\\[dtc]frac", r"\\frac"),
    (r"\\frac ?(\d|\{[^{}]*\}) ?(\d|\{[^{}]*\})", lambda m: rf"\frac{{{m[1].strip('{}')}}}{{{m[2].strip('{}')}}}"),
    (r"\\(?:times|cdot)(?![a-z])|(?<=\d) ?x ?(?=10\^)|(?<=\d )x(?= \d)", "*"),
    (r"\\div(?![a-z])", "/"),
    (r"\\[lc]?dots\.?|\.{4,}", "..."),
    (r" +\^", "^"),
    (r" ?(?:\\%|\bper ?cent\b)", "%"),
    (r"\bnegative (?=\d)|(?<!\d )\bminus (?=\d)", "-"),
    (r"(?<![\\a-zA-Z])pi\b", r"\\pi"),
    (r"(?<![\\a-zA-Z])inf(?:inity)?\b", r"\\infty"),
    (r"(?:\^-?\d+(?:\.\d+)?)+", lambda m: m[0].replace("^", "^{") + "}" * m[0].count("^")),
    (r"  +", " "),
]
_COMPILED = [(re.compile(pattern, re.MULTILINE), replacement) for pattern, replacement in _REWRITES]

_WORD = r"(?!(?:or|and|not|halves|half|thirds?|fourths?|fifths?|tenths?)\b)[^\W\d_]{2,}+\.?"
_UNIT_SIGN = r"(?:[kcm]m|[km]gs?|m[lL]|ft|lbs?|oz|mph|hrs?|min|st|nd|rd|th)\b"
_SHORT_WORD = rf"{_UNIT_SIGN}|(?i:in|of|to|us|sq|cu|fl|mi|yd|yr|ms|nm|qt|cc|[ap]m|[kmgt]b)\b"
_TWO_VARIABLES = rf"(?!{_SHORT_WORD})(?:[a-z]{{2}}|[A-Z]{{2}})\b"
_UNIT_WORD = rf"(?:a |[A-Za-z]-)?(?!{MATHS_WORDS}|{_TWO_VARIABLES}){_WORD}"
_POWER = r"(?: ?\^\{-?\d\})?"
_MORE_UNITS = rf"{_POWER}(?: ?[ /*-] ?(?:(?:and (?!{SPELLED}\b))?{_WORD}|[a-z]\b(?<=[amsght])){_POWER})*+"
_UNIT_OF_A_NUMBER = rf"(?<=\d)(?:{_UNIT_SIGN}| [mgsLJVWKCF]\b|[-/](?=[a-z]{{4}}|day){_UNIT_WORD})"
_UNITS = re.compile(rf"(?:(?<=[\w}})%]) {_UNIT_WORD}|{_UNIT_OF_A_NUMBER}){_MORE_UNITS}$")
_VARIABLE = re.compile(r"(?<![\\a-z])(?!e[-+]?\d)[a-z]{1,2}(?![a-z])", re.IGNORECASE)
_BRACKET = r"(?P<open>[(\[{]|\\langle|\\begin)|(?P<close>[)\]}]|\\rangle|\\end)"


def clean(text: str) -> str:
    """Drop what is only typesetting, and spell each operation in one way. Lines are kept."""
    if not text.isascii():
        for unicode_pattern, replacement in _UNICODE:
            text = re.sub(unicode_pattern, replacement, text)
        text = unicodedata.normalize("NFKC", text).translate(_SYMBOLS)
    for pattern, replacement in _COMPILED:
        text = pattern.sub(replacement, text)
    return text.strip()


def trim(answer: str) -> str:
    """Put an answer on one line, without the punctuation around it."""
    answer = " ".join(answer.split()).strip(' ,;:"“”')
    return answer if answer.endswith("...") else answer.rstrip(". ")


def without_units(answer: str) -> str:
    """`15 cm^{2}` → `15`. In a formula with variables, a few more letters are variables too: `n + 2 m`."""
    bare = _UNITS.sub("", answer)
    return answer if _VARIABLE.search(bare) and not re.search(r"\w{4}|[ckm]m|ft", answer[len(bare) :]) else bare


def split(answer: str, separator: str) -> list[str]:
    """Split at a pattern, except inside brackets."""
    parts, start, depth = [], 0, 0
    for token in re.finditer(rf"{_BRACKET}|{separator}", answer):
        depth += bool(token["open"]) - bool(token["close"])
        if depth == 0 and not (token["open"] or token["close"]):
            parts.append(answer[start : token.start()])
            start = token.end()
    return [part.strip() for part in (*parts, answer[start:]) if part.strip()]


def within_limits(answer: str) -> bool:
    if len(answer) > MAX_LENGTH:
        return False
    depth = 0
    for bracket in re.finditer(_BRACKET, answer):
        depth += 1 if bracket["open"] else -1
        if depth > MAX_DEPTH:
            return False
    return True
