"""Diffs and sweeps, for a terminal."""

from collections.abc import Sequence

from covey.diff.extrapolation import Extrapolation
from covey.diff.replacement import Replacement
from covey.diff.summary import Diff
from covey.display.text import aligned, one_line, printable, title_of

_MOVERS = 8


def describe_diff(diff: Diff) -> str:
    text = [*aligned(diff.table()), ""]
    for label, movers in zip(("Most raised: ", "Most lowered:"), diff.movers(_MOVERS), strict=True):
        text.append(f"{label} {'  '.join(one_line(repr(mover.text)) for mover in movers) or 'none'}")
    return "\n".join(text)


def describe_replacement(sweeps: Sequence[Replacement]) -> str:
    def describe(sweep: Replacement) -> list[list[str]]:
        title = title_of(sweep.base)
        return [[title, *aligned(sweep.points_table())], aligned(sweep.needs_table()), [printable(sweep.verdict())]]

    return _paragraphs([part for sweep in sweeps for part in describe(sweep)])


def describe_extrapolation(sweeps: Sequence[Extrapolation]) -> str:
    parts = [
        part for each in sweeps for part in (aligned(each.arms_table()), [printable(each.verdict()), *each.notes()])
    ]
    return _paragraphs([aligned(sweeps[0].grid_table()), *parts])


def _paragraphs(parts: Sequence[Sequence[str]]) -> str:
    return "\n\n".join("\n".join(lines) for lines in parts if lines)
