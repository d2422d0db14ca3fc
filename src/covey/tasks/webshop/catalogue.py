"""What a shop sells, and what shoppers ask for."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from covey.tasks.webshop.search import Index


@dataclass(frozen=True, kw_only=True)
class Product:
    asin: str
    title: str
    description: str
    features: Sequence[str]
    price: float
    options: Mapping[str, Sequence[str]]
    """In lower case: `{"size": ["small", "large"]}`."""
    attributes: Sequence[str]
    """Only the reward sees these and the fields below."""
    query: str
    """The search by which WebShop found it."""
    categories: frozenset[str]


@dataclass(frozen=True, kw_only=True)
class ShoppingRequest:
    """An instruction, before a price limit is added."""

    asin: str
    text: str
    attributes: Sequence[str]
    options: Sequence[str] | None = None
    """None where the text names none, so that any choice of the product's can be added to it."""


@dataclass(frozen=True)
class Catalogue:
    products: Mapping[str, Product]
    """By ASIN."""
    requests: Sequence[ShoppingRequest]

    def search(self, query: str) -> list[Product]:
        return [self.products[asin] for asin in self.index.search(query)]

    @functools.cached_property
    def index(self) -> Index:
        return Index({asin: _searched_text(product) for asin, product in self.products.items()})


def _searched_text(product: Product) -> str:
    options = (text for name, values in product.options.items() for text in (name, *values))
    return " ".join([product.asin, product.title, product.description, *product.features, *options])
