"""Runs untrusted Python in a sandbox, with limits on time, memory and output."""

import marshal
import os
import platform
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from covey.errors import RunError
from covey.utils.sandbox import bubblewrap, seccomp

__all__ = ["Sandbox", "SandboxError", "SandboxResult"]


_MB = 2**20
_START_SECONDS = 30.0
_STOP_SECONDS = 2.0
_OPEN_FILES = 64
_LAUNCHER = Path(__file__).with_name("launcher.py").read_text(encoding="utf-8")
_READY = b"ready"
_PYTHON_OPTIONS = ("-S", "-P", "-B", "-X", "utf8", "-X", "int_max_str_digits=0")
# Fixed hashes make the order of a set repeatable. Each malloc arena would take 64 MB of the address space.
_ENVIRONMENT = {"PYTHONHASHSEED": "0", "MALLOC_ARENA_MAX": "1"}

Stream = IO[bytes] | socket.socket


class SandboxError(RunError):
    """The sandbox did not start. This says nothing about the program that was to run in it."""


@dataclass(frozen=True, kw_only=True)
class SandboxResult:
    """The exit code and output of a sandboxed program."""

    exit_code: int | None
    """The exit code, which is 128 + N after signal N, or None after a timeout."""
    stdout: str
    stderr: str


class SandboxProcess:
    """A running sandboxed program."""

    def __init__(self, popen: subprocess.Popen[bytes], control: socket.socket) -> None:
        self._popen = popen
        self._control = control

    def wait(self, seconds: float) -> int | None:
        """Return the exit code, or None if the program is still running after `seconds`."""
        self._control.settimeout(seconds)
        try:
            self._control.recv(1)  # closes on exit, which Popen.wait would only poll for
        except TimeoutError:
            return None
        return self._popen.wait()

    def stop(self) -> None:
        with suppress(OSError):
            self._control.shutdown(socket.SHUT_WR)
            self.wait(_STOP_SECONDS)
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._popen.pid, signal.SIGKILL)
        self._popen.wait()


@dataclass(frozen=True, kw_only=True)
class Sandbox:
    """Runs Python as one process with the standard library, an empty scratch folder and nothing else."""

    memory_mb: int = 1024
    output_mb: int = 16
    """The size limit of stdout, stderr and each scratch file. Writing more ends the program."""
    scratch_mb: int = 64
    threads: int = 32
    unsafe: bool = False
    """Run as an ordinary process of this user. Only time, output and (on Linux) memory are limited."""

    def run(self, source: str, stdin: str = "", *, seconds: float) -> SandboxResult:
        """Run a program until it exits or `seconds` have passed."""
        # Files, not pipes: nothing can block, the limit on file size caps output, and `os.fstat(0)` gives a size.
        with (
            tempfile.TemporaryFile() as input_file,
            tempfile.TemporaryFile() as out,
            tempfile.TemporaryFile() as errors,
        ):
            input_file.write(stdin.encode(errors="replace"))
            input_file.seek(0)
            with self.start(source, stdin=input_file, stdout=out, stderr=errors) as process:
                exit_code = process.wait(seconds)
            return SandboxResult(exit_code=exit_code, stdout=_text(out), stderr=_text(errors))

    @contextmanager
    def start(
        self, source: str, *, stdin: Stream, stdout: Stream | None = None, stderr: IO[bytes] | None = None
    ) -> Iterator[SandboxProcess]:
        """Start a program on the given streams. It has no time limit, and is killed when the block ends."""
        with ExitStack() as stack:
            stderr = stderr or stack.enter_context(tempfile.TemporaryFile())
            streams = {"stdin": stdin, "stdout": stdout or subprocess.DEVNULL, "stderr": stderr}
            try:
                process = self._launch(source, streams, stack)
            except (OSError, ValueError) as error:
                cause = _text(stderr).strip().rpartition("\n")[2] or error
                raise SandboxError(f"the sandbox did not start: {cause}") from error
            yield process

    def check(self) -> None:
        """Raise `SandboxError` with the cause if programs cannot run here."""
        result = self.run("import json, random", seconds=_START_SECONDS)
        if result.exit_code != 0:
            cause = result.stderr.strip().rpartition("\n")[2] or f"exit code {result.exit_code}"
            raise SandboxError(f"Python does not run in the sandbox: {cause}")

    def _launch(self, source: str, streams: dict[str, Any], stack: ExitStack) -> SandboxProcess:
        leave_root = not self.unsafe and sys.platform == "linux" and bubblewrap.must_leave_root()
        with ExitStack() as child_ends:
            control, control_fd = _channel(stack, child_ends)
            command, descriptors = self._wrapper(), [control_fd]
            if leave_root:
                report, report_fd = _channel(stack, child_ends)
                resume, resume_fd = _channel(stack, child_ends)
                command += bubblewrap.leave_root_options(report_fd, resume_fd)
                descriptors += [report_fd, resume_fd]
            command += [bubblewrap.interpreter(), *_PYTHON_OPTIONS, "-c", _LAUNCHER, *map(str, descriptors)]
            folder = stack.enter_context(tempfile.TemporaryDirectory()) if self.unsafe else "/"
            popen = subprocess.Popen(
                command, env=_ENVIRONMENT, cwd=folder, pass_fds=descriptors, start_new_session=True, **streams
            )
        process = SandboxProcess(popen, control)
        stack.callback(process.stop)
        if leave_root:
            bubblewrap.map_nobody(report, resume)
        job = self._job(source, bubblewrap.NOBODY if leave_root else None)
        control.sendall(b"%d\n%b" % (len(job), job))
        if control.recv(len(_READY)) != _READY:
            raise OSError("it exited without a message")
        return process

    def _wrapper(self) -> list[str]:
        if self.unsafe:
            return []
        if sys.platform != "linux" or platform.machine() not in seccomp.MACHINES:
            raise SandboxError(f"the sandbox needs Linux on {' or '.join(seccomp.MACHINES)}")
        if (bwrap := shutil.which("bwrap")) is None:
            raise SandboxError("bwrap is not installed")
        return [bwrap, *bubblewrap.options(self.scratch_mb * _MB)]

    def _job(self, source: str, user: int | None) -> bytes:
        limits = {"RLIMIT_FSIZE": self.output_mb * _MB, "RLIMIT_NOFILE": _OPEN_FILES, "RLIMIT_CORE": 0}
        if sys.platform == "linux":
            limits["RLIMIT_AS"] = self.memory_mb * _MB
        if not self.unsafe:
            limits["RLIMIT_NPROC"] = self.threads
        syscall_filter = b"" if self.unsafe else seccomp.program(platform.machine())
        return marshal.dumps({"source": source, "user": user, "limits": limits, "filter": syscall_filter})


def _channel(parent_ends: ExitStack, child_ends: ExitStack) -> tuple[socket.socket, int]:
    """Create a socket pair, and return our end and the descriptor of the child's."""
    parent, child = socket.socketpair()
    parent.settimeout(_START_SECONDS)
    return parent_ends.enter_context(parent), child_ends.enter_context(child).fileno()


def _text(file: IO[bytes]) -> str:
    file.seek(0)
    return file.read().decode(errors="replace")
