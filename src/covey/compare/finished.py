"""Arms made of runs that exist already."""

import json
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from covey.compare.results import FailedRun, Tuning
from covey.compare.settings import BOOKKEEPING, HOW_NOT_WHAT, FlatSettings, differing
from covey.compare.trials import ArmRuns, SeedRun, has_ended, settings_of
from covey.errors import InputError
from covey.run import inputs
from covey.run.reader import Run, load_run
from covey.run.writer import holds_a_run

_SEED = r"(seed|(?<![a-z])s)?[-_=]?\d+"


@dataclass(frozen=True)
class _Record:
    """What the comparison that trained a run says of its arm."""

    place: float = math.inf
    name: str | None = None
    tuning: Tuning | None = None


@dataclass(eq=False)
class FinishedArm:
    """Runs that did the same job, each with its own seed."""

    source: Path
    """The argument that its first run came from."""
    settings: FlatSettings
    infos: list[dict[str, Any]] = field(default_factory=list)
    """The `Run.info` of each of its runs, which records their inputs by content."""
    runs: dict[int, Run] = field(default_factory=dict)

    def is_like(self, other: "FinishedArm", apart_from: Sequence[str]) -> bool:
        """Whether the two have the same inputs and, `apart_from` some patterns and the seed, the same settings."""
        if differing([self.settings, other.settings], ("seed", *apart_from)):
            return False
        return not any(inputs.differences(ours, theirs) for ours in self.infos for theirs in other.infos)

    def add(self, other: "FinishedArm") -> None:
        for seed, run in other.runs.items():
            if twin := self.runs.get(seed):
                raise InputError(f"{run.path}: has the same settings and seed as {twin.path}; give only one of them")
        self.runs |= other.runs
        self.infos += other.infos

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

    def read(self, name: str, measure: str) -> tuple[ArmRuns, list[FailedRun]]:
        runs = [run for _, run in sorted(self.runs.items())]
        done = [run for run in runs if has_ended(run)]
        if not done:
            command = f"covey {self.settings['kind']} --out {runs[0].path} --resume"
            raise InputError(f"{runs[0].path}: has not finished; go on with `{command}`")
        failures = [
            FailedRun(arm=name, run=str(run.path), reason="it has not finished") for run in runs if run not in done
        ]
        trials = [SeedRun.read(run, measure) for run in done]
        tuning = _record_of(self._first).tuning
        rechecks = {
            value: [SeedRun.read(run, measure) for run in _ended_runs(self._first.parent / folder)]
            for value, folder in (tuning.rechecks if tuning else {}).items()
        }
        return ArmRuns(name=name, trials=trials, tuning=tuning, rechecks=rechecks, unfinished=len(failures)), failures


def gather(folders: Sequence[Path]) -> list[FinishedArm]:
    """In the order of their first runs. A folder is a run, a folder of runs, or an earlier comparison."""
    arms: list[FinishedArm] = []
    for folder in folders:
        for run in _runs_in(folder):
            settings = settings_of(run)
            single = FinishedArm(folder, settings, [run.info], {settings["seed"]: run})
            if arm := next((arm for arm in arms if arm.is_like(single, BOOKKEEPING)), None):
                arm.add(single)
            else:
                arms.append(single)
    return _joined(arms)


def _joined(arms: Sequence[FinishedArm]) -> list[FinishedArm]:
    """Seeds on different devices, say, are one arm. Where they repeat a seed, the device is what is being compared."""
    groups: list[list[FinishedArm]] = []
    for arm in arms:
        if group := next((each for each in groups if all(arm.is_like(other, HOW_NOT_WHAT) for other in each)), None):
            group.append(arm)
        else:
            groups.append([arm])
    kept = list(arms)
    for first, *rest in groups:
        seeds = [seed for arm in (first, *rest) for seed in arm.runs]
        for arm in rest if len(set(seeds)) == len(seeds) else ():
            first.add(arm)
            kept.remove(arm)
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


def _ended_runs(folder: Path) -> list[Run]:
    runs = (load_run(path) for path in sorted(folder.glob("seed-*")) if holds_a_run(path))
    return [run for run in runs if has_ended(run)]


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
