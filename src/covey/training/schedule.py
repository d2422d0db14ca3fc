"""When a run evaluates, saves a checkpoint and stops."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

_INTERRUPT_NOTICE = b"\nStopping after this step, with a checkpoint. Interrupt again to stop at once.\n"


@dataclass(frozen=True, kw_only=True)
class Schedule:
    """The steps after which a run evaluates and saves. Steps count from 1, and an interval of 0 means never."""

    steps: int
    eval_every: int
    save_every: int
    first: int = 0
    """The step after which the run's own training begins, which is above 0 for a branch."""

    def evaluates_at(self, step: int) -> bool:
        return self.eval_every > 0 and (step % self.eval_every == 0 or step in (self.first, self.steps))

    def saves_at(self, step: int) -> bool:
        """Return whether a checkpoint is due. The last step always gets one."""
        return step == self.steps or (self.save_every > 0 and step % self.save_every == 0)

    def evaluations_from(self, step: int) -> int:
        """Return how many evaluations are due at this step or later."""
        return (self.steps - 1) // self.eval_every - (step - 1) // self.eval_every + 1 if self.eval_every else 0


@contextmanager
def deferred_interrupts() -> Iterator[threading.Event]:
    """Yield an event that the first Ctrl-C or SIGTERM sets. A second signal raises `KeyboardInterrupt`."""
    interrupted = threading.Event()

    def handle(*_: object) -> None:
        if interrupted.is_set():
            raise KeyboardInterrupt
        interrupted.set()
        os.write(2, _INTERRUPT_NOTICE)  # a signal handler must not take the locks that print does

    catchable = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    previous = {number: signal.signal(number, handle) for number in catchable}
    try:
        yield interrupted
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
