"""Process groups that cannot outlive this process."""

import contextlib
import os
import signal
import subprocess
import weakref
from typing import IO

# It waits for a pipe that only we hold, then kills its process group. So however we die, a worker dies too, even
# inside a C call. PR_SET_PDEATHSIG would spare the worker's children, and fire when the starting thread ends.
_SCRIPT = "trap '' HUP INT TERM; read line; kill -s KILL 0"

_lifelines: weakref.WeakSet[IO[bytes]] = weakref.WeakSet()


class ProcessGuard:
    """Start workers in its `group`, which Ctrl-C at the terminal does not reach."""

    def __init__(self) -> None:
        self._process = subprocess.Popen(["/bin/sh", "-c", _SCRIPT], stdin=subprocess.PIPE, process_group=0)
        assert self._process.stdin is not None
        self._lifeline, self.group = self._process.stdin, self._process.pid
        _lifelines.add(self._lifeline)

    def close(self) -> None:
        """Kill the group."""
        if self._process.returncode is None:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self.group, signal.SIGKILL)
            self._process.wait()
        self._lifeline.close()


def _drop_lifelines() -> None:
    for lifeline in _lifelines:
        lifeline.close()


os.register_at_fork(after_in_child=_drop_lifelines)  # or a fork of ours would keep the workers alive
