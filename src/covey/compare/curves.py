"""How an arm's runs went: curves over steps and time, and figures over whole runs."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from covey.compare.results import Curve, Estimate
from covey.compare.scores import ACCURACY, complete
from covey.compare.statistics import held_out, over_seeds
from covey.compare.trials import TRAINING, SeedRun
from covey.run.estimates import NOT_NEGATIVE, Interval, range_of

MAX_POINTS = 200


def curves_of(trials: Sequence[SeedRun], *, bounds: Interval, samples: int | None) -> dict[str, Curve]:
    """`bounds` and `samples` describe the held-out accuracy, as for `held_out`."""
    seconds = np.mean([trial.seconds for trial in trials], axis=0)
    evaluated = np.array(sorted(set.intersection(*(set(trial.accuracy) for trial in trials))))
    kept = evaluated[np.unique(np.linspace(0, len(evaluated) - 1, MAX_POINTS).round().astype(int))]
    tables = {int(step): complete([trial.accuracy[step] for trial in trials]) for step in kept}
    accuracy = {
        step: held_out(table, trained=step > 0, bounds=bounds, samples=samples)
        for step, table in tables.items()
        if table is not None
    }
    curves = {ACCURACY: _curve(accuracy, seconds)}

    windows = np.array_split(np.arange(len(seconds) - 1), min(MAX_POINTS, len(seconds) - 1))
    ends = np.array([window[-1] + 1 for window in windows])
    for name in TRAINING:
        means = np.array([[_mean(trial.training[name][window]) for window in windows] for trial in trials])
        columns = {int(end): known for end, column in zip(ends, means.T, strict=True) if len(known := _known(column))}
        limits = range_of(_known(means).tolist()) if name == "reward" and columns else NOT_NEGATIVE
        curves[name] = _curve({step: over_seeds(column, limits) for step, column in columns.items()}, seconds)
    return {name: curve for name, curve in curves.items() if curve.steps}


def training_metrics(trials: Sequence[SeedRun]) -> dict[str, Estimate]:
    norms = [_known(trial.training["grad_norm"]) for trial in trials]
    by_seed = {
        "entropy": [_mean(trial.training["entropy"]) for trial in trials],
        "grad_norm": [_mean(values) for values in norms],
        "grad_norm_std": [values.std(ddof=1) if len(values) > 1 else math.nan for values in norms],
        "length": [_mean(trial.training["length"]) for trial in trials],
        "seconds": [trial.seconds[-1] for trial in trials],
    }
    known = {name: _known(np.array(values)) for name, values in by_seed.items()}
    return {name: over_seeds(values, NOT_NEGATIVE) for name, values in known.items() if len(values)}


def _curve(points: Mapping[int, Estimate], seconds: np.ndarray) -> Curve:
    bands = [point.interval or (point.mean, point.mean) for point in points.values()]
    return Curve(
        steps=tuple(points),
        seconds=tuple(float(seconds[step]) for step in points),
        mean=tuple(point.mean for point in points.values()),
        low=tuple(low for low, _ in bands),
        high=tuple(high for _, high in bands),
    )


def _known(values: np.ndarray) -> np.ndarray:
    return values[np.isfinite(values)]


def _mean(values: np.ndarray) -> float:
    known = _known(values)
    return float(known.mean()) if len(known) else math.nan
