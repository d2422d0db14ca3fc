"""Common units of measure, so that `5 cm` is not taken for `5 m`. Nothing is converted."""

import re

_SIGNS = {
    "length": {
        "millimeter": "mm",
        "centimeter": "cm",
        "decimeter": "dm",
        "meter": "m",
        "kilometer": "km",
        "inch": "in",
        "foot": "ft",
        "yard": "yd",
        "mile": "mi",
    },
    "mass": {"milligram": "mg", "gram": "g", "kilogram": "kg", "ounce": "oz", "pound": "lb"},
    "time": {"second": "s", "minute": "min", "hour": "h", "day": "", "week": "", "month": "", "year": "yr"},
    "volume": {"milliliter": "mL", "liter": "L", "quart": "qt", "gallon": "gal"},
}
_QUANTITY = {name: quantity for quantity, units in _SIGNS.items() for name in units}
_NAMES = {sign: name for units in _SIGNS.values() for name, sign in units.items() if sign}
_NAMES |= {"ml": "milliliter", "hr": "hour", "sec": "second", "feet": "foot", "inches": "inch"}
_FIRST_WORD = re.compile(r"[\d}] ?(?:(?:square|cubic|sq\.?) )?([A-Za-z]+)(?!.*(?<!\^\{)(?<!\^\{-)\d)")


def spelled_out(sign: str) -> str:
    """A word for a unit's sign, which cannot be mistaken for a variable as the sign can."""
    return _NAMES.get(sign, "units")


def units_conflict(gold: str, answer: str) -> bool:
    """Whether two numbers have different units of one quantity. A missing or unknown unit conflicts with none."""
    one, other = _unit(gold), _unit(answer)
    return one != other and one in _QUANTITY and _QUANTITY[one] == _QUANTITY.get(other)


def _unit(number: str) -> str:
    word = found[1] if (found := _FIRST_WORD.search(number)) else ""
    singular = word.lower().removesuffix("s").replace("tre", "ter")
    return _NAMES.get(word) or _NAMES.get(singular, singular)
