"""Charts of `metrics.jsonl`."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from statistics import fmean

from covey.report.blocks import Block, Charts, Note, Section
from covey.report.charts import MOST_POINTS, Chart, Series, is_number, thinned
from covey.report.logs import RunLog, distinct
from covey.run.evaluations import is_rate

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
