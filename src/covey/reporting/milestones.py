"""The steps that a report points out: where a run branched, where it stopped early, and which step is best."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from covey.reporting.components import Chart, Charts, Mark, Note, ReportSection
from covey.reporting.logs import RunLog
from covey.utils.text import one_line

_STOP_REASONS = {
    "patience": "the validation score had stopped improving (train.patience)",
    "callback": "a callback asked it to",
}


def milestone_notes(log: RunLog) -> Iterator[Note]:
    """Describe each of a run's milestones in a sentence or two."""
    if branch := log.info.get("branched_from"):
        changed = branch["changed"].items()
        changes = "; ".join(f"{key} from {one_line(old)} to {one_line(new)}" for key, (old, new) in changed)
        text = f"Branched from {branch['run']} at step {branch['step']:,}, and the curves up to there are that run's."
        yield Note(log.about(f"{text} Changed: {changes or 'nothing'}."))
    if log.stopped_early:
        reason = _STOP_REASONS[log.info["stopped_early"]["reason"]]
        yield Note(log.about(f"Stopped early at step {log.step:,}, because {reason}."))
    if log.best_step is not None:
        text = f"Step {log.best_step:,} (★) is the best on the validation set, and {log.name}@best names it."
        yield Note(log.about(text + " The verdict is about the latest evaluation." * (log.best_step != log.step)))


def with_milestones(section: ReportSection, logs: Sequence[RunLog]) -> ReportSection:
    """Mark the branch points and the best steps on each of a section's charts that is drawn against the step."""
    marks = [mark for log in logs for mark in _marks(log)]

    def marked(chart: Chart) -> Chart:
        return replace(chart, marks=[*chart.marks, *marks]) if chart.x_title == "step" else chart

    blocks = [Charts(list(map(marked, b.charts))) if isinstance(b, Charts) else b for b in section.blocks]
    return replace(section, blocks=blocks)


def _marks(log: RunLog) -> Iterator[Mark]:
    """Yield one mark per step, so that two labels never cover each other."""
    branch = log.info.get("branched_from") or {}
    milestones = [(branch.get("step"), "branch", "branched"), (log.best_step, "★", "best on the validation set")]
    for step in sorted({step for step, _, _ in milestones if step is not None}):
        labels, notes = zip(*(texts for at, *texts in milestones if at == step), strict=True)
        note = log.about(f"step {step:,}: {', and '.join(notes)}")
        yield Mark(x=step, label=" ".join(labels), note=note, owner=log.owner)
