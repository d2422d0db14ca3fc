"""A worker process as the trainer sees it: start it, talk to it, measure it, kill it."""

import contextlib
import os
import pickle
import signal
import socket
import subprocess
import sys
from typing import Any

from covey.errors import InputError
from covey.guard import ProcessGuard
from covey.rewards import worker

# A fresh interpreter: multiprocessing would rerun the user's script, and a fork would inherit the model.
_WORKER = "import sys; sys.path[:] = sys.argv[2:]; from covey.rewards.worker import serve; serve(int(sys.argv[1]))"

_TRANSFER_SECONDS = 120.0


class WorkerProcess:
    """It has a process group of its own, which Ctrl-C at the terminal does not reach."""

    def __init__(self) -> None:
        if worker.is_serving:
            raise InputError('it starts Covey when imported: put that under `if __name__ == "__main__":`')
        self._guard = ProcessGuard()
        self.channel, theirs = socket.socketpair()
        self.channel.settimeout(_TRANSFER_SECONDS)
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-u", "-c", _WORKER, str(theirs.fileno()), *map(str, sys.path)],
                stdin=subprocess.DEVNULL,
                stdout=2,  # our stdout is for results
                pass_fds=[theirs.fileno()],
                process_group=self._guard.group,
                env={"PYTHONHASHSEED": "0", **os.environ},  # so that all workers, and a resumed run's, agree
            )

    def send(self, message: bytes) -> None:
        worker.send(self.channel, message)

    def receive(self) -> Any:
        return pickle.loads(worker.receive(self.channel))

    def has_ended(self) -> bool:
        return self._process.poll() is not None

    def how_it_ended(self) -> str:
        try:
            status = self._process.wait(1.0)
        except subprocess.TimeoutExpired:
            return "its worker stopped answering"
        if status < 0:
            return f"its worker was ended by signal {-status} ({signal.strsignal(-status)})"
        return f"its worker exited with status {status}"

    def memory(self) -> int:
        """Resident bytes, or 0 where there is no /proc to ask."""
        try:
            with open(f"/proc/{self._process.pid}/statm") as file:
                return int(file.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")
        except (OSError, IndexError):
            return 0

    def end(self, *, grace: float) -> None:
        """Kill it and its process group, after `grace` seconds in which it may leave by itself and flush its files."""
        self.channel.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(grace)
        self._guard.close()
        self._process.kill()  # in case it left the group
        self._process.wait()
