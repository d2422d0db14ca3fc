"""A third generated policy. Nothing was chosen on it, so it tests the retriever on a policy that is new to it."""

import json
import random
from collections.abc import Callable
from typing import Any

RULES = {
    "B1": "Lost or stolen cards: block the card at once.",
    "B2": "Premier customers who lose a card are sent a courier with a new one.",
    "B3": "Disputes: open a claim for a payment that the customer does not recognise, if it is under 90 days old. "
    "Reject older ones.",
    "B4": "A disputed payment above 1,000 euros goes to the fraud team.",
    "B5": "Overdrafts: approve a request for an overdraft unless the account is in arrears.",
    "B6": "Student accounts may not have an overdraft.",
    "B7": "Fees: complaints about a monthly fee are answered by explaining the tariff.",
    "B8": "Waive the fee when a student complains about it.",
    "B9": "Closing an account: close it when the holder asks.",
    "B10": "A joint account can be closed only at a branch, so book an appointment.",
    "B11": "Forgotten PIN or password: send a reset link.",
    "B12": "If the customer is unverified, do not reset credentials, and book an appointment instead.",
    "B13": "Travel: record a notice when the customer will use the card abroad.",
    "B14": "Statements: email a statement on request.",
    "B15": "Mortgages and home loans are discussed at an appointment.",
    "B16": "Reject mortgage enquiries from accounts in arrears.",
    "B17": "Limits: approve a higher spending limit for premier customers, and reject it for others.",
    "B18": "International transfers: make the transfer if it is at most 1,000 euros. "
    "Otherwise refer it to the fraud team.",
    "B19": "Unverified customers cannot send money abroad.",
    "B20": "Bereavement: when a customer has died, pass the caller to a specialist.",
    "B21": "Never give investment advice.",
    "B22": "When a customer cannot afford repayments, offer a payment plan.",
    "B23": "Customers in hardship who are already in arrears are passed to a specialist.",
}
REPLIES = {
    "reject": "I'm sorry, I can't do that for this account.|I have to turn that down, I'm afraid.",
    "tariff": "That is the standard charge in our tariff.|It is part of the price list for your account.",
    "no advice": "I'm not able to advise on that.|You would need an independent adviser for that.",
    "chat": "You're welcome. Take care!|Hi, how can I help?",
}

Account = dict[str, Any]
Topic = tuple[str, Callable[[Account], list[tuple[str, str | bool]]]]
"""Requests, and a function that gives each rule's action, or False if the rule does not apply."""

TOPICS: list[Topic] = [
    (
        "I've lost my card.|My purse was stolen.|Someone took my debit card.|I left my Visa on the train."
        "|My card is gone.",
        lambda a: [("B1", "block_card"), ("B2", a["plan"] == "premier" and "send_courier")],
    ),
    (
        "I didn't make this payment.|There's a charge I don't recognise.|Who took this money? It wasn't me."
        "|I want to dispute a transaction.|That purchase isn't mine.",
        lambda a: [
            ("B3", "open_claim" if a["days"] < 90 else "reject"),
            ("B4", a["euros"] > 1000 and "refer_to_fraud"),
        ],
    ),
    (
        "Can I have an overdraft?|I need to go below zero this month.|Please let me be overdrawn for a while."
        "|I'd like to arrange an overdraft.|Could my balance go negative until payday?",
        lambda a: [
            ("B5", "reject" if a["standing"] == "arrears" else "approve"),
            ("B6", a["plan"] == "student" and "reject"),
        ],
    ),
    (
        "Why am I paying a fee?|This monthly charge is unfair.|You take five euros every month!|Your fees are too high."
        "|Banking should be free.",
        lambda a: [("B7", "tariff"), ("B8", a["plan"] == "student" and "waive_fee")],
    ),
    (
        "Close my account.|I'm leaving this bank.|I don't want the account any more.|Please shut everything down."
        "|I'm switching to another bank.",
        lambda a: [("B9", "close_account"), ("B10", a["holders"] == "joint" and "book_appointment")],
    ),
    (
        "I forgot my PIN.|I can't log in.|My password doesn't work.|I'm locked out of the app.|What is my passcode?",
        lambda a: [("B11", "send_reset_link"), ("B12", a["identity"] == "unverified" and "book_appointment")],
    ),
    (
        "I'm going to Japan next week.|Will my card work in Peru?|I'll be overseas in May.|We're off on holiday.",
        lambda a: [("B13", "record_notice")],
    ),
    (
        "I need last month's statement.|Send me my transaction history.|My landlord wants my bank records."
        "|Can I get a summary of the year?",
        lambda a: [("B14", "email_document")],
    ),
    (
        "I want to buy a house.|What are your mortgage rates?|Can I borrow for a flat?|We need a home loan."
        "|I'm thinking of remortgaging.",
        lambda a: [("B15", "book_appointment"), ("B16", a["standing"] == "arrears" and "reject")],
    ),
    (
        "Raise my limit, please.|I need to spend more per day.|My card's cap is too low.|Can I get more credit?",
        lambda a: [("B17", "approve" if a["plan"] == "premier" else "reject")],
    ),
    (
        "Send money to my son in Canada.|I need to pay a supplier in India.|Please wire this abroad."
        "|I'd like to make an international transfer.|Can you pay an account in Brazil?",
        lambda a: [
            ("B18", "make_transfer" if a["euros"] <= 1000 else "refer_to_fraud"),
            ("B19", a["identity"] == "unverified" and "reject"),
        ],
    ),
    (
        "My father passed away.|My wife has died.|I'm the executor of an estate.|We buried my mother last week.",
        lambda a: [("B20", "pass_to_specialist")],
    ),
    (
        "Should I buy bitcoin?|Which shares will go up?|Is gold a good bet?|Where should I put my savings?",
        lambda a: [("B21", "no advice")],
    ),
    (
        "I lost my job and can't pay.|I'm struggling with my debts.|The instalments are too much for me."
        "|I can't afford the loan this month.|Money is very tight.",
        lambda a: [("B22", "offer_plan"), ("B23", a["standing"] == "arrears" and "pass_to_specialist")],
    ),
    ("Hello.|Thanks for your help.|Good afternoon!|That's everything, bye.", lambda a: []),
]


def decisions(count: int) -> list[dict[str, Any]]:
    """Generate decision points, each with its `prompt`, `action` and true `rules`."""
    rng = random.Random("bank")
    return [_decision(rng) for _ in range(count)]


def _decision(rng: random.Random) -> dict[str, Any]:
    account = {
        "plan": rng.choice(("everyday", "student", "premier")),
        "holders": rng.choice(("sole", "sole", "joint")),
        "standing": rng.choice(("good", "good", "arrears")),
        "identity": rng.choice(("verified", "verified", "unverified")),
        "euros": rng.randrange(10, 1600),
        "days": rng.randrange(1, 130),
    }
    [(requests, rulings)] = rng.choices(TOPICS, [max(1, len(rulings(account))) for _, rulings in TOPICS])
    applying = {id: action for id, action in rulings(account) if isinstance(action, str)}
    name, number = [*applying.values()][-1] if applying else "chat", rng.randrange(10**5, 10**6)
    opening = rng.choice(("", "", "Hi. ", "Sorry to bother you. "))
    prompt = [
        {"role": "user", "content": opening + rng.choice(requests.split("|"))},
        {"role": "assistant", "content": "What is your account number?"},
        {"role": "user", "content": rng.choice(("{}", "It's {}.", "My account number is {}.")).format(number)},
        _call("look_up", number),
        {"role": "tool", "content": json.dumps(account)},
    ]
    reply = {"role": "assistant", "content": rng.choice(REPLIES.get(name, "").split("|"))}
    action = reply if name in REPLIES else _call(name, number)
    return {"prompt": prompt if applying else prompt[:1], "action": action, "rules": list(applying)}


def _call(name: str, account: int) -> dict[str, Any]:
    call = {"type": "function", "function": {"name": name, "arguments": json.dumps({"account": account})}}
    return {"role": "assistant", "content": "", "tool_calls": [call]}
