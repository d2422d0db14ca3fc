"""Ids made from a rule's own words, so that they do not depend on its place."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence

from covey.errors import InputError
from covey.rulebook.clauses import Clause
from covey.rulebook.revision import inherited_ids
from covey.rulebook.rule import Rule

_CONSONANTS = "bcdfghjklmnpqrstvwxz"  # no vowels, so that no id spells a word


def numbered(clauses: Iterable[Clause], previous: Sequence[Rule], path: str) -> tuple[Rule, ...]:
    """A rule has the id that the document pins, or else the one that it had before, or else one from its words."""
    copies: dict[str, list[Clause]] = {}
    for clause in clauses:
        same = copies.setdefault(f"[{clause.pinned_id.lower()}]" if clause.pinned_id else clause.identity, [])
        if same and clause.identity != same[0].identity:
            raise InputError(f"{path}:{clause.line}: the id {clause.pinned_id} is taken on line {same[0].line}")
        same.append(clause)
    drafts = {identity: _merged(same) for identity, same in copies.items()}
    ids = {identity: draft.id for identity, draft in drafts.items() if draft.id}
    pinned = {name.lower() for name in ids.values()}
    unpinned = {identity: draft for identity, draft in drafts.items() if not draft.id}
    ids |= inherited_ids(unpinned, [rule for rule in previous if rule.id.lower() not in pinned])
    # The id of a rule that has gone is not given to another: labels may still cite it.
    ids |= _new_ids(drafts.keys() - ids.keys(), pinned | {rule.id.lower() for rule in previous})
    return tuple(Rule(ids[identity], draft.text, draft.section) for identity, draft in drafts.items())


def _merged(copies: Sequence[Clause]) -> Rule:
    """The same words in several places are one rule that names them all. Two ids could only differ by place."""
    first = copies[0]
    if len({clause.lead_in for clause in copies}) == 1:
        places, wording = [clause.section for clause in copies], f"{first.lead_in} {first.words}".strip()
    else:
        places = [" > ".join(filter(None, (clause.section, clause.lead_in.rstrip(":.")))) for clause in copies]
        wording = first.words
    section = " / ".join(dict.fromkeys(places)) if all(places) else ""
    text = f"{section}: {wording}" if section else wording
    return Rule(first.pinned_id or "", " ".join(text.split()), section)


def _new_ids(identities: Iterable[str], taken: set[str]) -> Mapping[str, str]:
    """Three letters and three digits, which is 8 million ids. One that is taken gets further digits."""
    ids = {}
    for identity in sorted(identities):
        digest = hashlib.sha256(identity.encode()).digest()
        letters = "".join(_CONSONANTS[int.from_bytes(digest[at : at + 2]) % len(_CONSONANTS)] for at in (0, 2, 4))
        digits = str(int.from_bytes(digest[6:]))[::-1]
        ids[identity] = next(name for size in range(3, 36) if (name := letters + digits[:size]) not in taken)
        taken.add(ids[identity])
    return ids
