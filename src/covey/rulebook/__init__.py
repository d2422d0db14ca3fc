"""A policy document as rules that stand alone, each with an id that survives edits elsewhere in the document."""

from covey.rulebook.files import read_rules, rules_as_jsonl
from covey.rulebook.rule import ID_PATTERN, Rule

__all__ = ["ID_PATTERN", "Rule", "read_rules", "rules_as_jsonl"]
