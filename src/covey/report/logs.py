"""Runs as a report sees them: read once, so that the parts of a page agree though the run goes on."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any

from covey.redaction import redact_settings, remember_secrets
from covey.run.evaluations import by_set
from covey.run.reader import Run

Line = dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class RunLog:
    run: Run
    name: str
    owner: int | None
    """Its place among the runs that are overlaid. None for a run alone."""
    info: dict[str, Any]
    config: dict[str, Any]
    """With its secrets redacted."""
    metrics: list[Line]
    evals: dict[str, list[Line]]
    """By test set."""

    @property
    def supervised(self) -> bool:
        return self.info.get("kind") == "sft"

    @property
    def step(self) -> int:
        return self.metrics[-1]["step"] if self.metrics else 0

    @cached_property
    def metric_names(self) -> list[str]:
        return distinct(chain.from_iterable(self.metrics))

    def stages(self, lines: Sequence[Line]) -> dict[str, Line]:
        """The evaluations that a chart of before and after shows, by name. `lines` are comparable, and of one set."""
        if lines[0] is not self.evals[lines[0]["set"]][0]:
            return {"after": lines[-1]}
        return {"before": lines[0]} | ({"after": lines[-1]} if len(lines) > 1 else {})

    def about(self, text: str) -> str:
        """Among several runs, say which."""
        return text if self.owner is None else f"{self.name}: {text}"


def read_logs(runs: Sequence[Run]) -> list[RunLog]:
    """A folder that is given twice is read once."""
    by_path = {run.path.resolve(): run for run in runs}
    logs = []
    for place, (run, name) in enumerate(zip(by_path.values(), _names(list(by_path)), strict=True)):
        info, config = run.info, run.config
        remember_secrets(config)  # a run of format 1 holds its keys, and a logged error may quote one
        evals = by_set(run.evals, info)  # before the metrics, so that no evaluation is of a step that they lack
        owner = place if len(by_path) > 1 else None
        logs.append(
            RunLog(
                run=run,
                name=name,
                owner=owner,
                info=info,
                config=redact_settings(config),
                metrics=run.metrics,
                evals=evals,
            )
        )
    return logs


def distinct(names: Iterable[str]) -> list[str]:
    """In order of first appearance."""
    return list(dict.fromkeys(names))


def _names(paths: Sequence[Path]) -> list[str]:
    """The shortest ends of the paths that tell them apart. "seed-0" says too little alone."""
    depth = 2 if any(path.name.startswith(("seed-", "tune-")) for path in paths) else 1
    while len({path.parts[-depth:] for path in paths}) < len(paths):
        depth += 1
    return [str(Path(*path.parts[-depth:])) for path in paths]
