"""Reading a policy document or a rules file, and writing a rules file."""

import json
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from covey.errors import InputError
from covey.rulebook.clauses import Clause, clauses_of
from covey.rulebook.ids import numbered
from covey.rulebook.outline import outline
from covey.rulebook.rule import ID_PATTERN, Rule
from covey.textfile import read_text

MAX_CHARACTERS = 1_000_000
MAX_LINES = 30_000
MAX_RULES = 2000
MAX_RULE_CHARACTERS = 10_000
_NOT_TEXT = (".pdf", ".doc", ".docx", ".odt", ".rtf", ".html", ".htm", ".csv", ".tsv", ".xlsx")


def read_rules(path: str | os.PathLike[str], previous: Sequence[Rule] = ()) -> tuple[Rule, ...]:
    """The rules of a Markdown or plain-text policy, or of a rules file, whose ids are taken as they are.

    A rule of a policy that is a rewording of one in `previous` keeps that one's id.
    """
    path = os.path.expanduser(path)
    suffix = os.path.splitext(path.lower().removesuffix(".gz"))[1]
    if suffix in _NOT_TEXT:
        raise InputError(f"{path}: cannot read {suffix} files; save the policy as Markdown or plain text")
    text = read_text(path)
    for size, limit, unit in ((len(text), MAX_CHARACTERS, "characters"), (text.count("\n"), MAX_LINES, "lines")):
        if size > limit:
            raise InputError(f"{path}: has more than {limit:,} {unit}, the limit for a policy")
    if suffix in (".jsonl", ".json", ".ndjson") or re.match(r'[\s[]*\{\s*"', text):
        rules = _listed_rules(text, path)
    else:
        for number, line in enumerate(text.split("\n"), 1):  # before the parser spends seconds on a huge one
            _check_size(line, 0, f"{path}:{number}")
        clauses: list[Clause] = []
        for clause in clauses_of(outline(text, path)):
            _check_size(f"{clause.section}{clause.lead_in}{clause.words}", len(clauses), f"{path}:{clause.line}")
            clauses.append(clause)
        rules = numbered(clauses, previous, path)
    if not rules:
        raise InputError(f"{path}: holds no rules")
    return rules


def rules_as_jsonl(rules: Iterable[Rule]) -> str:
    rows = ({"id": r.id, "text": r.text} | ({"section": r.section} if r.section else {}) for r in rules)
    lines = (json.dumps(row, ensure_ascii=False) for row in rows)
    # People edit this file, so letters stay as they are. What a terminal would act on is escaped.
    return "".join("".join(c if c.isprintable() else json.dumps(c)[1:-1] for c in line) + "\n" for line in lines)


def _check_size(text: str, earlier: int, place: str) -> None:
    if len(text) > MAX_RULE_CHARACTERS:
        raise InputError(f"{place}: the rule has more than {MAX_RULE_CHARACTERS:,} characters, the limit; split it")
    if earlier >= MAX_RULES:
        raise InputError(f"{place}: is past {MAX_RULES:,} rules, the limit for a policy")


def _listed_rules(text: str, path: str) -> tuple[Rule, ...]:
    rules: list[Rule] = []
    lines: dict[str, int] = {}
    for line, row in _json_values(text, path):
        rule = _rule(row, f"{path}:{line}")
        _check_size(rule.text, len(rules), f"{path}:{line}")
        if rule.id.lower() in lines:
            raise InputError(f"{path}:{line}: the id {rule.id} is taken on line {lines[rule.id.lower()]}")
        lines[rule.id.lower()] = line
        rules.append(rule)
    return tuple(rules)


def _json_values(text: str, path: str) -> Iterator[tuple[int, Any]]:
    """Each with its line, whether they are a line each, indented, or in a list."""
    decoder, between = json.JSONDecoder(), re.compile(r"[\s,\[\]]*")
    end = open_lists = 0
    while gap := between.match(text, end):
        start, line = gap.end(), text.count("\n", 0, gap.end()) + 1
        open_lists += gap[0].count("[") - gap[0].count("]")
        if open_lists < 0:
            raise InputError(f"{path}:{line}: invalid JSON: a list ends that never began, so rules may be missing")
        if start == len(text):
            if open_lists:
                raise InputError(f"{path}:{line}: invalid JSON: the list has no closing ], so the file may be cut off")
            return
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            near = text[max(error.pos - 20, start) : error.pos + 20]
            raise InputError(f"{path}:{line}: invalid JSON: {error.msg.removesuffix(' at')}, near {near!r}") from None
        except (ValueError, RecursionError):
            raise InputError(f"{path}:{line}: is nested too deep, or holds a number with too many digits") from None
        yield line, value


def _rule(row: Any, place: str) -> Rule:
    cells = {key.strip().lower(): value for key, value in row.items()} if isinstance(row, dict) else {}
    name, text, section = cells.get("id"), cells.get("text"), cells.get("section")
    if type(name) not in (str, int) or not isinstance(text, str) or not text.strip():
        raise InputError(f'{place}: a rule needs an id and a text, as in {{"id": "R1", "text": "Be polite."}}')
    name = str(name).strip()
    if not re.fullmatch(ID_PATTERN, name):
        raise InputError(f"{place}: the id {name[:50]!r} should be up to 40 letters and digits, with . _ or - between")
    if re.search("[\ud800-\udfff]", text):
        raise InputError(f"{place}: the text holds half of a character")
    return Rule(name, " ".join(text.split()), " ".join(section.split()) if isinstance(section, str) else "")
