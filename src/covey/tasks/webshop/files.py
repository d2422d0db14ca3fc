"""WebShop's product files (`items_shuffle*.json`, `documents.jsonl`) and instruction files (`items_*ins*.json`)."""

import json
import random
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from covey.errors import InputError, brief
from covey.tasks import readers
from covey.tasks.tables import located
from covey.tasks.webshop.catalogue import Catalogue, Product, ShoppingRequest
from covey.textfile import read_text

_UNPRICED = 100.0
_AMOUNT = re.compile(r"\d[\d,]{0,15}(?:\.\d+)?")


def read_catalogue(products_path: str, instruction_paths: Sequence[str]) -> Catalogue:
    notes = {path: _read_notes(path) for path in instruction_paths}
    table = readers.read_file(products_path)
    products: dict[str, Product] = {}
    requests: list[ShoppingRequest] = []
    for index, row in enumerate(table.rows):
        record = row["product"] if isinstance(row.get("product"), Mapping) else row
        with located(table.where(index)):
            if not (asin := _text(record, "asin").upper()):
                raise InputError(f"a product needs an 'asin', and this has {brief(list(record))}")
        if asin == "NAN" or asin in products:  # WebShop's own files have both
            continue
        attributes: list[str] = []
        for path, entry in ((path, entries[asin]) for path, entries in notes.items() if asin in entries):
            with located(f"{path}: {asin}"):
                requests += _requests(asin, entry)
                attributes += texts(entry, "attributes") if isinstance(entry, Mapping) else []
        with located(table.where(index)):
            products[asin] = _product(asin, record, attributes or texts(record, "Attributes"))
            if not notes:
                requests += [*_requests(asin, record), *_requests(asin, record.get("instructions") or [])]
    if not products:
        raise InputError(f"{products_path}: has no products")
    return Catalogue(products, requests)


def texts(record: Mapping[str, Any], key: str) -> list[str]:
    """A list of texts, or one text, or none."""
    value = record.get(key)
    values = [] if value is None else [value] if isinstance(value, str) else value
    if not isinstance(values, list | tuple) or not all(isinstance(item, str | None) for item in values):
        raise InputError(f"{key!r} should be a list of texts, not {brief(value)}")
    return [" ".join(item.split()) for item in values if item and item.strip()]


def _text(record: Mapping[str, Any], key: str) -> str:
    if not isinstance(value := record.get(key), str | None):
        raise InputError(f"{key!r} should be text, not {brief(value)}")
    return " ".join((value or "").split())


def _read_notes(path: str) -> dict[str, Any]:
    text = read_text(path)
    try:
        notes = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}:{getattr(error, 'lineno', 1)}: invalid JSON: {error}") from None
    if not isinstance(notes, dict):
        raise InputError(f"{path}: should be one object with an entry for each ASIN, as items_ins_v2.json is")
    return {asin.strip().upper(): entry for asin, entry in notes.items()}


def _requests(asin: str, entry: Any) -> Iterator[ShoppingRequest]:
    """An object holds a synthetic instruction. A list holds people's, which name their options themselves."""
    written = isinstance(entry, list)
    for note in entry if written else [entry]:
        if not isinstance(note, Mapping):
            raise InputError(f"an instruction should be an object, not {brief(note)}")
        text = (_text(note, "instruction") or _text(note, "instruction_text")).strip(".")
        attributes = texts(note, "instruction_attributes")
        if text and attributes:
            options = texts(note, "instruction_options") if written else None
            yield ShoppingRequest(asin=asin, text=text, attributes=attributes, options=options)


def _product(asin: str, record: Mapping[str, Any], attributes: Sequence[str]) -> Product:
    if "name" not in record:
        raise InputError(f"a product needs a 'name', and this has {brief(list(record))}")
    return Product(
        asin=asin,
        title=_text(record, "name"),
        description=_text(record, "full_description"),
        features=texts(record, "small_description"),
        price=_price(asin, record.get("pricing")),
        options=_options(record.get("customization_options") or {}),
        attributes=attributes,
        query=_text(record, "query").lower(),
        categories=frozenset(filter(None, map(str.strip, _text(record, "product_category").split("›")))),
    )


def _price(asin: str, pricing: Any) -> float:
    """From `"$9.99 - $12.99"` or `[9.99, 12.99]`. A price within a range is drawn once and for all."""
    amounts = [pricing] if isinstance(pricing, int | float) else pricing or []
    if isinstance(amounts, str):
        if re.search(r",\d\d?(?!\d)", amounts):
            raise InputError(f"'pricing' has a decimal comma in {brief(pricing)}; write it like $9.99")
        amounts = [float(amount.replace(",", "")) for amount in _AMOUNT.findall(amounts)]
    if not isinstance(amounts, list) or not all(isinstance(a, int | float) and 0 <= a < 1e15 for a in amounts):
        raise InputError(f"'pricing' should be like \"$9.99\" or [9.99, 12.99], not {brief(pricing)}")
    if len(amounts) > 1:
        return round(random.Random(asin).uniform(*amounts[:2]), 2)
    return float(amounts[0]) if amounts else _UNPRICED


def _options(given: Any) -> dict[str, list[str]]:
    if not isinstance(given, Mapping) or not all(
        isinstance(choices, list | None) and all(isinstance(choice, Mapping) for choice in choices or ())
        for choices in given.values()
    ):
        raise InputError(
            f"""'customization_options' should be like {{"Size": [{{"value": "S"}}]}}, not {brief(given)}"""
        )
    options = {name.lower(): [_value(choice) for choice in choices or ()] for name, choices in given.items()}
    return {name: list(dict.fromkeys(filter(None, values))) for name, values in options.items() if any(values)}


def _value(choice: Mapping[str, Any]) -> str:
    """As WebShop spells it, and never with the `||` that parts actions."""
    return " ".join(re.sub(r"/|\|\|+", " | ", _text(choice, "value").lower()).split())
