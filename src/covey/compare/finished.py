"""Arms made of runs that exist already."""

import json
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from covey.compare.results import Failure, Tuning
from covey.compare.settings import BOOKKEEPING, HOW_NOT_WHAT, Settings, differing
from covey.compare.trials import Entrant, Trial, has_ended, settings_of
from covey.errors import InputError
from covey.run.reader import Run, load_run
from covey.run.writer import holds_a_run

_SEED = r"(seed|(?<![a-z])s)?[-_=]?\d+"


@dataclass(frozen=True)
class _Record:
    """What the comparison that trained a run says of its arm."""

    place: float = math.inf
    name: str | None = None
    tuning: Tuning | None = None


@dataclass
class FinishedArm:
    """Runs whose settings differ only in their seeds."""

    source: Path
    """The argument that its first run came from."""
    settings: Settings
    runs: dict[int, Run] = field(default_factory=dict)

    @property
    def name(self) -> str:
        first = self._first
        if recorded := _record_of(first).name:
            return recorded
        if re.fullmatch(_SEED, first.name):
            return first.parent.name
        return (len(self.runs) > 1 and re.sub(f"[-_.]?{_SEED}$", "", first.name)) or first.name

    @property
    def _first(self) -> Path:
        return next(iter(self.runs.values())).path

    def read(self, name: str, measure: str) -> tuple[Entrant, list[Failure]]:
        runs = [run for _, run in sorted(self.runs.items())]
        done = [run for run in runs if has_ended(run)]
        if not done:
            command = f"covey {self.settings['kind']} --out {runs[0].path} --resume"
            raise InputError(f"{runs[0].path}: has not finished; go on with `{command}`")
        failures = [
            Failure(arm=name, run=str(run.path), reason="it has not finished") for run in runs if run not in done
        ]
        trials = [Trial.read(run, measure) for run in done]
        return Entrant(name=name, trials=trials, tuning=_record_of(self._first).tuning), failures


def gather(folders: Sequence[Path]) -> list[FinishedArm]:
    """In the order of their first runs. A folder is a run, a folder of runs, or an earlier comparison."""
    arms: list[FinishedArm] = []
    for folder in folders:
        for run in _runs_in(folder):
            settings = settings_of(run)
            alike = (arm for arm in arms if not differing([arm.settings, settings], ("seed", *BOOKKEEPING)))
            if (arm := next(alike, None)) is None:
                arms.append(arm := FinishedArm(folder, settings))
            if (twin := arm.runs.setdefault(settings["seed"], run)) is not run:
                raise InputError(f"{run.path}: has the same settings and seed as {twin.path}; give only one of them")
    return _joined(arms)


def _joined(arms: Sequence[FinishedArm]) -> list[FinishedArm]:
    """Seeds on different devices, say, are one arm. Where they repeat a seed, the device is what is being compared."""
    kept: list[FinishedArm] = []
    for arm in arms:
        alike = [other for other in arms if not differing([arm.settings, other.settings], ("seed", *HOW_NOT_WHAT))]
        seeds = [seed for other in alike for seed in other.runs]
        if alike[0] is arm or len(set(seeds)) < len(seeds):
            kept.append(arm)
        else:
            alike[0].runs |= arm.runs
            arm.runs = {}
    return kept


def _runs_in(folder: Path) -> list[Run]:
    """An earlier comparison keeps the order of its arms, and so its baseline."""
    if holds_a_run(folder):
        return [load_run(folder)]
    for pattern in ("*", "*/seed-*"):
        paths = [path for path in sorted(folder.glob(pattern)) if holds_a_run(path)]
        if runs := [load_run(path) for path in paths if not path.name.startswith("tune-")]:
            places = {home: _record_of(run.path).place for home, run in {r.path.parent: r for r in runs}.items()}
            return sorted(runs, key=lambda run: places[run.path.parent])
    raise InputError(f"{folder}: is not a run folder, and holds none")


def _record_of(run: Path) -> _Record:
    """By the name of the arm's folder, as the whole may have been moved. Without one, the runs still compare."""
    try:
        arms = json.loads((run.parent.parent / "comparison.json").read_bytes())["arms"]
        for place, arm in enumerate(arms):
            if run.name.startswith("seed-") and Path(arm["runs"][0]).parent.name == run.parent.name:
                tuning = arm["tuning"] and Tuning(**arm["tuning"] | {"keys": tuple(arm["tuning"]["keys"])})
                return _Record(place, arm["name"], tuning)
    except (OSError, ValueError, LookupError, TypeError):
        pass
    return _Record()
