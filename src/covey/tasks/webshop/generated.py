"""A small catalogue of made-up products."""

import functools
import itertools
import random

from covey.tasks.webshop.catalogue import Catalogue, Product, ShoppingRequest

_EACH = 25
_COLORS = ("black", "white", "red", "blue", "green", "yellow", "grey", "purple")
_SIZES = ("small", "medium", "large")
_SYLLABLES = ("ba", "do", "fi", "ka", "lu", "me", "no", "pe", "ri", "so", "ta", "vu")
# No two kinds share a word, since the reward would then take one for the other.
_DEPARTMENTS = {
    "clothing": (
        ("shirt", "jacket", "sweater", "hat"),
        "cotton, wool, slim fit, quick dry, machine washable, lightweight, striped, handmade",
    ),
    "kitchen": (
        ("mug", "bowl", "kettle", "pan"),
        "ceramic, stainless steel, dishwasher safe, non stick, insulated, stackable, heat resistant, easy grip",
    ),
    "travel": (
        ("backpack", "suitcase", "tent", "umbrella"),
        "waterproof, foldable, recycled, heavy duty, reflective, windproof, padded, compact",
    ),
}


@functools.cache
def generated_catalogue() -> Catalogue:
    rng = random.Random("webshop")
    kinds = [(department, kind) for department, (names, _) in _DEPARTMENTS.items() for kind in names] * _EACH
    rng.shuffle(kinds)
    brands = rng.sample(["".join(parts).title() for parts in itertools.product(_SYLLABLES, repeat=3)], len(kinds))
    products = [_random_product(f"B{100 + n}", brands[n], *kind, rng) for n, kind in enumerate(kinds)]
    requests = [
        ShoppingRequest(
            asin=product.asin, text=f"Find me one {product.query} that is {' and '.join(pair)}", attributes=pair
        )
        for product in products
        for pair in itertools.combinations(product.attributes, 2)
    ]
    return Catalogue({product.asin: product for product in products}, requests)


def _random_product(asin: str, brand: str, department: str, kind: str, rng: random.Random) -> Product:
    attributes = sorted(rng.sample(_DEPARTMENTS[department][1].split(", "), 3))
    return Product(
        asin=asin,
        title=f"{brand} {kind}",
        description=f"This {kind} is from the {department} range of {brand}.",
        features=attributes,
        price=rng.randrange(5, 90) + 0.99,
        options={"color": rng.sample(_COLORS, 3), "size": sorted(rng.sample(_SIZES, 2), key=_SIZES.index)},
        attributes=attributes,
        query=kind,
        categories=frozenset({department, kind}),
    )
