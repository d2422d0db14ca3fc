"""A rule, and when two wordings are the same."""

import re
import unicodedata
from dataclasses import dataclass, field

ID_PATTERN = r"[A-Za-z0-9](?:[A-Za-z0-9_.-]{0,38}[A-Za-z0-9])?"
"""No two ids of a policy differ only in letter case."""


@dataclass(frozen=True)
class Rule:
    id: str
    text: str
    """One line that can be read alone: it starts with the rule's section and lead-in, if it has any."""
    section: str = field(default="", compare=False)

    @property
    def wording(self) -> str:
        """The text without its section."""
        return self.text.removeprefix(f"{self.section}: ") if self.section else self.text


def essence(text: str) -> str:
    """The words, numbers and signs of a text, whatever its letter case, spacing, quotes and punctuation.

    Ids are hashed from this, so a change here renames every rule.
    """
    plain = unicodedata.normalize("NFKC", text).casefold()
    pieces = re.findall(r"(?:(?<!\w)-)?\d+(?:[.,:/]\d+)*%?|[^\W_]+|\S", plain)
    return " ".join(piece for piece in pieces if len(piece) > 1 or unicodedata.category(piece)[0] in "LMNS")
