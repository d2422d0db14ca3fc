"""Logging a run's metrics to TensorBoard and Weights & Biases, in addition to the run folder."""

import logging
import os
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from typing import Any, Protocol

from covey.errors import InputError
from covey.redaction import redact_settings, redact_text
from covey.run import files
from covey.run.config import LogConfig
from covey.run.divergence import TEACHER_KL
from covey.run.reader import Run

_log = logging.getLogger(__name__)


class _Sink(Protocol):
    def write(self, step: int, metrics: Mapping[str, float]) -> None: ...

    def close(self, failed: bool) -> None: ...


class _TensorBoard:
    def __init__(self, run: Run) -> None:
        from tensorboard.compat.proto.event_pb2 import Event, SessionLog
        from tensorboard.summary.writer.record_writer import RecordWriter

        folder = run.path / "tensorboard"
        folder.mkdir(exist_ok=True)
        # TensorBoard reads files in the order of their names. Its own writer's thread can hang on a full disk.
        self._file = RecordWriter((folder / f"events.out.tfevents.{time.time():.6f}.covey").open("xb"))
        self._add(Event(file_version="brain.Event:2"))
        # This has TensorBoard drop what an earlier process logged after the checkpoint that we go on from.
        done = max(run.checkpoints, default=0)
        self._add(Event(step=done + 1 if done else 0, session_log=SessionLog(status=SessionLog.START)))

    def write(self, step: int, metrics: Mapping[str, float]) -> None:
        from tensorboard.compat.proto.event_pb2 import Event

        values = [{"tag": name, "simple_value": value} for name, value in metrics.items()]
        self._add(Event(step=step, summary={"value": values}))

    def close(self, failed: bool) -> None:
        self._file.close()

    def _add(self, event: Any) -> None:
        event.wall_time = time.time()
        self._file.write(event.SerializeToString())
        self._file.flush()


class _WeightsAndBiases:
    def __init__(self, run: Run) -> None:
        import wandb

        saved_id = run.path / "wandb-id"
        if not saved_id.exists():
            files.write_text(saved_id, uuid.uuid4().hex)
        self._run = wandb.init(
            id=saved_id.read_text().strip(),
            resume="allow",
            project=os.environ.get("WANDB_PROJECT", "covey"),
            name=os.environ.get("WANDB_NAME", f"{run.path.parent.name}/{run.path.name}"),
            dir=run.path,
            config=redact_settings(run.config),
            allow_val_change=True,
            reinit="create_new",  # the caller may have a run of its own
            # Its metadata has the command line, and its code and git patch may hold the config file, keys and all.
            settings=wandb.Settings(console="off", x_disable_meta=True, save_code=False),
        )
        # W&B's own step may never go back, and ours does when a run is resumed from an earlier checkpoint.
        self._run.define_metric("*", step_metric="step")

    def write(self, step: int, metrics: Mapping[str, float]) -> None:
        self._run.log({**metrics, "step": step})

    def close(self, failed: bool) -> None:
        self._run.finish(exit_code=int(failed))


# Each name is that of the setting, the extra and the library.
_SINKS: dict[str, Callable[[Run], _Sink]] = {"tensorboard": _TensorBoard, "wandb": _WeightsAndBiases}


class Sinks:
    """The open loggers. One that fails is dropped with a warning, and the run continues."""

    def __init__(self, warn: Callable[[str], object]) -> None:
        self._warn = warn
        self._open: dict[str, _Sink] = {}

    def add(self, name: str, run: Run) -> None:
        with self._guarding(name):
            self._open[name] = _SINKS[name](run)

    def step(self, line: Mapping[str, Any]) -> None:
        """Log a line of `metrics.jsonl`."""
        self._write(line["step"], {key: value for key, value in line.items() if key != "step"})

    def evaluation(self, line: Mapping[str, Any]) -> None:
        """Log a line of `evals.jsonl`."""
        metrics = {key: value for key, value in line.items() if key not in ("step", "problems", "samples")}
        metrics |= dict(zip(("avg_low", "avg_high"), line.get("interval") or (), strict=False))
        metrics |= {f"pass_at_{k}": value for k, value in (line.get("pass_at") or {}).items()}
        metrics |= {f"reward/{name}": value for name, value in (line.get("rewards") or {}).items()}
        metrics |= {TEACHER_KL: line[TEACHER_KL]["avg"]} if TEACHER_KL in line else {}
        self._write(line["step"], {f"eval/{line['set']}/{key}": value for key, value in metrics.items()})

    def close(self, failed: bool) -> None:
        while self._open:
            name, sink = self._open.popitem()
            with self._guarding(name):
                sink.close(failed)

    def _write(self, step: int, metrics: Mapping[str, Any]) -> None:
        numbers = {key: value for key, value in metrics.items() if isinstance(value, int | float)}
        for name, sink in list(self._open.items()):
            with self._guarding(name):
                sink.write(step, numbers)

    @contextmanager
    def _guarding(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            cause = redact_text(f"{type(error).__name__}: {error}")
            self._warn(f"log.{name} failed, and is off for the rest of this run: {cause}")
            if sink := self._open.pop(name, None):
                with suppress(Exception):
                    sink.close(failed=True)


def check_sinks(config: LogConfig) -> None:
    """Refuse a sink whose library is missing, without the seconds that importing it takes."""
    for name in _chosen(config):
        # A folder of logs that has the library's name, in the working directory, is found too but has no origin.
        if (spec := find_spec(name)) is None or spec.origin is None:
            raise InputError(f"log.{name}: needs one more package: pip install {name}")


@contextmanager
def open_sinks(config: LogConfig, run: Run, warn: Callable[[str], object] = _log.warning) -> Iterator[Sinks]:
    """Open the loggers that `config` turns on. The run folder must already hold its config."""
    sinks, failed = Sinks(warn), True
    try:
        for name in _chosen(config):
            sinks.add(name, run)
        yield sinks
        failed = False
    finally:
        sinks.close(failed)


def _chosen(config: LogConfig) -> list[str]:
    return [name for name in _SINKS if getattr(config, name)]
