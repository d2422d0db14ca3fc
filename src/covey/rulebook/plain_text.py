"""The habits of plain text and word processors, rewritten as Markdown."""

import re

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


def ends_sentence(text: str) -> bool:
    return text.rstrip("\"')]”’»*_ ").endswith((".", "!", "?", "。", "！", "？", "।", "؟"))


def without_number(text: str) -> str:
    """A clause's number says where it stands, and changes when another is added."""
    number = _NUMBER.match(text)
    return text[number.end() :] if number else text


def as_markdown(text: str) -> tuple[list[str], list[int]]:
    """The lines, and for each the place of the one that it came from."""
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
    """For each line, the next that is not blank."""
    following, latest = [], ""
    for line in reversed(lines):
        following.append(latest)
        latest = line if line.strip() else latest
    return following[::-1]


def _title(line: str, before: str, after: str, guess: bool) -> str | None:
    """A heading for a short line that is bold, in capitals, or alone above sentences."""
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
