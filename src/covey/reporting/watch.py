"""Keeping the report of runs in progress up to date."""

from collections.abc import Sequence
from pathlib import Path
from time import sleep

from covey.reporting.run_report import write_report
from covey.run.reader import Run
from covey.run.writer import is_being_written

REFRESH_SECONDS = 10.0


def watch_report(runs: Sequence[Run], path: Path, seconds: float = REFRESH_SECONDS) -> None:
    """Rewrite the report whenever a log has grown, checking every `seconds`, until no process is writing the runs.

    An open page reloads itself at the same rate. The last page does not, even if the watch ends by Ctrl-C.
    """
    running, shown = list(runs), None
    try:
        while running := [run for run in running if is_being_written(run.path)]:
            sizes = {log: log.stat().st_size for run in runs for log in run.path.glob("*.jsonl")}
            if sizes != shown:
                write_report(runs, path, refresh_seconds=seconds)
                shown = sizes
            sleep(seconds)
    finally:
        write_report(runs, path)
