"""The training loop, which reinforcement learning and supervised fine-tuning share."""

import os
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from covey.config.schema import Config
from covey.errors import EngineError, InputError, RunError, Stopped
from covey.learner.checkpoint import load_learner, save_learner
from covey.learner.learner import Learner, StepResult
from covey.model.info import ModelInfo
from covey.model.loading import save_model
from covey.run.config import LogConfig
from covey.run.inputs import RunInputs
from covey.run.sinks import open_sinks
from covey.run.writer import RunWriter
from covey.training.console import Progress
from covey.training.evaluator import Evaluator
from covey.training.health import Health
from covey.training.held_out import History
from covey.types import Group
from covey.utils.malloc import release_memory, reusing_memory

_NOTICE = b"\nStopping after this step, with a checkpoint. Interrupt again to stop at once.\n"


@contextmanager
def deferred_interrupts() -> Iterator[threading.Event]:
    """The event is set by the first signal. A second raises `KeyboardInterrupt`."""
    asked = threading.Event()

    def handle(*_: object) -> None:
        if asked.is_set():
            raise KeyboardInterrupt
        asked.set()
        os.write(2, _NOTICE)  # a handler may not take the locks that print does

    catchable = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    previous = {number: signal.signal(number, handle) for number in catchable}
    try:
        yield asked
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


_RELEASE_EVERY = 25  # steps


class Loop:
    """A subclass says what a step is, and what must be kept to go on from one."""

    def __init__(
        self,
        *,
        config: Config,
        progress: Progress,
        writer: RunWriter,
        learner: Learner,
        source: ModelInfo,
        health: Health,
        examiner: Evaluator | None,
    ) -> None:
        self._config, self._progress, self._writer = config, progress, writer
        self._learner, self._source, self._health, self._examiner = learner, source, health, examiner

    def step(self, step: int) -> dict[str, Any]:
        """Train, and return the step's metrics."""
        raise NotImplementedError

    def plan(self) -> dict[str, str]:
        """What is said at the start, by label. It has `steps`."""
        raise NotImplementedError

    def state(self) -> dict[str, Any]:
        return {}

    def restore(self, state: dict[str, Any]) -> None:
        """Take up what `state` gave."""

    @contextmanager
    def saving_on_fault(self, done: int) -> Iterator[None]:
        """For drawing rows and sampling: in a large file a bad row may be met only then, and a server may be lost."""
        try:
            yield
        except InputError:
            self._save(done)
            raise
        except EngineError as error:
            self._save(done)
            saved = f"Step {done} is saved in {self._writer.run.path}; --resume goes on from it."
            raise EngineError(f"{error}\n{saved}" if done else error) from None
        except Exception as error:
            # A full disk has no room for a checkpoint, and a rank that failed alone would wait for the others.
            if not isinstance(error, OSError) and self._writer.ranks.size == 1:
                self._save(done)
            raise

    def learn(self, groups: Sequence[Group], step: int) -> StepResult:
        self._progress.doing("learning")
        learned = self._learner.learn(groups, step)
        self._history.add(groups)
        for warning in learned.warnings:
            self._progress.warn(warning)
        return learned

    def run(self, history: History, on_step: Callable[[dict[str, Any]], object] | None = None) -> None:
        config, run, ranks = self._config, self._writer.run, self._writer.ranks
        inputs = RunInputs.of(run.info)
        assert inputs is not None
        self._history, self._inputs = history, inputs
        steps, done = config.train.steps, self._resume()
        self._introduce(done)
        with (
            deferred_interrupts() as interrupted,
            open_sinks(config.log if ranks.is_main else LogConfig(), run, self._progress.warn) as self._sinks,
            self._progress.live(done, steps),
            reusing_memory(),
        ):
            # A run that is cut short at its checkpoint has had no last evaluation.
            if done == 0 or (
                done == steps and not ranks.run_on_main(lambda: any(line["step"] == done for line in run.evals))
            ):
                self._evaluate(done)
            for step in range(done + 1, steps + 1):
                line = self._logged_step(step)
                if is_due(step, config.eval.every, steps):
                    with self.saving_on_fault(step):
                        self._evaluate(step)
                with self.saving_on_fault(step):
                    fault = next(filter(None, ranks.gather(self._health.check(line, last=step == steps))), None)
                if fault or step == steps or is_due(step, config.train.save_every, steps):
                    self._save(step)
                if on_step is not None:  # after saving, since it may raise to end the run
                    on_step(line)
                if fault:
                    raise RunError(f"{fault}\nStep {step} is saved in {run.path}; --resume goes on from it.")
                if any(ranks.gather(interrupted.is_set())) and step < steps:
                    self._save(step)
                    raise Stopped(f"Stopped after step {step}. Go on with --out {run.path} --resume.")
            self._progress.doing("saving the model")
            self._save_result()

    def _save_result(self) -> None:
        model = self._learner.result().model

        def fill(folder: Path) -> None:
            save_model(model, self._source, folder)
            self._history.save(folder)

        base = {"base": self._inputs.model["base"]} if self._config.model.lora_rank else {}
        self._writer.result({"step": self._config.train.steps, **base}, fill)

    def _fill_checkpoint(self, folder: Path) -> None:
        save_learner(self._learner, folder)
        if self._writer.ranks.is_main:
            self._history.save(folder)

    def _logged_step(self, step: int) -> dict[str, Any]:
        if step % _RELEASE_EVERY == 0:
            release_memory()
        line = self.step(step)
        self._writer.append("metrics", [line])
        steps, every = self._config.train.steps, self._config.eval.every
        with self.saving_on_fault(step):
            self._sinks.step(line)
            self._progress.stepped(line, steps, (steps - 1) // every - (step - 1) // every + 1 if every else 0)
        return line

    def _evaluate(self, step: int) -> None:
        for line in self._examiner.lines(step, self._learner.policy, self._inputs) if self._examiner else ():
            self._writer.append("evals", [line])
            self._sinks.evaluation(line)
            self._progress.evaluated(line)

    def _save(self, step: int) -> None:
        if step == 0 or self._writer.ranks.run_on_main(lambda: step in self._writer.run.checkpoints):
            return
        self._progress.doing("saving a checkpoint")
        state = {"step": step, **self.state()}
        self._writer.checkpoint(state, self._config.train.keep_checkpoints, self._fill_checkpoint)

    def _resume(self) -> int:
        """The number of steps already taken."""
        if (found := self._writer.rewind()) is None:
            return 0
        folder, state = found
        load_learner(self._learner, folder)
        self.restore(state)
        if self._examiner is not None:
            self._examiner.resume(self._writer.run.evals)
        return int(state["step"])

    def _introduce(self, done: int) -> None:
        policy, plan = self._learner.policy, self.plan()
        weights = sum(weight.numel() for weight in policy.trained().values())
        where = (
            f"{policy.device}"
            + (" in bfloat16" if policy.placement.rounds else "")
            + (f" in {size} processes" if (size := self._writer.ranks.size) > 1 else "")
        )
        lines = {
            "model": f"{self._config.model.name} on {where}, training {weights:,} weights",
            **plan,
            "steps": plan["steps"] + (f"; resuming after step {done}" if done else ""),
            "folder": str(self._writer.run.path),
        }
        self._progress.say("\n".join(f"{label:11}{text}" for label, text in lines.items()))


def is_due(step: int, every: int, last: int) -> bool:
    return every > 0 and (step % every == 0 or step == last)
