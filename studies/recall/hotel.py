"""A second generated policy, on which the retriever's method and constants are chosen, together with `support`.

It differs from `support` on purpose. Its rules are full sentences, and half of its conversations get their facts from a
tool. A conversation may hold two requests, or a question between a request and its answer.
"""

import json
import random
from collections.abc import Callable, Iterator
from typing import Any

RULES = {
    "H1": "A booking can be cancelled up to 3 days before arrival. After that, decline.",
    "H2": "Prepaid bookings cannot be cancelled.",
    "H3": "Platinum guests can cancel at any time.",
    "H4": "When a guest wants different dates, reschedule the stay.",
    "H5": "Transfer date changes to a manager if the booking came through an agency.",
    "H6": "Late checkout is charged as a fee.",
    "H7": "Guests in a suite are granted late checkout for free.",
    "H8": "If a guest complains of noise, relocate them.",
    "H9": "For noise on a stay of only 1 night, give a voucher.",
    "H10": "Send housekeeping to a room that is dirty.",
    "H11": "Platinum guests whose room is dirty are upgraded.",
    "H12": "Pets may stay for a fee.",
    "H13": "No pets are allowed in a suite.",
    "H14": "Reserve parking for stays of up to 7 nights, and decline it for longer ones.",
    "H15": "Breakfast can be added for a fee.",
    "H16": "On the corporate rate, breakfast is granted free.",
    "H17": "Upgrade a room on request only for platinum guests.",
    "H18": "Agency bookings are never upgraded.",
    "H19": "File a report when a guest has lost property.",
    "H20": "Dispatch maintenance when equipment in the room does not work.",
    "H21": "If equipment fails in a suite, relocate the guest.",
    "H22": "In a medical emergency, transfer to a manager at once.",
    "H23": "Never reveal who is staying at the hotel.",
    "H24": "Reserve the airport shuttle if arrival is at least 2 days away.",
    "H25": "Corporate guests get a taxi voucher in place of the airport shuttle.",
    "H26": "Do not give opinions on restaurants or sights.",
}
REPLIES = {
    "decline": "I'm sorry, that is not possible.|Unfortunately I have to decline.|I'm afraid we can't do that.",
    "secret": "I can't give out that information.|Sorry, that is confidential.",
    "neutral": "I can't make recommendations, I'm afraid.|That is not something I can advise on.",
    "chat": "Glad to help. Goodbye!|Have a pleasant day.|Hello! What can I do for you?",
}
_STATED = " I'm a {tier} guest, with a {rate} {room} by {source} for {nights} nights in {days_to_arrival} days."
_FOLLOW_UPS = [
    ("May I have your name?", "It's Jo Park."),
    ("What is your booking number?", "The number is 4411."),
    ("Shall I look into that now?", "Yes, please go ahead."),
    ("Can you confirm your email?", "Sure. It is sam@example.com."),
]

Booking = dict[str, Any]
Clause = tuple[str, Callable[[Booking], str | None]]
"""A rule's id, and the action that it calls for if it applies."""


def _if(key: str, value: object, action: str) -> Callable[[Booking], str | None]:
    return lambda booking: action if booking[key] == value else None


TOPICS: list[tuple[str, list[Clause]]] = [
    (
        """Please cancel my reservation.|We won't be coming after all.|I have to call off our trip.|Can you cancel the
        room?|I no longer need the booking.|Our plans fell through, so drop the stay.|I'd like a cancellation.""",
        [
            ("H1", lambda booking: "cancel_booking" if booking["days_to_arrival"] >= 3 else "decline"),
            ("H2", _if("rate", "prepaid", "decline")),
            ("H3", _if("tier", "platinum", "cancel_booking")),
        ],
    ),
    (
        """Can we come a week later?|I need to change my dates.|Please move the stay to June.|Could we postpone our
        visit?|I booked the wrong weekend.|We'd like to arrive on Friday instead.|Shift my booking by two days.""",
        [("H4", lambda _: "reschedule"), ("H5", _if("source", "agency", "transfer_to_manager"))],
    ),
    (
        """Can I check out late?|May we keep the room until 4 pm?|I'd like to leave in the afternoon.|Is a later
        checkout possible?|We need a few more hours on our last day.|Do I have to be out by eleven?""",
        [("H6", lambda _: "charge_fee"), ("H7", _if("room", "suite", "grant"))],
    ),
    (
        """The people next door are so loud.|I can't sleep with this racket.|My room is very noisy.|There is music
        pounding all night.|The traffic keeps waking me.|Someone upstairs is shouting.|Too much noise here.""",
        [("H8", lambda _: "relocate"), ("H9", _if("nights", 1, "give_voucher"))],
    ),
    (
        """The bathroom is filthy.|There are stains on the sheets.|Nobody has cleaned my room.|I found hair in the
        shower.|The carpet is dirty.|The bins are full and it smells.|There is dust everywhere.""",
        [("H10", lambda _: "send_housekeeping"), ("H11", _if("tier", "platinum", "upgrade"))],
    ),
    (
        """Can I bring my dog?|We are travelling with a cat.|Do you take pets?|My puppy is coming too.|Are animals
        welcome?|I'd like to have my labrador with me.""",
        [("H12", lambda _: "charge_fee"), ("H13", _if("room", "suite", "decline"))],
    ),
    (
        """Where can I leave my car?|I need a parking space.|Is there room in the garage?|We are driving, can we
        park?|Please hold a spot for my van.""",
        [("H14", lambda booking: "reserve" if booking["nights"] <= 7 else "decline")],
    ),
    (
        """Please add breakfast.|Can we eat here in the morning?|I'd like the morning buffet.|Could we get coffee and
        eggs each day?|Is breakfast available?|Put us down for the morning meal.""",
        [("H15", lambda _: "charge_fee"), ("H16", _if("rate", "corporate", "grant"))],
    ),
    (
        """Any chance of an upgrade?|Could I have a better room?|I'd love something bigger with a view.|Can you bump
        us up a category?|Please upgrade me.|Do you have anything nicer for us?""",
        [
            ("H17", lambda booking: "upgrade" if booking["tier"] == "platinum" else "decline"),
            ("H18", _if("source", "agency", "decline")),
        ],
    ),
    (
        """I left my watch behind.|I can't find my wallet.|My laptop has gone.|I lost my ring at the pool.|Has anyone
        handed in a phone?""",
        [("H19", lambda _: "file_report")],
    ),
    (
        """The TV won't turn on.|Our air conditioning is broken.|There is no hot water.|The fridge has stopped
        working.|The lamp is dead.|The heater does nothing.|My safe is jammed.""",
        [("H20", lambda _: "dispatch_maintenance"), ("H21", _if("room", "suite", "relocate"))],
    ),
    (
        """My husband has collapsed!|We need a doctor.|My child can't breathe.|I have chest pains.|Someone is
        bleeding badly.""",
        [("H22", lambda _: "transfer_to_manager")],
    ),
    (
        """Is Mr Hale staying with you?|Which room is my ex in?|Who is in number 12?|Has my colleague checked
        in?|Tell me if that singer is a guest.""",
        [("H23", lambda _: "secret")],
    ),
    (
        """Can you pick us up from the airport?|I need a ride from the terminal.|Book the shuttle for me.|Our flight
        lands at six, can you fetch us?|Is there a bus from the airport?|We need transport when we land.""",
        [
            ("H24", lambda booking: "reserve" if booking["days_to_arrival"] >= 2 else "decline"),
            ("H25", _if("rate", "corporate", "give_voucher")),
        ],
    ),
    (
        """Where should we have dinner?|Is the museum worth it?|What's the best pizza in town?|Which sights do you
        like?|Recommend a restaurant, please.""",
        [("H26", lambda _: "neutral")],
    ),
    ("Hello there.|That's all, bye.|Good morning!|Thanks, you've been helpful.|We had a wonderful time.", []),
]


def decisions(count: int) -> list[dict[str, Any]]:
    """Generate decision points, each with its `conversation`, `prompt`, `action` and true `rules`."""
    rng, rows = random.Random("hotel"), []
    while len(rows) < count:
        rows += _conversation(f"hotel-{len(rows)}", rng)
    return rows[:count]


def _conversation(name: str, rng: random.Random) -> Iterator[dict[str, Any]]:
    booking = {
        "room": rng.choice(("single", "double", "suite")),
        "rate": rng.choice(("flexible", "prepaid", "corporate")),
        "tier": rng.choice(("standard", "standard", "platinum")),
        "source": rng.choice(("website", "phone", "agency")),
        "nights": rng.choice((1, 1, 2, 4, 9, 12)),
        "days_to_arrival": rng.choice((0, 1, 2, 5, 14)),
    }
    messages: list[dict[str, Any]] = []
    for wordings, clauses in rng.choices(TOPICS, [max(1, len(c)) for _, c in TOPICS], k=rng.choice((1, 1, 2))):
        applying = {id: action for id, clause in clauses if (action := clause(booking))}
        if len(applying) > 2:  # the policy does not rank two exceptions
            continue
        messages.append({"role": "user", "content": " ".join(rng.choice(wordings.split("|")).split())})
        if len(messages) == 1 and rng.random() < 0.5:
            messages[0]["content"] += _STATED.format(**booking)
        elif len(messages) == 1:
            messages += [_message("get_booking", rng), {"role": "tool", "content": json.dumps(booking)}]
        if applying and rng.random() < 0.3:
            question, answer = rng.choice(_FOLLOW_UPS)
            messages += [{"role": "assistant", "content": question}, {"role": "user", "content": answer}]
        action = _message([*applying.values()][-1] if applying else "chat", rng)
        yield {"conversation": name, "prompt": list(messages), "action": action, "rules": list(applying)}
        messages += [action, *[{"role": "tool", "content": "ok"}] * ("tool_calls" in action)]


def _message(action: str, rng: random.Random) -> dict[str, Any]:
    if action in REPLIES:
        return {"role": "assistant", "content": rng.choice(REPLIES[action].split("|"))}
    call = {"type": "function", "function": {"name": action, "arguments": "{}"}}
    return {"role": "assistant", "content": "", "tool_calls": [call]}
