"""Charts of the training metrics, including the critic's."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from statistics import fmean, median

from covey.reporting.components import (
    MOST_POINTS,
    Block,
    Chart,
    Charts,
    Mark,
    Note,
    Section,
    Series,
    is_number,
    thinned,
)
from covey.reporting.logs import RunLog, distinct
from covey.run.logs import is_rate

EXPLAINED, GATE = "critic/explained_variance", "critic/gate"
VARIANCES = {"critic/variance": "critic", "critic/variance_mean_baseline": "mean", "critic/variance_chosen": "chosen"}

_MOST_OTHERS = 60
_TIMES = {"time/sample": "sample", "time/grade": "grade", "time/learn": "learn"}
_ADVANTAGES = {"advantages/decoupled": "decoupled (GDPO)", "advantages/summed": "summed (GRPO)"}
_SHARES = {"accuracy", "truncated", "answers/distinct", "groups/constant", "invalid", GATE}
_TRAINING = {
    "accuracy": ("Training accuracy", "On each step's problems"),
    "entropy": ("Entropy", "Of the sampling distribution, a token"),
    "grad_norm": ("Gradient norm", "Before clipping"),
    "length/mean": ("Length", "Of the mean response, in tokens"),
    "truncated": ("Cut off", "Responses that reached the token limit"),
    "turns/mean": ("Turns", "Of the mean episode"),
    "invalid": ("Invalid actions", "As a share of turns"),
}
_SIGNAL = {
    "answers/distinct": ("Distinct answers in a group", "As a share of its responses"),
    "groups/constant": ("Groups with equal rewards", "These teach nothing"),
}


def training_section(logs: Sequence[RunLog]) -> Section:
    rewards = _named(logs, "reward/")
    total = rewards.pop("reward/mean", None)
    supervised = [log for log in logs if log.supervised]
    charts = [
        metric_chart(supervised, {"loss": "training", "held_out_loss": "held out"}, "Loss", "The mean over tokens"),
        *(
            [metric_chart(logs, {"reward/mean": ""}, "Reward", "The weighted total")]
            if total and len(rewards) != 1
            else []
        ),
        *(metric_chart(logs, {key: ""}, f"Reward: {name}", "Unweighted") for key, name in rewards.items()),
        *(metric_chart(logs, {key: ""}, *words) for key, words in _TRAINING.items()),
        *_time_charts(logs),
    ]
    return Section("Training", [Charts(charts), _how_drawn(logs)])


def signal_section(logs: Sequence[RunLog]) -> Section:
    charts = [
        *(metric_chart(logs, {key: ""}, *words) for key, words in _SIGNAL.items()),
        metric_chart(logs, _ADVANTAGES, "Distinct advantages in a group", "The same rewards, normalised both ways"),
        metric_chart(logs, _named(logs, "reward_spread/"), "Spread of each reward", "Std within a group, unweighted"),
    ]
    return Section("Within groups", [Charts(charts)])


def other_metrics_section(logs: Sequence[RunLog]) -> Section:
    shown = {"step", "held_out_loss", *_TRAINING, *_SIGNAL, *_TIMES, *_ADVANTAGES}
    shown |= {*_named(logs, "reward/"), *_named(logs, "reward_spread/"), EXPLAINED, GATE, *VARIANCES}
    shown |= {"loss"} if all(log.supervised for log in logs) else set()
    keys = [key for key in _named(logs, "") if key not in shown]
    blocks: list[Block] = [Charts([metric_chart(logs, {key: ""}, key) for key in keys[:_MOST_OTHERS]])]
    if len(keys) > _MOST_OTHERS:
        blocks.append(Note(f"{len(keys) - _MOST_OTHERS:,} more are left out, and are in metrics.jsonl."))
    return Section("Other metrics", blocks, folded=True)


def _named(logs: Sequence[RunLog], prefix: str) -> dict[str, str]:
    """The keys with a prefix, and what follows it."""
    keys = distinct(key for log in logs for key in log.metric_names)
    return {key: key.removeprefix(prefix) for key in keys if key.startswith(prefix)}


def metric_chart(logs: Sequence[RunLog], names: Mapping[str, str], title: str, caption: str = "") -> Chart:
    series = [thinned(_series(log, key, name)) for log in logs for key, name in names.items() if _applies(log, key)]
    return Chart(title=title, caption=caption, series=series, percent=names.keys() <= _SHARES)


def _applies(log: RunLog, key: str) -> bool:
    """A reward on a scale has no accuracy, even though a few steps may have had only values of 0 and 1."""
    latest = [lines[-1] for lines in log.evals.values()]
    is_patchy = any(line.get("accuracy") is None for line in log.metrics) if key == "accuracy" else False
    return not (is_patchy and latest and not any(map(is_rate, latest)))


def _series(log: RunLog, key: str, name: str) -> Series:
    """A null is a gap in the curve. A key that only some lines have is not."""
    lines = [line for line in log.metrics if key in line]
    values = [line[key] if is_number(line[key]) else None for line in lines]
    every_step = len(lines) == len(log.metrics)
    return Series(x=[line["step"] for line in lines], y=values, name=name, owner=log.owner, noisy=every_step)


def _time_charts(logs: Sequence[RunLog]) -> Iterator[Chart]:
    split = metric_chart(logs, _TIMES, "Time split", "Seconds a step, without evaluation")
    if len(logs) == 1:
        yield replace(split, kind="stack")
        return
    names = [log.name for log in logs]
    series = [Series(x=names, y=[_mean(log, key) for log in logs], name=name) for key, name in _TIMES.items()]
    yield replace(split, kind="stacked-bars", series=series, categories=names, x_title="")


def _mean(log: RunLog, key: str) -> float | None:
    values = [line[key] for line in log.metrics if is_number(line.get(key))]
    return fmean(values) if values else None


def _how_drawn(logs: Sequence[RunLog]) -> Note:
    steps = max(len(log.metrics) for log in logs)
    if not steps:
        return Note("No step has been taken yet.")
    text = "Where a curve has a pale line, that is each step, and the bold one is a moving average."
    if steps > MOST_POINTS:
        text = (
            f"Long curves are thinned: a point is the mean of up to {math.ceil(steps / MOST_POINTS):,} steps, and the "
            "band runs from their least to their greatest. Every step is in metrics.jsonl."
        )
    return Note(f"{text} Drag to zoom, and double-click to go back.")


MOST_MARKS = 12
"""Shared between the runs of a page, each of which gets at least two."""

_ROUNDING = 1e-9

Switch = tuple[int, bool]
"""A step, and whether most gates are open from then on."""


def critic_section(logs: Sequence[RunLog]) -> Section:
    marks: list[Mark] = []
    notes: list[Block] = []
    for log in logs:
        if shares := [(line["step"], line[GATE]) for line in log.metrics if is_number(line.get(GATE))]:
            every, kept = switches(shares), lasting_switches(shares, max(2, MOST_MARKS // len(logs)))
            marks += [_mark(log, step, opens) for step, opens in kept]
            notes.append(Note(log.about(_about_switches(len(every), len(kept)))))
    charts = [replace(chart(logs), marks=marks) for chart in (_explained, _gate, _variances)]
    return Section("Critic", [Charts(charts), *notes])


def switches(shares: Sequence[tuple[int, float]], lead: float = 0.0) -> list[Switch]:
    """The steps at which the share crosses one half. At exactly a half it has not crossed.

    These are the turning points of the running sum of share − ½. One counts once the sum has gone on from it by more
    than `lead`, which leaves out the switches that are soon undone, and never invents one.
    """
    found: list[Switch] = []
    is_open: bool | None = None
    balance, began = 0.0, 0
    for step, share in shares:
        if is_open is None:
            balance += share - 0.5
            if abs(balance) > lead + _ROUNDING:
                is_open, balance = balance > 0, 0.0
            continue
        if balance <= _ROUNDING:
            balance, began = 0.0, step
        balance += 0.5 - share if is_open else share - 0.5
        if balance > lead + _ROUNDING:
            is_open, balance = not is_open, 0.0
            found.append((began, is_open))
    return found


def lasting_switches(shares: Sequence[tuple[int, float]], most: int) -> list[Switch]:
    lead = 0.0
    while len(found := switches(shares, lead)) > most:
        lead = max(0.25, 1.5 * lead)
    return found


def _mark(log: RunLog, step: int, opens: bool) -> Mark:
    note = f"step {step:,}: most groups switch to the {'critic' if opens else 'mean'}"
    return Mark(x=step, up=opens, note=log.about(note), owner=log.owner)


def _about_switches(count: int, marked: int) -> str:
    if not count:
        return "The share of open gates never crosses one half."
    crossings = f"The share of open gates crosses one half {'once' if count == 1 else f'{count:,} times'}"
    key = "▲ to the critic, ▼ to the mean."
    if marked == count:
        return f"{crossings}: {key}"
    return f"{crossings}. " + (
        f"Only those that last are marked ({marked}): {key}" if marked else "None of them lasts."
    )


def _explained(logs: Sequence[RunLog]) -> Chart:
    chart = metric_chart(logs, {EXPLAINED: ""}, "Explained variance", "Of the returns")
    return _cropped(replace(chart, level=0.0), -1.0, 1.0)


def _gate(logs: Sequence[RunLog]) -> Chart:
    chart = metric_chart(logs, {GATE: ""}, "Gate", "The share of groups that used the critic")
    return replace(_without_bands(chart), level=0.5)


def _variances(logs: Sequence[RunLog]) -> Chart:
    chart = _without_bands(metric_chart(logs, VARIANCES, "Advantage variance", "Under each baseline"))
    of_the_mean = [value for series in chart.series if series.name == "mean" for value in _drawn(series)]
    return _cropped(chart, 0.0, 2 * max(of_the_mean)) if any(of_the_mean) else chart


def _without_bands(chart: Chart) -> Chart:
    """In a long run the gate's would fill its chart, and the variances' would hide one another."""
    return replace(chart, series=[replace(series, low=(), high=()) for series in chart.series])


def _cropped(chart: Chart, low: float, high: float) -> Chart:
    """An untrained critic's first steps would flatten the rest. A curve that is mostly out of bounds is shown whole."""
    curves = [values for series in chart.series if (values := _drawn(series))]
    if all(low <= value <= high for values in curves for value in values):
        return chart
    if not all(low <= median(values) <= high for values in curves):
        return chart
    return replace(chart, bounds=(low, high), caption=f"{chart.caption}. Some steps are off the chart")


def _drawn(series: Series) -> list[float]:
    return [value for value in (*series.y, *series.low, *series.high) if value is not None]
