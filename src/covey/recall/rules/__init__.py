"""Reading a policy document or a rules file as rules that stand alone, each with a stable id."""

import hashlib
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from covey.errors import InputError
from covey.recall.rules.document import Clause, extract_clauses, outline
from covey.recall.rules.rule import ID_PATTERN, Rule, match_previous_ids
from covey.run.files import write_text
from covey.utils.text import read_text

_CONSONANTS = "bcdfghjklmnpqrstvwxz"  # no vowels, so that no id spells a word

MAX_CHARACTERS = 1_000_000
MAX_LINES = 30_000
MAX_RULES = 2000
MAX_RULE_CHARACTERS = 10_000
_RULES_SUFFIXES = (".jsonl", ".json", ".ndjson")
_NOT_TEXT = (".pdf", ".doc", ".docx", ".odt", ".rtf", ".html", ".htm", ".csv", ".tsv", ".xlsx")


def read_rules(path: str | os.PathLike[str], previous: Sequence[Rule] = ()) -> tuple[Rule, ...]:
    """Read the rules of a Markdown or plain-text policy, or of a rules file, whose ids are kept.

    A rule in a policy that rewords one in `previous` keeps that rule's id.
    """
    path = os.path.expanduser(path)
    suffix = os.path.splitext(path.lower().removesuffix(".gz"))[1]
    if suffix in _NOT_TEXT:
        raise InputError(f"{path}: cannot read {suffix} files; save the policy as Markdown or plain text")
    text = read_text(path)
    for size, limit, unit in ((len(text), MAX_CHARACTERS, "characters"), (text.count("\n"), MAX_LINES, "lines")):
        if size > limit:
            raise InputError(f"{path}: has more than {limit:,} {unit}, the limit for a policy")
    if is_rules_file(path, text):
        rules = _read_rules_file(text, path)
    else:
        for number, line in enumerate(text.split("\n"), 1):  # before the parser spends seconds on a huge one
            _check_size(line, 0, f"{path}:{number}")
        clauses: list[Clause] = []
        for clause in extract_clauses(outline(text, path)):
            _check_size(f"{clause.section}{clause.lead_in}{clause.words}", len(clauses), f"{path}:{clause.line}")
            clauses.append(clause)
        rules = _assign_ids(clauses, previous, path)
    if not rules:
        raise InputError(f"{path}: holds no rules")
    return rules


def is_rules_file(path: str, text: str) -> bool:
    """Whether a file lists rules as JSON, as opposed to being a policy document."""
    return path.lower().removesuffix(".gz").endswith(_RULES_SUFFIXES) or bool(re.match(r'[\s[]*\{\s*"', text))


def read_previous_rules(path: Path) -> tuple[Rule, ...]:
    """Read the rules whose ids are to be kept, and refuse a file that a shell redirection has emptied."""
    path = path.expanduser()
    if path.is_file() and not path.stat().st_size:
        raise InputError(
            f"--previous: {path} is empty. A shell empties the file after `>` before the command starts; "
            f"restore it, for example from a prepared folder's rules.jsonl, and use --out {path} instead"
        )
    return read_rules(path)


def write_rules(rules: Iterable[Rule], path: Path, replaces: Path | None = None) -> None:
    """Write a rules file atomically. The only existing file that it may overwrite is the rules file `replaces`."""
    path = path.expanduser().resolve()
    if path.suffix.lower() not in _RULES_SUFFIXES:
        raise InputError(f"--out: {path} should end in .jsonl")
    if path.exists() and not (replaces and path.samefile(replaces.expanduser())):
        raise InputError(f"--out: {path} already exists; to update it, pass it as --previous too")
    path.parent.mkdir(parents=True, exist_ok=True)
    write_text(path, rules_as_jsonl(rules))


def rules_as_jsonl(rules: Iterable[Rule]) -> str:
    """Return the text of a rules file."""
    rows = ({"id": r.id, "text": r.text} | ({"section": r.section} if r.section else {}) for r in rules)
    lines = (json.dumps(row, ensure_ascii=False) for row in rows)
    # People edit this file, so letters stay as they are. What a terminal would act on is escaped.
    return "".join("".join(c if c.isprintable() else json.dumps(c)[1:-1] for c in line) + "\n" for line in lines)


def _assign_ids(clauses: Iterable[Clause], previous: Sequence[Rule], path: str) -> tuple[Rule, ...]:
    """Turn clauses into rules. Each gets the id that the document pins, its previous id, or a hash of its words."""
    copies: dict[str, list[Clause]] = {}
    for clause in clauses:
        same = copies.setdefault(f"[{clause.pinned_id.lower()}]" if clause.pinned_id else clause.identity, [])
        if same and clause.identity != same[0].identity:
            raise InputError(f"{path}:{clause.line}: the id {clause.pinned_id} is already used on line {same[0].line}")
        same.append(clause)
    drafts = {identity: _merge_duplicates(same) for identity, same in copies.items()}
    ids = {identity: draft.id for identity, draft in drafts.items() if draft.id}
    pinned = {name.lower() for name in ids.values()}
    unpinned = {identity: draft for identity, draft in drafts.items() if not draft.id}
    ids |= match_previous_ids(unpinned, [rule for rule in previous if rule.id.lower() not in pinned])
    # The id of a rule that has gone is not given to another: labels may still cite it.
    ids |= _new_ids(drafts.keys() - ids.keys(), pinned | {rule.id.lower() for rule in previous})
    return tuple(Rule(ids[identity], draft.text, draft.section) for identity, draft in drafts.items())


def _merge_duplicates(copies: Sequence[Clause]) -> Rule:
    """Merge clauses with the same words into one rule that names all their sections."""
    first = copies[0]
    if len({clause.lead_in for clause in copies}) == 1:
        headings, wording = [clause.section for clause in copies], f"{first.lead_in} {first.words}".strip()
    else:
        headings = [" > ".join(filter(None, (clause.section, clause.lead_in.rstrip(":.")))) for clause in copies]
        wording = first.words
    section = " / ".join(dict.fromkeys(headings)) if all(headings) else ""
    text = f"{section}: {wording}" if section else wording
    return Rule(first.pinned_id or "", " ".join(text.split()), section)


def _new_ids(identities: Iterable[str], taken: set[str]) -> Mapping[str, str]:
    """Hash each identity to three letters and three digits (8 million ids), adding digits on a collision."""
    ids = {}
    for identity in sorted(identities):
        digest = hashlib.sha256(identity.encode()).digest()
        letters = "".join(_CONSONANTS[int.from_bytes(digest[at : at + 2]) % len(_CONSONANTS)] for at in (0, 2, 4))
        digits = str(int.from_bytes(digest[6:]))[::-1]
        ids[identity] = next(name for size in range(3, 36) if (name := letters + digits[:size]) not in taken)
        taken.add(ids[identity])
    return ids


def _check_size(text: str, earlier: int, where: str) -> None:
    if len(text) > MAX_RULE_CHARACTERS:
        raise InputError(f"{where}: the rule has more than {MAX_RULE_CHARACTERS:,} characters, the limit; split it")
    if earlier >= MAX_RULES:
        raise InputError(f"{where}: the policy has more than {MAX_RULES:,} rules, which is the limit")


def _read_rules_file(text: str, path: str) -> tuple[Rule, ...]:
    rules: list[Rule] = []
    lines: dict[str, int] = {}
    for line, row in _json_values(text, path):
        rule = _rule(row, f"{path}:{line}")
        _check_size(rule.text, len(rules), f"{path}:{line}")
        if rule.id.lower() in lines:
            raise InputError(f"{path}:{line}: the id {rule.id} is already used on line {lines[rule.id.lower()]}")
        lines[rule.id.lower()] = line
        rules.append(rule)
    return tuple(rules)


def _json_values(text: str, path: str) -> Iterator[tuple[int, Any]]:
    """Yield each JSON value with its line number, from JSON lines, indented objects or a list."""
    decoder, between = json.JSONDecoder(), re.compile(r"[\s,\[\]]*")
    end = open_lists = 0
    while gap := between.match(text, end):
        start, line = gap.end(), text.count("\n", 0, gap.end()) + 1
        open_lists += gap[0].count("[") - gap[0].count("]")
        if open_lists < 0:
            raise InputError(f"{path}:{line}: invalid JSON: a closing ] has no opening [, so rules may be missing")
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
            raise InputError(f"{path}:{line}: is nested too deep, or contains a number with too many digits") from None
        yield line, value


def _rule(row: Any, where: str) -> Rule:
    cells = {key.strip().lower(): value for key, value in row.items()} if isinstance(row, dict) else {}
    name, text, section = cells.get("id"), cells.get("text"), cells.get("section")
    if type(name) not in (str, int) or not isinstance(text, str) or not text.strip():
        raise InputError(f'{where}: a rule needs an id and a text, as in {{"id": "R1", "text": "Be polite."}}')
    name = str(name).strip()
    if not re.fullmatch(ID_PATTERN, name):
        raise InputError(f"{where}: the id {name[:50]!r} should be up to 40 letters and digits, with . _ or - between")
    if re.search("[\ud800-\udfff]", text):
        raise InputError(f"{where}: the text contains invalid Unicode (a lone surrogate); remove it")
    return Rule(name, " ".join(text.split()), " ".join(section.split()) if isinstance(section, str) else "")


__all__ = ["ID_PATTERN", "Rule", "is_rules_file", "read_previous_rules", "read_rules", "rules_as_jsonl", "write_rules"]
