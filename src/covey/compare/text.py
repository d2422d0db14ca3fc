"""A comparison for the terminal."""

import textwrap
from collections.abc import Iterator, Sequence
from itertools import takewhile

from covey.compare.results import Arm, Comparison, Estimate, Measure
from covey.compare.verdict import format_value, gap, gap_range, label, reachable
from covey.display.text import aligned, one_line, printable

_WIDTH = 120
_MOST_NAMES = 4
_TRAINING = {
    "entropy": "entropy",
    "grad_norm": "gradient norm",
    "grad_norm_std": "its std over steps",
    "length": "length",
    "seconds": "seconds",
}


def describe_comparison(comparison: Comparison) -> str:
    arms, deciding = comparison.arms, comparison.measure
    measures = dict.fromkeys([deciding, *(name for arm in arms for name in arm.measures)])
    failures = [f"{failure.run}: {failure.reason}" for failure in comparison.failures]
    sections = [
        [_wrapped(sentence, "") for sentence in comparison.verdict],
        _list("Runs that did not finish", failures),
        _legend(comparison),
        *(_measure_table(arms, name) for name in measures),
        _training_table(arms),
        _tuning_table(arms),
        _settings_table(comparison),
        _list("Warnings", comparison.warnings),
        _list("Findings", _findings(arms)),
    ]
    return "\n\n".join("\n".join(section) for section in sections if section)


def told_apart(values: Sequence[str], width: int) -> list[str]:
    """Each on one short line. Where that would hide how they differ, they start just before they do."""
    lines = [one_line(value, width) for value in values]
    if len(set(lines)) == len(set(values)):
        return lines
    shared = takewhile(lambda letters: len(set(letters)) == 1, zip(*values, strict=False))
    start = max(0, len(list(shared)) - width // 8)
    return [one_line("…" * (start > 0) + value[start:], width) for value in values]


def _legend(comparison: Comparison) -> list[str]:
    others = len(comparison.arms) - 1
    joint = f"; the {others} differences in a table hold together" if others > 1 else ""
    return [f"{comparison.problems} held-out problems. 95% intervals over seeds and problems{joint}."]


def _measure_table(arms: Sequence[Arm], name: str) -> list[str]:
    having = [(arm, arm.measures[name]) for arm in arms if name in arm.measures]
    rows = [[arm.name, str(len(arm.seeds)), *_cells(measure)] for arm, measure in having]
    return _table([label(name, having[0][1].share), "seeds", "before", "after", "difference", "p", "detectable"], rows)


def _cells(measure: Measure) -> Iterator[str]:
    share, difference = measure.share, measure.difference
    yield "-" if measure.before is None else _value(measure.before.mean, share)
    yield _estimate(measure.after, share)
    if difference is None or difference.interval is None or difference.p is None:
        yield from ("" if difference is None else gap(difference.mean, share), "", "")
        return
    yield f"{gap(difference.mean, share)} ({gap_range(difference.interval, share)})"
    p = "<0.001" if difference.p < 0.001 else f"{difference.p:.3f}"
    yield "unconfirmed" if difference.call == "unconfirmed" else p
    yield "-" if (smallest := reachable(difference, share)) is None else gap(smallest, share, sign="")


def _training_table(arms: Sequence[Arm]) -> list[str]:
    """Intervals would make it too wide; the JSON and the page have them."""
    rows = [
        [arm.name, *(format_value(arm.training[k].mean) if k in arm.training else "-" for k in _TRAINING)]
        for arm in arms
    ]
    return _table(["means in training", *_TRAINING.values()], rows)


def _tuning_table(arms: Sequence[Arm]) -> list[str]:
    rows = [
        [
            arm.name,
            tried,
            "failed" if score is None else f"{score:.4g}",
            ("picked, at the edge" if arm.tuning.at_edge else "picked") if tried == arm.tuning.picked else "",
        ]
        for arm in arms
        if arm.tuning
        for tried, score in arm.tuning.scores.items()
    ]
    return _table(["tuning", "setting", "on validation", ""], rows) if rows else []


def _settings_table(comparison: Comparison) -> list[str]:
    """Each value with the arms that have it, since a column an arm would not fit."""
    lines = []
    for key, by_arm in comparison.settings.items():
        holders = {value: [arm for arm, own in by_arm.items() if own == value] for value in by_arm.values()}
        shown = list(zip(told_apart(list(holders), 80), holders.values(), strict=True))
        if len((commonest := max(shown, key=lambda each: len(each[1])))[1]) > _MOST_NAMES:
            shown.remove(commonest)
            shown.append((commonest[0], [f"the other {len(commonest[1])} arms"]))
        lines.append(f"{key}: " + "; ".join(f"{value} ({', '.join(arms)})" for value, arms in shown))
    none = ["The arms differ in no setting."] if len(comparison.arms) > 1 else []
    return _list("Settings that differ", lines) or none


def _findings(arms: Sequence[Arm]) -> list[str]:
    """Each kind once, in the words of the first run that has it."""
    every = [(arm, found) for arm in arms for found in arm.findings]
    lines = []
    for kind in dict.fromkeys(found.kind for _, found in every):
        having = [(arm, found) for arm, found in every if found.kind == kind]
        counts = ", ".join(f"{arm.name} ({len(found.seeds)} of {len(arm.seeds)} seeds)" for arm, found in having)
        lines.append(f"{counts}. In the first: {having[0][1].text} {having[0][1].advice}")
    return lines


def _estimate(estimate: Estimate, share: bool) -> str:
    ends = [_value(end, share) for end in estimate.interval or ()]
    return _value(estimate.mean, share) + (f" ({' to '.join(ends)})" if ends else "")


def _value(value: float, share: bool) -> str:
    return f"{value:.1%}" if share else format_value(value)


def _table(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> list[str]:
    return aligned([headings, *([f"  {row[0]}", *row[1:]] for row in rows)])


def _list(heading: str, items: Sequence[str]) -> list[str]:
    return [heading, *(_wrapped(item, "  ") for item in items)] if items else []


def _wrapped(text: str, indent: str) -> str:
    wrapper = textwrap.TextWrapper(_WIDTH, indent, f"{indent}  ", break_long_words=False, break_on_hyphens=False)
    return wrapper.fill(printable(text))
