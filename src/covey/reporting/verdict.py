"""What a report says first: whether the run helped, how far it has got, and what went wrong in it."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from covey.reporting.components import (
    Alert,
    Block,
    Note,
    ReportSection,
    Statistic,
    Tone,
    Verdict,
    is_number,
    number,
    span,
)
from covey.reporting.logs import RunLog, distinct
from covey.reporting.milestones import milestone_notes
from covey.reporting.terminal import KL_FORMAT, KL_NAME, cause_of_worse, format_for, verdict
from covey.run.divergence import TEACHER_KL, is_judged_by_kl
from covey.run.inputs import grading_edits
from covey.run.logs import Line, direction, is_rate, what_changed

_TONES: dict[int, Tone] = {1: "good", -1: "bad", 0: "plain"}


def verdict_section(logs: Sequence[RunLog], live: bool) -> ReportSection:
    """Give each run's verdict on each test set, followed by any warnings. A `live` page refreshes itself."""
    blocks: list[Block] = [block for log in logs for block in _verdicts(log)]
    if len(logs) > 1:
        blocks.append(
            Note(
                "Each run is one seed, compared with its own start. Ranges are 95% confidence intervals over the test "
                "problems and leave out variation between seeds, so use covey compare to rank the runs."
            )
        )
    elif logs[0].evals:
        blocks.append(
            Note(
                "Ranges are 95% confidence intervals over the test problems. This is one seed, and another may "
                "differ; covey compare runs several."
            )
        )
    blocks += [note for log in logs for note in milestone_notes(log)]
    blocks += [alert for log in logs for alert in (*_state(log, live), *_edits(log))]
    blocks += _unlike_sets(logs)
    findings: list[Block] = [
        Alert(label=log.about(f"Warning at step {finding.step}"), text=finding.text, advice=finding.advice)
        for log in logs
        for finding in log.run.findings
    ]
    return ReportSection("Verdict", [*blocks, *(findings or [Note("No problems detected.")])])


def measure_name(line: Line) -> str:
    return "Accuracy" if is_rate(line) else f"Mean {line['rule']['reward']}"


def _verdicts(log: RunLog) -> Iterator[Verdict]:
    for name, lines in log.test_evals.items():
        after = lines[-1]
        before = after if what_changed(lines[0], after) else lines[0]
        steps = (f"step {before['step']:,} → " if before is not after else "") + f"step {after['step']:,}"
        samples = f"{after['samples']} sample{'s' * (after['samples'] != 1)}"
        yield Verdict(
            text=verdict(lines),
            cause=cause_of_worse(log.run, lines),
            tone="plain" if before is after else _TONES[direction(after)],
            subject=log.about(f"{name} · {after['problems']:,} problems × {samples} · {steps}"),
            statistics=list(_statistics(before, after)) if log.owner is None else [_score(before, after)],
            owner=log.owner,
        )
    if not log.test_evals:
        off = log.config.get("eval", {}).get("every") == 0
        why = "evaluation is off (eval.every = 0)" if off else "no test set has been evaluated"
        yield Verdict(text=f"No verdict: {why}.", subject=log.name, statistics=list(_losses(log)), owner=log.owner)


def _kl(before: Line, after: Line) -> Statistic:
    old, new = before.get(TEACHER_KL), after[TEACHER_KL]
    return Statistic(
        label=f"{KL_NAME} per token",
        before="" if before is after or old is None else f"{old['avg']:{KL_FORMAT}}",
        value=f"{new['avg']:{KL_FORMAT}}",
        detail=" to ".join(f"{end:{KL_FORMAT}}" for end in new["interval"] or ()),
    )


def _score(before: Line, after: Line) -> Statistic:
    if is_judged_by_kl(after) and TEACHER_KL in after:
        return _kl(before, after)
    spec = ".1%" if is_rate(after) else format_for(after["avg"] or 0, after["interval"])
    old, new = ("–" if line["avg"] is None else f"{line['avg']:{spec}}" for line in (before, after))
    return Statistic(
        label=f"{measure_name(after)} (Avg@{after['samples']})",
        before="" if before is after else old,
        value=new,
        detail=" to ".join(f"{end:{spec}}" for end in after["interval"] or ()),
    )


def _statistics(before: Line, after: Line) -> Iterator[Statistic]:
    def statistic(label: str, old: float | None, new: float | None, percent: bool, detail: str = "") -> Statistic:
        start = "" if before is after else number(old, percent)
        return Statistic(label=label, before=start, value=number(new, percent), detail=detail)

    yield _score(before, after)
    if (k := max(after["pass_at"] or ["1"], key=int)) != "1":
        interval = span(after["pass_at_interval"][k], True)
        yield statistic(f"Pass@{k}", (before["pass_at"] or {}).get(k), after["pass_at"][k], True, interval)
    if TEACHER_KL in after and not is_judged_by_kl(after):
        yield _kl(before, after)
    for name, value in after["rewards"].items():
        if name != after["rule"]["reward"]:
            yield statistic(f"Reward: {name}", before["rewards"].get(name), value, False)
    yield statistic("Mean length in tokens", before["length"], after["length"], False)
    if "critical_path" in after:
        yield statistic("Critical path in tokens", before.get("critical_path"), after["critical_path"], False)
    yield statistic("Truncated", before["truncated"], after["truncated"], True)
    if after.get("left_out"):
        yield Statistic(label="Left out", value=f"{after['left_out']:,}", detail="test problems that were trained on")
    if after["ungraded"]:
        yield Statistic(label="Not graded", value=f"{after['ungraded']:,}", detail="responses, left out")


def _losses(log: RunLog) -> Iterator[Statistic]:
    for key, label in {"held_out_loss": "Held-out loss", "loss": "Training loss"}.items() if log.supervised else ():
        if lines := [line for line in log.metrics if is_number(line.get(key))]:
            first, last = lines[0], lines[-1]
            steps = f"steps {first['step']:,} and {last['step']:,}"
            yield Statistic(label=label, before=number(first[key]), value=number(last[key]), detail=steps)


def _state(log: RunLog, live: bool) -> Iterator[Alert]:
    steps = log.step if log.stopped_early else log.config.get("train", {}).get("steps", 0)
    if log.step < steps:
        state = f"The run has taken {log.step:,} of its {steps:,} steps"
    elif any(lines[-1]["step"] < steps for lines in log.evals.values()):
        state = "The run lacks its last evaluation"
    else:
        return
    if live:
        yield Alert(label=log.about("Unfinished"), text=f"{state}.", advice="This page refreshes itself.")
    else:
        yield Alert(
            label=log.about("Unfinished"),
            text=f"{state}. It is still going, or was stopped.",
            advice="Use covey report --watch to keep this page up to date.",
        )


def _edits(log: RunLog) -> Iterator[Alert]:
    for edit in grading_edits(log.info):
        yield Alert(
            label=log.about("Grading edited"),
            text=f"{', '.join(Path(file).name for file in edit.files)} changed after step {edit.step:,}.",
            advice="Rewards and scores from before and after that step are not comparable.",
        )


def _unlike_sets(logs: Sequence[RunLog]) -> Iterator[Alert]:
    for name in distinct(name for log in logs for name in log.evals):
        if len({log.evals[name][0].get("fingerprint") for log in logs if name in log.evals} - {None}) > 1:
            yield Alert(label="Not comparable", text=f"The set {name} holds different problems in different runs.")
