"""What customers say. Of each topic's wordings, the last three are for testing and the two before for validation."""

from covey.tasks.base import Split

_SHARES: dict[Split, slice] = {"train": slice(0, -5), "validation": slice(-5, -3), "test": slice(-3, None)}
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
    """Each has `{}` for an item."""
    return [wording.strip() for wording in _WORDINGS[topic].split("|")][_SHARES[split]]


def items(split: Split) -> list[str]:
    return _ITEMS[split].split()
