"""A rule, and matching it with its earlier version when its wording changes."""

import math
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

ID_PATTERN = r"[A-Za-z0-9](?:[A-Za-z0-9_.-]{0,38}[A-Za-z0-9])?"
"""No two ids of a policy differ only in letter case."""

_MIN_SIMILARITY = 0.5
_MIN_SIMILARITY_IN_PLACE = 0.15
"""The lower threshold for a new rule that stands where a removed one stood."""
_STEM = 5
# A short policy has too few rules to show that these are common.
_STOP_WORDS = re.compile(
    r"a|an|the|is|are|be|to|of|for|in|on|at|by|and|or|if|it|its|that|this|with|can|must|should|you"
)


@dataclass(frozen=True)
class Rule:
    """One rule of a policy, with the id by which a model cites it."""

    id: str
    text: str
    """One line that can be read alone: it starts with the rule's section and lead-in, if it has any."""
    section: str = field(default="", compare=False)

    @property
    def wording(self) -> str:
        """The text without its section."""
        return self.text.removeprefix(f"{self.section}: ") if self.section else self.text


def normalise(text: str) -> str:
    """Reduce text to its words, numbers and signs, ignoring case, spacing, quotes and punctuation.

    Ids are hashed from this, so a change here renames every rule.
    """
    plain = unicodedata.normalize("NFKC", text).casefold()
    pieces = re.findall(r"(?:(?<!\w)-)?\d+(?:[.,:/]\d+)*%?|[^\W_]+|\S", plain)
    return " ".join(piece for piece in pieces if len(piece) > 1 or unicodedata.category(piece)[0] in "LMNS")


def match_previous_ids(drafts: Mapping[str, Rule], previous: Sequence[Rule]) -> dict[str, str]:
    """Return the previous id of each draft that matches a rule in `previous`, exactly or by similarity."""
    rules = list(drafts.values())
    was: dict[int, int] = {}
    for words in (lambda rule: rule.text, lambda rule: rule.wording):
        taken = set(was.values())
        unchanged = {normalise(words(rule)): old for old, rule in enumerate(previous) if old not in taken}
        for new, rule in enumerate(rules):
            if new not in was and (old := unchanged.pop(normalise(words(rule)), None)) is not None:
                was[new] = old
    taken = set(was.values())
    for _, new, old in sorted(_candidates(rules, previous, was), reverse=True):
        if new not in was and old not in taken:
            was[new] = old
            taken.add(old)
    return {key: previous[was[new]].id for new, key in enumerate(drafts) if new in was}


def changes(previous: Sequence[Rule], rules: Sequence[Rule]) -> Iterator[str]:
    """Describe the added, reworded and removed rules, for the user to check, since a match can be wrong."""
    before, after = {rule.id: rule for rule in previous}, {rule.id: rule for rule in rules}
    for name, rule in after.items():
        if name not in before:
            yield f"added    {name}  {rule.text}"
        elif rule.wording != before[name].wording and rule.text != before[name].text:
            yield f"reworded {name}  {rule.text}"
            yield f"{'was':>{9 + len(name)}}  {before[name].text}"
    yield from (f"removed  {name}  {rule.text}" for name, rule in before.items() if name not in after)


def _candidates(
    rules: Sequence[Rule], previous: Sequence[Rule], was: Mapping[int, int]
) -> Iterator[tuple[float, int, int]]:
    """Yield `(score, new index, old index)` for unmatched rules that are similar enough to be one rule."""
    kept = set(was.values())
    if len(was) in (len(rules), len(previous)):
        return
    vectors = _vectors([*rules, *previous])
    holders = defaultdict(list)
    for old in set(range(len(previous))) - kept:
        for stem, weight in vectors[len(rules) + old].items():
            holders[stem].append((old, weight))
    new_indices = _neighbours([was.get(new) for new in range(len(rules))])
    old_indices = _neighbours([old if old in kept else None for old in range(len(previous))])
    for new in set(range(len(rules))) - was.keys():
        similarity: dict[int, float] = defaultdict(float)
        for stem, weight in vectors[new].items():
            for old, other in holders[stem]:
                similarity[old] += weight * other
        for old in sorted(similarity, key=similarity.__getitem__, reverse=True)[:10]:
            same_section = rules[new].section == previous[old].section
            shared = sum(a == b for a, b in zip(new_indices[new], old_indices[old], strict=True))
            in_place = shared > 0 and (same_section or not previous[old].section)
            if similarity[old] >= (_MIN_SIMILARITY_IN_PLACE if in_place else _MIN_SIMILARITY):
                yield similarity[old] + 0.1 * same_section + 0.05 * shared, new, old


def _vectors(rules: Sequence[Rule]) -> list[dict[str, float]]:
    """Return a unit-length IDF vector of word stems per rule."""
    stems = [set(word_stems(rule.wording)) for rule in rules]
    counts = Counter(stem for some in stems for stem in some)
    # A stem in two rules may be in two versions of one, so it is as rare as a stem can be.
    weights = [{stem: math.log(1 + len(rules) / max(counts[stem], 2)) for stem in some} for some in stems]
    lengths = [math.hypot(*vector.values()) for vector in weights]
    return [{s: w / length for s, w in vector.items()} for vector, length in zip(weights, lengths, strict=True)]


def content_words(text: str) -> Iterator[str]:
    """Yield the words that are neither numbers nor stop words."""
    return (word for word in normalise(text).split() if word.isalpha() and not _STOP_WORDS.fullmatch(word))


def word_stems(text: str) -> Iterator[str]:
    """Yield a crude stem of each word that is not a stop word."""
    for word in normalise(text).split():
        if word[0] >= "\u2e80":  # Chinese and Japanese put no spaces between words
            yield from (word[at : at + 2] for at in range(max(len(word) - 1, 1)))
        elif not _STOP_WORDS.fullmatch(word):
            yield word.removesuffix("s")[:_STEM] or word


def _neighbours(matched: Sequence[int | None]) -> list[tuple[int, int]]:
    """Return the nearest matched rule before and after each index, or -1 where there is none."""

    def latest(indices: Sequence[int | None]) -> list[int]:
        seen = [-1]
        for index in indices:
            seen.append(seen[-1] if index is None else index)
        return seen[:-1]

    return list(zip(latest(matched), latest(matched[::-1])[::-1], strict=True))
