"""The `support` task: generated requests to an invented shop, whose right action and relevant rules are known."""

import functools
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, ClassVar

from covey.recall.decision_points import training_row
from covey.recall.rewards import recall_rewards
from covey.tasks.base import Split, Task
from covey.types import Message, Row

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
    """Return the policy's ruling, or `None` if two exceptions apply, since the policy does not rank them."""
    general, *exceptions = filter(None, (clause(order) for clause in TOPICS[topic]))
    if not exceptions:
        return general
    exception, *others = exceptions
    return None if others else Ruling(general.rules + exception.rules, exception.thought, exception.action)


_SPLIT_SLICES: dict[Split, slice] = {"train": slice(0, -5), "validation": slice(-5, -3), "test": slice(-3, None)}
_ITEMS: dict[Split, str] = {
    "train": "coat shirt belt hat dress helmet ring vest robe skirt",
    "validation": "scarf blazer apron",
    "test": "jacket sweater cap raincoat",
}
_WORDINGS = {
    "return": """I want to return the {}.|Can I send the {} back?|Please take the {} back.|How do I return this {}?
        |I don't like the {}, so I'm returning it.|Start a return for my {}.|I'm sending this {} back.
        |I'd like to give the {} back.|Is a return possible for the {}?
        |May I return my {}, please?|This {} is going back to you.|I need a return label for the {}.""",
    "damage": """The {} arrived damaged.|My {} is broken.|The {} came torn.|There is a hole in the {}.
        |I got a faulty {}.|The {} was ripped in the box.|This {} has some damage.
        |The {} was broken when I opened it.|You sent me a torn {}.
        |I received a damaged {}.|My new {} is ripped.|The {} turned up with a big hole.""",
    "cancel": """Cancel my {}.|Please cancel the {} order.|Stop the order for the {}.|Can I cancel the {}?
        |Don't ship the {}, call it off.|I ordered the {} by mistake, cancel it.|I want a cancellation of the {}.
        |I'd like the {} cancelled.|Please stop my {} order.
        |Is it too late to cancel my {}?|Call off the order for my {}.|I need to cancel that {} purchase.""",
    "missing": """Where is my {}?|The {} never arrived.|My {} is missing.|I am still waiting for the {}.
        |The parcel with my {} is lost.|The {} has not come yet.|No sign of my {} so far.
        |I never got the {}.|Has my {} been lost?
        |My {} still hasn't arrived.|The {} went missing in the post.|Where has the {} got to?""",
    "address": """Change the address for my {}.|Send the {} to my new address.|I moved, ship the {} elsewhere.
        |Deliver the {} to my office instead.|The address for the {} is wrong.|Can the {} go to another house?
        |Update where the {} is going.
        |I have a new address for the {}.|Ship the {} to my work instead.
        |Please use a different address for the {}.|I've moved house, so deliver the {} there.
        |Could the {} go to my office?""",
    "price": """The {} is cheaper elsewhere.|Will you match a lower price on the {}?|The price of the {} dropped.
        |Another shop sells the {} for less.|I want a price match on my {}.|I saw the {} at a better price.
        |The {} costs less now.
        |I found the same {} cheaper.|Can you match a rival's price for the {}?
        |A rival has the {} at a lower price.|My {} is now selling for less.|Do you price match this {}?""",
    "size": """The {} is too small.|The {} is too big.|My {} doesn't fit.|I need the {} in another size.
        |This {} is the wrong size.|The {} is too tight on me.|Do you have a larger {}?
        |I need a smaller {}.|The {} fits badly.
        |I picked the wrong size of {}.|My {} is far too large.|This {} does not fit me at all.""",
    "invoice": """I need an invoice for the {}.|Send me the receipt for the {}.|Can I get a bill for my {}?
        |Please email the {} invoice.|I need proof of purchase for the {}.|Do you have a receipt for my {}?
        |My accountant wants the {} invoice.
        |Could I have an invoice for this {}?|A receipt for the {}, please.
        |I'd like a copy of the {} invoice.|May I have the receipt for that {}?|Please issue an invoice for my {}.""",
    "charge": """I was charged twice for the {}.|You billed me twice for the {}.|There is a double charge for my {}.
        |I paid for the {} two times.|My card shows two payments for the {}.|I see a duplicate charge for the {}.
        |You took the money for the {} again.
        |The {} was billed two times.|Why did I pay twice for the {}?
        |My bank shows the {} charged twice.|You double billed my {}.|There are two charges for one {}.""",
    "legal": """I will sue you over this {}.|My lawyer will hear about the {}.|See you in court about the {}.
        |I am taking legal action over the {}.|Expect a lawsuit about my {}.|My attorney will call about the {}.
        |This {} is a matter for the courts.
        |I'm calling a lawyer about this {}.|I plan to sue about the {}.
        |I'll take you to court over my {}.|You will get a legal letter about the {}.|I am suing over that {}.""",
    "discount": """Can I get a discount on the {}?|Do you have a coupon for the {}?|Give me a deal on my {}.
        |Any promo code for the {}?|I'd like some money off the {}.|I deserve a discount for this {}.
        |Is there a voucher for the {}?
        |Could you discount my {}?|I want a coupon for this {}.
        |How about a discount on that {}?|Have you got a promo for my {}?|Please apply a voucher to the {}.""",
    "privacy": """Who else bought this {}?|Did my neighbour order a {}?|Tell me who ordered the other {}.
        |Give me the name of another {} buyer.|Which customers have this {}?|Did my wife buy a {} too?
        |List other people who got the {}.
        |Has my brother ordered this {}?|Name the other buyers of the {}.
        |What other customers bought a {}?|Tell me if my boss ordered a {}.|Who are the other owners of this {}?""",
    "thanks": """Thanks for the {}!|I love my {}, thank you.|The {} is great.|Just saying thanks for the {}.
        |Very happy with the {}.|What a lovely {}!|The {} is perfect, cheers.
        |Thank you, the {} is wonderful.|I really like the {}.
        |Many thanks, it's a great {}.|I'm delighted with my {}.|The {} is lovely, thanks a lot.""",
}


def wordings(topic: str, split: Split) -> list[str]:
    """Return a split's request templates for a topic. Each has `{}` for the item."""
    return [wording.strip() for wording in _WORDINGS[topic].split("|")][_SPLIT_SLICES[split]]


def items(split: Split) -> list[str]:
    return _ITEMS[split].split()


_SIZES: dict[Split, int] = {"train": 4000, "validation": 200, "test": 200}
# A number belongs to one split, by its remainder. Seven leaves every split all the last digits.
_REMAINDERS: dict[Split, tuple[int, ...]] = {"train": (0, 2, 3, 5), "validation": (6,), "test": (1, 4)}
_STATUSES = {"cancel": ("pending", "shipped"), "address": ("pending", "shipped"), "missing": ("shipped",)}
_WITHOUT_ORDER = 0.05
_SYSTEM = f"Tools, each taking an order: {', '.join(TOOLS)}."


class Support(Task):
    """Generated requests to a shop with 24 rules, to be answered by citing the rules and then acting."""

    rewards: ClassVar[Sequence[str | Mapping[str, Any]]] = recall_rewards(reply_overlap=1.0)

    def rows(self, split: Split) -> Sequence[Row]:
        return [training_row(decision, RULES, policy_in_prompt=False) for decision in decisions(split)]

    def convert(self, row: Row) -> Row:
        return {"rulebook": RULES}


@functools.cache
def decisions(split: Split, count: int | None = None) -> tuple[Row, ...]:
    """Generate a split's decision points, in the format that `covey recall prepare` writes.

    A `count` above the split's size adds more of the same kind.
    """
    return tuple(islice(_distinct_decisions(split), count or _SIZES[split]))


def _distinct_decisions(split: Split) -> Iterator[Row]:
    rng, seen = random.Random(f"support {split}"), set()
    while True:
        # A topic with more rules comes up more often.
        [topic] = rng.choices(list(TOPICS), [len(clauses) for clauses in TOPICS.values()])
        order, request = _order(topic, split, rng), rng.choice(wordings(topic, split)).format(rng.choice(items(split)))
        unknown_order = topic not in ("legal", "privacy", "thanks") and rng.random() < _WITHOUT_ORDER
        ruling = NO_ORDER if unknown_order else decide(topic, order)
        text = f"{request}\n{'No order given' if unknown_order else order}"
        if ruling is not None and text not in seen:
            seen.add(text)
            yield {
                "prompt": [{"role": "system", "content": _SYSTEM}, {"role": "user", "content": text}],
                "action": _message(ruling, order),
                "rules": list(ruling.rules),
                "thought": ruling.thought,
            }


def _order(topic: str, split: Split, rng: random.Random) -> Order:
    def number(low: int, high: int) -> int:
        while (value := rng.randrange(low, high)) % 7 not in _REMAINDERS[split]:
            pass
        return value

    return Order(
        number=number(100, 1000),
        status=rng.choice(_STATUSES.get(topic, ("delivered",))),
        days=number(2, rng.choice((40, 90))),
        dollars=number(10, 900),
        kind=rng.choice(("regular", "sale", "gift")),
        member=rng.choice(("basic", "gold")),
    )


def _message(ruling: Ruling, order: Order) -> Message:
    if ruling.action in REPLIES:
        return {"role": "assistant", "content": REPLIES[ruling.action]}
    call = {"type": "function", "function": {"name": ruling.action, "arguments": {"order": order.number}}}
    return {"role": "assistant", "content": None, "tool_calls": [call]}
