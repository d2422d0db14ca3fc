"""Tell the name in `name = value` from one side of an equation: `5` answers `f(2) = 5`, but not `x + y = 5`."""

import re

_SUBSCRIPT = r"(?:_\w|_\{(?:[^{}]|\{[^{}]*\})*\})"
_POINTS = rf"(?:[A-Z]{_SUBSCRIPT}?'* ?)++"
_MARKED = r"\\(?:overline|overrightarrow|vec|bar|hat|widehat) ?(?:\{[\w{} ']+\}|[A-Za-z])"
_SYMBOL = (
    rf"(?:(?:m ?)?\\angle ?(?:{_POINTS}|\d)|{_MARKED}|(?:\\Delta )?\\?[A-Za-z]++{_SUBSCRIPT}?'*+(?!\w)|{_POINTS}) ?"
)
_FUNCTION = r"(?:\\(?:arc)?(?:sin|cos|tan|cot|sec|csc)h?|\\?(?:log|ln|exp|sqrt))"
# An equation of a curve is in x and y, so with those letters these forms are no names: `\frac{y}{x} = 2`.
_QUANTITY = rf"(?![xyz](?![\w\\])){_SYMBOL}"
_NAME = re.compile(
    "|".join(
        [
            rf"{_SYMBOL}(?:\^\{{-1\}})?(?:\([a-z, ]+\))?",  # x, S_{ABC}, \angle A, f'(x)
            rf"(?!{_FUNCTION})[A-Za-z]{_SUBSCRIPT}?'*(?:\^\{{-1\}})? ?\(-?[\d., ]+\)",  # f(2)
            r"(?:[PED]|Var) ?(?:\([^()]+\)|\[[^\[\]]+\])",  # P(X = 1)
            rf"\( ?{_SYMBOL}(?:[,;] ?{_SYMBOL})+\)",  # (x, y)
            rf"{_SYMBOL}(?:: ?{_SYMBOL})+",  # V_1 : V_2
            rf"\\frac\{{ ?{_QUANTITY}\}}\{{ ?{_QUANTITY}\}}|{_QUANTITY}/ ?{_QUANTITY}",  # AB / CD
            rf"\| ?(?:{_MARKED}|(?=[A-Z]\S* ?[A-Z]){_POINTS}) ?\||\[{_POINTS}\]",  # a length or an area
            rf"{_FUNCTION} ?(?!\\theta){_QUANTITY}",  # \cos A
        ]
    )
)


def is_name(text: str) -> bool:
    return bool(_NAME.fullmatch(text))


def spelling(name: str) -> str:
    """Drop what does not tell names apart, so that `V_{1}` is `V_1`."""
    return re.sub(r" |(?<=_)\{(\w)\}", r"\1", name)
