"""An invented shop's rules, and what they decide. Each topic has a general rule, and exceptions that override it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

RULES = {
    "R1": "Returns: refund within 30 days, else deny.",
    "R2": "Gold members may return within 60 days.",
    "R3": "Sale items cannot be returned.",
    "R4": "Damaged items: replace them.",
    "R5": "Over $500, escalate damage.",
    "R6": "Sale items are refunded if damaged.",
    "R7": "Cancellations: cancel if pending, else deny.",
    "R8": "Gold members may cancel shipped orders.",
    "R9": "Missing parcels: track within 20 days, else replace.",
    "R10": "Gifts are refunded if missing.",
    "R11": "Address changes: redirect if pending, else deny.",
    "R12": "Over $500, escalate address changes.",
    "R13": "Price matches: credit within 20 days, else deny.",
    "R14": "Sale items get no price match.",
    "R15": "Wrong sizes: replace within 60 days, else deny.",
    "R16": "Gifts of the wrong size get credit.",
    "R17": "Invoices: send one on request.",
    "R18": "Gifts get no invoice.",
    "R19": "Double charges: refund them.",
    "R20": "Over $500, escalate double charges.",
    "R21": "Legal threats: always escalate.",
    "R22": "Discounts: credit gold members, else deny.",
    "R23": "No order number: ask for it.",
    "R24": "Privacy: never discuss other customers.",
}
TOOLS = ("refund", "replace", "cancel", "track", "redirect", "credit", "send", "escalate", "deny")
REPLIES = {"ask": "What is your order number?", "refuse": "I cannot share that.", "welcome": "You are welcome!"}


@dataclass(frozen=True, kw_only=True)
class Order:
    number: int
    status: str
    days: int
    dollars: int
    kind: str
    member: str

    def __str__(self) -> str:
        return f"Order {self.number}: {self.status}, {self.days} days, ${self.dollars}, {self.kind}, {self.member}"


@dataclass(frozen=True)
class Ruling:
    rules: tuple[str, ...]
    thought: str
    action: str
    """A tool, or a key of `REPLIES`."""


ShopRule = Callable[[Order], Ruling | None]


def _always(rule: str, action: str) -> ShopRule:
    return lambda order: Ruling((rule,), "", action)


def _within(rule: str, days: int, action: str, otherwise: str) -> ShopRule:
    def clause(order: Order) -> Ruling:
        in_time = order.days <= days
        thought = f"{order.days} is {'within' if in_time else 'over'} {days}."
        return Ruling((rule,), thought, action if in_time else otherwise)

    return clause


def _only(rule: str, field: str, value: str, action: str) -> ShopRule:
    def clause(order: Order) -> Ruling:
        return Ruling((rule,), f"It is {getattr(order, field)}.", action if getattr(order, field) == value else "deny")

    return clause


def _when(clause: ShopRule, **facts: str) -> ShopRule:
    return lambda order: clause(order) if all(getattr(order, key) == fact for key, fact in facts.items()) else None


def _costly(rule: str) -> ShopRule:
    return lambda order: Ruling((rule,), "", "escalate") if order.dollars > 500 else None


TOPICS: Mapping[str, tuple[ShopRule, ...]] = {
    "return": (
        _within("R1", 30, "refund", "deny"),
        _when(_within("R2", 60, "refund", "deny"), member="gold"),
        _when(_always("R3", "deny"), kind="sale"),
    ),
    "damage": (_always("R4", "replace"), _costly("R5"), _when(_always("R6", "refund"), kind="sale")),
    "cancel": (
        _only("R7", "status", "pending", "cancel"),
        _when(_always("R8", "cancel"), member="gold", status="shipped"),
    ),
    "missing": (_within("R9", 20, "track", "replace"), _when(_always("R10", "refund"), kind="gift")),
    "address": (_only("R11", "status", "pending", "redirect"), _costly("R12")),
    "price": (_within("R13", 20, "credit", "deny"), _when(_always("R14", "deny"), kind="sale")),
    "size": (_within("R15", 60, "replace", "deny"), _when(_always("R16", "credit"), kind="gift")),
    "invoice": (_always("R17", "send"), _when(_always("R18", "deny"), kind="gift")),
    "charge": (_always("R19", "refund"), _costly("R20")),
    "legal": (_always("R21", "escalate"),),
    "discount": (_only("R22", "member", "gold", "credit"),),
    "privacy": (_always("R24", "refuse"),),
    "thanks": (lambda order: Ruling((), "", "welcome"),),
}
NO_ORDER = Ruling(("R23",), "", "ask")


def decide(topic: str, order: Order) -> Ruling | None:
    """None where two exceptions apply, since the policy does not rank them."""
    general, *exceptions = filter(None, (clause(order) for clause in TOPICS[topic]))
    if not exceptions:
        return general
    exception, *others = exceptions
    return None if others else Ruling(general.rules + exception.rules, exception.thought, exception.action)
