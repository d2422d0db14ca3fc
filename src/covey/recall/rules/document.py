"""Splitting a policy in Markdown or plain text into clauses that can each be read alone."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise, zip_longest

from markdown_it import MarkdownIt
from markdown_it.tree import SyntaxTreeNode

from covey.errors import InputError
from covey.recall.rules.rule import ID_PATTERN, normalise

_FRONT_MATTER = re.compile(r"\s*---[ \t]*\n[a-z_-]+:.*\n(?:[\w-]+:.*\n|[ \t-][ \t].*\n)*---[ \t]*$", re.MULTILINE)
_COMMENT = re.compile(r"<!--.*?(-->|\Z)", re.DOTALL)
_BULLET = re.compile(r"^(\s*)[•◦▪▫‣●○■·–—]\s*")
_CHECKBOX = re.compile(r"^(\s*[-*+] )\[[ xX]\] ")
_LETTERED = re.compile(r"^(\s*)(?:\(?(?:[A-Za-z]|[ivx]{2,4})\)|[a-z]\.)\s+")
_UNIT = (
    r"(?:[%‰°×$€£¥₹₩₽µ](?!\d)|(?:USD|EUR|GBP|JPY|CHF|CAD|AUD|NZD|CNY|RMB|INR|SEK|NOK|DKK|PLN|BRL|MXN|"
    r"[KMGTP]i?B|[KMG](?:bps|bit|Hz|Wh?))\b)"
)
_NUMBER = re.compile(
    rf"(?![\d.]*\d\s+{_UNIT})"
    r"(?:\d{1,3}(?:\.\d{1,3})+[.)]?(?=\s+[^a-z\s])|\d{1,4}[.)]|\(\d{1,3}\)"
    r"|(?i:rule|section|article|§) ?\d{1,4}(?:\.\d{1,3})*[.:)])\s+"
)
_DECIMAL = re.compile(r"\s*(\d{1,3})\.(\d{1,3})\s+(\S+)")
_LEADING_NUMBER = re.compile(r"[\s#*_]*(?:(?i:rule|section|article|§) ?)?(\d{1,3})(?:\.(\d{1,3}))?\b")
_MEASURE = re.compile(
    r"(?:Dollar|Euro|Pound|Cent|Percent|Point|Star|Time|Second|Minute|Hour|Day|Week|Month|Year|Mile|Met(?:er|re)|"
    r"Lit(?:er|re)|Gallon|Kg|Km|Kilo\w*|Mega\w+|Giga\w+|Million|Billion)s?\b"
)
_ITEM = re.compile(r"\s*[-*+]\s")
_MARKED = re.compile(r"\s*(?:[-*+]\s|#{1,6}\s|>|\|)")
_UNDERLINE = re.compile(r"\s*(?:=+|-{2,})\s*$")
_FENCE = re.compile(r"\s*(?:```|~~~)")
_BOLD = re.compile(r"(\*\*|__)([^*_]+)\1")

MAX_DEPTH = 12
_WRAP_WIDTH = 60
_LAYOUT_TAG = re.compile(r"</?(?:b|i|u|p|em|br|div|span|strong|details|summary|sub|sup|ul|ol|li)(?: [^<>]{0,200})?/?>")

_LABEL_WORDS = 4
_PINNED = re.compile(rf"\[(?=[A-Za-z][\w.-]*\d)({ID_PATTERN})\]:?\s+")
# Such a list is one condition or one procedure: an item taken alone would say something false.
_INDIVISIBLE = re.compile(
    r"\b(?:(?:if|when|unless|provided|except)(?: that)?\W*$"
    r"|(?:if|when|unless|provided)\b.{0,300}\bof (?:the following|these)"
    r"|one of (?:the following|these)|(?:these|following) (?:conditions|steps)|in (?:this|the following) order)",
    re.IGNORECASE,
)


@dataclass
class Statement:
    """A paragraph, list item or table row, with the items nested under it."""

    text: str
    line: int
    items: list["Statement"] = field(default_factory=list)
    verbatim: bool = False
    """A code block or a quotation, which completes the statement before it."""


@dataclass(frozen=True)
class Heading:
    text: str
    level: int
    line: int


@dataclass(frozen=True, kw_only=True)
class Clause:
    """A rule that has no id yet."""

    section: str
    lead_in: str
    words: str
    line: int
    pinned_id: str | None
    """An id that the document gives, as in `[R7] Refunds take a week.`"""

    @property
    def identity(self) -> str:
        """The text that the id is hashed from. A full sentence is the same rule wherever it stands."""
        is_sentence = ends_sentence(self.words) and not self.words[0].islower()
        return normalise(self.words if is_sentence else f"{self.lead_in} {self.words}")


def outline(text: str, path: str) -> list[Heading | Statement]:
    """Parse a policy into its headings and statements, in order."""
    # Indentation is layout in a policy, not code, and `<order id>` is a placeholder, not HTML.
    parser = MarkdownIt("commonmark", {"html": False, "maxNesting": 100}).enable(["table", "strikethrough"])
    lines, origins = as_markdown(text)
    tokens = parser.disable(["code", "reference"]).parse("\n".join(lines))
    for token in tokens:
        token.map = token.map and [origins[token.map[0]], origins[token.map[1] - 1] + 1]
        if token.map and token.level > 2 * MAX_DEPTH + 1:  # a list and its item are a level each
            raise InputError(f"{path}:{token.map[0] + 1}: is nested more than {MAX_DEPTH} deep, the limit for a policy")
    try:
        return _blocks(SyntaxTreeNode(tokens))
    except RecursionError:
        raise InputError(f"{path}: has emphasis nested too deep to be read") from None


def extract_clauses(blocks: Sequence[Heading | Statement]) -> Iterator[Clause]:
    """Yield the clauses of an outline, each with its section and lead-in."""
    blocks = blocks[1:] if _starts_with_title(blocks) else blocks
    above: list[Heading] = []
    for block, following in zip_longest(blocks, blocks[1:]):
        if isinstance(block, Heading):
            above = [heading for heading in above if heading.level < block.level]
            if not _is_rule(block, following):
                above += [block] if block.text else []
                continue
            block = Statement(block.text, block.line)
        yield from _clauses(block, " > ".join(heading.text for heading in above), "")


def ends_sentence(text: str) -> bool:
    return text.rstrip("\"')]”’»*_ ").endswith((".", "!", "?", "。", "！", "？", "।", "؟"))


def without_number(text: str) -> str:
    """Strip a clause's leading number, which changes whenever another clause is added."""
    number = _NUMBER.match(text)
    return text[number.end() :] if number else text


def as_markdown(text: str) -> tuple[list[str], list[int]]:
    """Rewrite plain-text headings and lists as Markdown. Returns the lines, and each one's original index."""
    if front := _FRONT_MATTER.match(text):
        text = _blanked(front[0]) + text[front.end() :]
    text = _COMMENT.sub(lambda comment: _blanked(comment[0]) if comment[1] else comment[0], text)
    lines = text.replace("\xa0", " ").replace("\f", "").expandtabs(4).split("\n")
    guesses_titles = not any(re.match(r"#{2,6}\s", line) for line in lines)
    following = _following(lines)
    numbers = {(int(n[1]), int(n[2] or 0)) for n in map(_LEADING_NUMBER.match, lines) if n}
    rewritten: list[str] = []
    origins: list[int] = []
    fenced = False
    for index, line in enumerate(lines):
        fenced ^= bool(_FENCE.match(line))
        before = lines[index - 1] if index else ""
        if fenced or _FENCE.match(line):
            rewritten.append(line)
        elif not (is_amount := _starts_with_amount(line, numbers)) and (
            title := _title(line, before, following[index], guesses_titles)
        ):
            rewritten.append(title)
        else:
            line = line if is_amount else _list_item(line, before)
            # Markdown would run a new paragraph into the finished list item above it.
            if (line[:1].isupper() or line[:1].isdigit()) and ends_sentence(before) and _ITEM.match(rewritten[-1]):
                rewritten.append("")
            rewritten.append(line)
        origins += [index] * (len(rewritten) - len(origins))
    return rewritten, origins


def _starts_with_amount(line: str, numbers: set[tuple[int, int]]) -> bool:
    """Whether a leading `2.5` is an amount: no other clause is numbered next to it, and it does not read as a label."""
    if not (decimal := _DECIMAL.match(line)):
        return False
    section, clause, word = int(decimal[1]), int(decimal[2]), decimal[3]
    if numbers & {(section, clause - 1), (section, clause + 1)}:
        return False
    starts_sentence = re.match(r"[\[(*_\"“]|[^\W\d]", word) and not re.match(r"\w+[A-Z]", word)
    return not (starts_sentence and 0 < clause < 20) or bool(_MEASURE.match(word))


def _blanked(text: str) -> str:
    return "\n" * text.count("\n")


def _following(lines: list[str]) -> list[str]:
    """Return the next non-blank line after each line."""
    following, latest = [], ""
    for line in reversed(lines):
        following.append(latest)
        latest = line if line.strip() else latest
    return following[::-1]


def _title(line: str, before: str, after: str, guess: bool) -> str | None:
    """Return a Markdown heading if the line is short and is bold, in capitals or alone above sentences."""
    bold = _BOLD.fullmatch(line.rstrip())
    text = bold[2] if bold else line.rstrip()
    words = without_number(text).split()
    is_phrase = 0 < len(words) <= 6 and len(text) <= 60 and text[-1].isalnum() and ":" not in " ".join(words)
    if not is_phrase or text[0].isspace() or not after or _UNDERLINE.match(after) or "|" in text:
        return None
    if _MARKED.match(text) or _BULLET.match(text) or words[0][0].islower() or not words[0][0].isalpha():
        return None
    if bold:
        return f"###### {text}"
    if not guess or (before.strip() and not ends_sentence(before)) or after.lstrip()[0].islower():
        return None
    number, next_number = _NUMBER.match(text), _NUMBER.match(after)
    if number and next_number and next_number[0].strip(".) ").count(".") <= number[0].strip(".) ").count("."):
        return None  # an item of a list, followed by the next
    if text.isupper():
        return f"## {text}"
    above_list = next_number or _MARKED.match(after) or _BULLET.match(after) or _LETTERED.match(after)
    above_sentence = ends_sentence(after) or after.rstrip().endswith(":") or len(after) >= 60
    return f"### {text}" if len(words) <= 4 and (above_list or above_sentence) else None


def _list_item(line: str, before: str) -> str:
    line = _CHECKBOX.sub(r"\1", _BULLET.sub(r"\1- ", line))
    line = _LETTERED.sub(r"\1    - ", line)  # lettered items belong to the clause above, indented or not
    text = line.lstrip()
    # A wrapped line may start with the number that ends its sentence.
    continues = len(before) >= 60 and before[-1].isalpha() and not _NUMBER.match(before.lstrip())
    if _NUMBER.match(text) and not continues:
        return f"{line[: len(line) - len(text)]}- {without_number(text)}"
    return line


def _blocks(parent: SyntaxTreeNode) -> list[Heading | Statement]:
    blocks: list[Heading | Statement] = []
    lead: Statement | None = None
    for node in parent.children:
        if node.type == "heading":
            title = without_number(" ".join(_inline(node).split())).rstrip(":")
            blocks.append(Heading(title, int(node.tag[1]), _line(node)))
            lead = None
        elif node.type == "paragraph":
            paragraphs = _paragraphs(node, one=parent.type == "list_item")
            blocks += paragraphs
            lead = paragraphs[-1] if paragraphs else None
        elif lead is not None and (_announces(lead) or node.type == "fence" or parent.type == "list_item"):
            lead.items += _items(node)
            lead = lead if parent.type == "list_item" else None
        else:
            blocks += _items(node)
            lead = None
    return blocks


def _announces(statement: Statement) -> bool:
    return statement.text.endswith((":", "："))


def _items(node: SyntaxTreeNode) -> Iterator[Statement]:
    if node.type == "table":
        yield from _rows(node)
    elif node.type == "fence" and node.content.strip():
        yield Statement(" ".join(node.content.split()), _line(node), verbatim=True)
    elif node.type == "blockquote":
        for statement in _statements(node):
            statement.verbatim = True
            yield statement
    else:
        for item in node.children:
            yield from _joined(_statements(item))


def _statements(node: SyntaxTreeNode) -> list[Statement]:
    return [Statement(f"{b.text}:", _line(node)) if isinstance(b, Heading) else b for b in _blocks(node)]


def _joined(paragraphs: list[Statement]) -> list[Statement]:
    """Join the paragraphs of a list item into one statement, up to the first that has its own list."""
    joined: list[Statement] = []
    for paragraph in paragraphs:
        if joined and not joined[-1].items:
            joined[-1] = Statement(f"{joined[-1].text} {paragraph.text}", joined[-1].line, paragraph.items)
        else:
            joined.append(paragraph)
    return joined


def _rows(table: SyntaxTreeNode) -> Iterator[Statement]:
    header, *rows = [row for part in table.children for row in part.children]
    names = [" ".join(_inline(cell).split()) for cell in header.children]
    for row in rows:
        cells = zip(names, (" ".join(_inline(cell).split()) for cell in row.children), strict=False)
        if text := "; ".join(f"{name}: {value}" if name else value for name, value in cells if value and name != "#"):
            yield Statement(text if ends_sentence(text) else f"{text}.", _line(row))


def _paragraphs(node: SyntaxTreeNode, one: bool) -> list[Statement]:
    """Split a paragraph into a statement per line, unless its lines were wrapped."""
    lines = [" ".join(line.split()) for line in _inline(node).split("\n")]
    wrapped = one or any(not ends_sentence(a) and b[:1].islower() for a, b in pairwise(lines))
    statements: list[Statement] = []
    for index, line in enumerate(lines):
        before = lines[index - 1]
        runs_on = not ends_sentence(before) and (len(before) >= _WRAP_WIDTH or before.endswith((",", ":")))
        if statements and (wrapped or runs_on):
            statements[-1].text += f" {line}"
        elif any(character.isalnum() for character in line):
            statements.append(Statement(line, _line(node) + index))
    return statements


def _inline(node: SyntaxTreeNode) -> str:
    """Return a node's text without markup or struck-out words."""
    text = ""
    for child in node.children:
        if child.type in ("softbreak", "hardbreak"):
            text += "\n"
        elif child.type == "text":
            text += _LAYOUT_TAG.sub(" ", child.content)
        elif child.type == "code_inline":
            text += child.content
        elif child.type == "link":
            words, address = _inline(child), str(child.attrs["href"])
            text += words if address.startswith("#") or words in address else f"{words} ({address})"
        elif child.type == "em" and text[-1:].isalnum():  # 2*price*nights
            text += f"{child.markup}{_inline(child)}{child.markup}"
        elif child.type != "s":
            text += _inline(child)
    return text


def _line(node: SyntaxTreeNode) -> int:
    return node.map[0] + 1 if node.map else 1


def _starts_with_title(blocks: Sequence[Heading | Statement]) -> bool:
    """Whether the first heading is the document's title, which is left out of section names."""
    if not blocks or not isinstance(first := blocks[0], Heading) or ends_sentence(first.text):
        return False
    is_only_top = first.level == 1 and all(block.level > 1 for block in blocks[1:] if isinstance(block, Heading))
    return is_only_top or (len(blocks) > 1 and _heads_nothing(first, blocks[1]))


def _heads_nothing(heading: Heading, following: Heading | Statement | None) -> bool:
    return following is None or (isinstance(following, Heading) and following.level <= heading.level)


def _is_rule(heading: Heading, following: Heading | Statement | None) -> bool:
    """Whether a heading with nothing under it is a rule, as opposed to the name of an empty section."""
    is_long = len(heading.text.split()) >= (2 if heading.text.isupper() else 3)
    return _heads_nothing(heading, following) and (is_long or ends_sentence(heading.text))


def _clauses(statement: Statement, section: str, lead_in: str) -> Iterator[Clause]:
    pinned = _PINNED.match(statement.text)
    text = statement.text[pinned.end() :] if pinned else statement.text
    whole = bool(pinned or _INDIVISIBLE.search(text))
    parts = [item for item in statement.items if not _PINNED.match(item.text) and (whole or _is_part(item, text))]
    if parts or not statement.items or ends_sentence(text):
        words = _with_items(text, parts)
        pinned_id = pinned[1] if pinned else None
        yield Clause(section=section, lead_in=lead_in, words=words, line=statement.line, pinned_id=pinned_id)
    taken = set(map(id, parts))
    for item in statement.items:
        if id(item) not in taken:
            yield from _clauses(item, section, f"{lead_in} {_as_lead_in(text)}".strip())


def _is_part(item: Statement, lead: str) -> bool:
    """Whether an item only completes its lead-in. It is judged alone, so that adding one does not regroup others."""
    if item.verbatim or (len(item.text.split()) <= 2 and not item.items and not ends_sentence(item.text)):
        return True
    if len(lead.split()) <= _LABEL_WORDS or item.items:
        return False
    return item.text[0].islower() or (not item.text[0].isalpha() and not ends_sentence(item.text))


def _with_items(text: str, items: Sequence[Statement]) -> str:
    if not items:
        return text
    written = [f"({_with_items(item.text, item.items)})" if item.items else item.text for item in items]
    listed = "; ".join([*(words.rstrip(".,;") for words in written[:-1]), written[-1].rstrip(",;")])
    return f"{text if ends_sentence(text) else _as_lead_in(text)} {listed}{'' if ends_sentence(listed) else '.'}"


def _as_lead_in(text: str) -> str:
    return text if ends_sentence(text) or text.endswith((":", "：")) else f"{text}:"
