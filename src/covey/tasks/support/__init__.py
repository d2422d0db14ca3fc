"""Generated support requests, whose right action and relevant rules are known exactly."""

import functools
import random
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import Any, ClassVar

from covey.rewards.recall import recall_rewards
from covey.tasks.base import Split, Task
from covey.tasks.decisions import training_row
from covey.tasks.support.policy import NO_ORDER, REPLIES, RULES, TOOLS, TOPICS, Order, Ruling, decide
from covey.tasks.support.wordings import items, wordings
from covey.types import Message, Row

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
def decisions(split: Split) -> tuple[Row, ...]:
    """In the form that `covey recall prepare` writes."""
    return tuple(islice(_distinct_decisions(split), _SIZES[split]))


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
