"""Markdown or plain text as headings and statements, with each list under the line that leads into it."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise

from markdown_it import MarkdownIt
from markdown_it.tree import SyntaxTreeNode

from covey.errors import InputError
from covey.rulebook.plain_text import as_markdown, ends_sentence, without_number

MAX_DEPTH = 12
_WRAP_WIDTH = 60
_LAYOUT_TAG = re.compile(r"</?(?:b|i|u|p|em|br|div|span|strong|details|summary|sub|sup|ul|ol|li)(?: [^<>]{0,200})?/?>")


@dataclass
class Statement:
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


def outline(text: str, path: str) -> list[Heading | Statement]:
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
    """The paragraphs of one list item are one statement, up to the first that has a list of its own."""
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
    """Lines that were wrapped are one statement. Otherwise each line is its own."""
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
    """The words without their markup. What is struck out is left out."""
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
