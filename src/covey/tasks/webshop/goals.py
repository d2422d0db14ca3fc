"""Rows, each of which is one instruction with what it asks for."""

import json
import math
import random
from collections.abc import Iterator

from covey.errors import InputError, brief
from covey.tasks.base import Split
from covey.tasks.moves.game import cell, split_for
from covey.tasks.webshop.catalogue import Catalogue, Product, ShoppingRequest
from covey.tasks.webshop.files import texts
from covey.tasks.webshop.matching import Goal
from covey.tasks.webshop.search import words
from covey.types import Row

_MOST_CHOICES = 20
"""Of options, for one instruction."""
_FEWEST_TO_SPLIT = 20


def goal_rows(catalogue: Catalogue, split: Split, size: int) -> list[Row]:
    """An instruction's text decides its split, whatever options and price are added to it."""
    splits = {request.text: split_for(request.text.lower()) for request in catalogue.requests}
    if len(splits) < _FEWEST_TO_SPLIT:
        splits = dict.fromkeys(splits, "train")
    rng = random.Random(split)
    asked = [
        (request, options)
        for request in catalogue.requests
        if splits[request.text] == split
        for options in _choices(request, catalogue.products[request.asin], rng)
    ]
    rng.shuffle(asked)
    rows: dict[str, Row] = {}
    for request, options in asked:
        if len(rows) == size:
            break
        row = _row(request, options, _price_limit(catalogue.products[request.asin].price, rng))
        rows.setdefault(row["instruction"], row)
    return list(rows.values())


def read_goal(row: Row, catalogue: Catalogue) -> Goal:
    instruction, asin = cell(row, "instruction"), str(cell(row, "asin")).strip().upper()
    if not isinstance(instruction, str):
        raise InputError(f"'instruction' should be text, not {brief(instruction)}")
    if asin not in catalogue.products:
        raise InputError(f"the catalogue has no product {brief(asin)}; set task.products")
    return Goal(
        instruction=instruction,
        product=catalogue.products[asin],
        attributes=_read_list(row, "attributes"),
        options=_read_list(row, "options"),
        max_price=_read_limit(cell(row, "max_price", required=False)),
    )


def _read_list(row: Row, key: str) -> list[str]:
    given = cell(row, key, required=False)
    if isinstance(given, str) and given.lstrip().startswith("["):  # a list in a CSV cell
        try:
            given = json.loads(given)
        except (ValueError, RecursionError):
            raise InputError(f"{key!r} starts like JSON, but is not valid JSON: {brief(given)}") from None
    return [text.lower() for text in texts({key: given}, key)]


def _read_limit(given: object) -> float | None:
    if given is None:
        return None
    try:
        if 0 <= (limit := float(str(given).strip().removeprefix("$"))) < math.inf:
            return limit
    except ValueError:
        pass
    raise InputError(f"'max_price' should be a number of dollars, not {brief(given)}")


def _choices(request: ShoppingRequest, product: Product, rng: random.Random) -> Iterator[list[str]]:
    if request.options is not None:
        yield list(request.options)
        return
    # A value with no letter or digit can never be matched.
    named = ([f"{name}: {v}" for v in product.options[name] if words(v)] for name in sorted(product.options))
    groups = [group for group in named if group]
    count = math.prod(map(len, groups))
    numbers = range(count) if count <= _MOST_CHOICES else [rng.randrange(count) for _ in range(_MOST_CHOICES)]
    for number in dict.fromkeys(numbers):
        choice = []
        for group in groups:
            number, place = divmod(number, len(group))
            choice.append(group[place])
        yield choice


def _price_limit(price: float, rng: random.Random) -> float | None:
    """WebShop's rule: the larger of two of the next four multiples of 10, below 1,000."""
    above = range(10 * int(price // 10 + 1), 1000, 10)[:4]
    return float(max(rng.sample(above, 2))) if len(above) > 1 else None


def _row(request: ShoppingRequest, options: list[str], limit: float | None) -> Row:
    text = request.text
    text += f" with {', and '.join(options)}" if options and request.options is None else ""
    text += f", and price lower than {limit:.2f} dollars" if limit else ""
    wanted = {"attributes": list(request.attributes), "options": options, "max_price": limit}
    return {"instruction": text, "asin": request.asin, **wanted}
