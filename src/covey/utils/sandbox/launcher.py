"""The first program in a sandbox. It is passed to `python -c`, so it imports nothing of Covey's.

It reads a job from the control socket, and forks. The child takes on the limits, says "ready" and runs the job.
The parent is process 1, whose exit ends all that is in the sandbox. It exits when the child does, or when the control
socket closes, as it does however the trainer dies.
"""

import _signal as signal  # `signal` imports `enum`, which is slow for a program started once per test
import marshal
import os
import resource
import site
import sys

_PR_SET_SECCOMP, _SECCOMP_MODE_FILTER = 22, 2


def main() -> None:
    control, *unused = map(int, sys.argv[1:])
    del sys.argv[1:]
    with open(control, "rb", closefd=False) as file:
        job = marshal.loads(file.read(int(file.readline())))
    if child := os.fork():
        supervise(child, control)
    if job["user"] is not None:
        switch_user(job["user"])
    if job["filter"]:
        install_filter(job["filter"])
    set_limits(job["limits"])
    os.write(control, b"ready")
    for descriptor in (control, *unused):
        os.closerange(descriptor, descriptor + 1)  # `close`, but silent if bubblewrap has closed it
    run(job["source"])


def supervise(child: int, control: int) -> None:
    def exit_with_child(*_: object) -> None:
        ended, status = os.waitpid(child, os.WNOHANG)
        if ended:
            code = os.waitstatus_to_exitcode(status)
            os._exit(code if code >= 0 else 128 - code)

    signal.signal(signal.SIGCHLD, exit_with_child)
    exit_with_child()
    try:
        os.read(control, 1)  # raises if the trainer died before it had read "ready"
    finally:
        kill_all(child)


def kill_all(child: int) -> None:
    """Exit. In unsafe mode this is not process 1, so the program and any children of its own are killed first."""
    try:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)
        os.kill(0, signal.SIGKILL)
    finally:
        os._exit(1)


def switch_user(user: int) -> None:
    os.setgroups([])
    os.setgid(user)
    os.setuid(user)


def install_filter(seccomp_filter: bytes) -> None:
    import ctypes

    class Program(ctypes.Structure):
        _fields_ = (("length", ctypes.c_ushort), ("instructions", ctypes.c_char_p))

    program = Program(len(seccomp_filter) // 8, seccomp_filter)
    libc = ctypes.CDLL(None, use_errno=True)
    if libc.prctl(_PR_SET_SECCOMP, ctypes.c_ulong(_SECCOMP_MODE_FILTER), ctypes.byref(program)):
        raise OSError(ctypes.get_errno(), "the kernel refused the seccomp filter")


def set_limits(limits: dict[str, int]) -> None:
    for name, wanted in limits.items():
        kind = getattr(resource, name)
        ceiling = resource.getrlimit(kind)[1]
        value = wanted if ceiling == resource.RLIM_INFINITY else min(wanted, ceiling)
        resource.setrlimit(kind, (value, value))
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)  # Python ignores it, and a program could print for ever


def run(source: str) -> None:
    site.setquit()  # `exit` and `quit`, which -S leaves out
    module = sys.modules["__main__"] = type(sys)("__main__")
    exec(compile(source, "<program>", "exec"), vars(module))


if __name__ == "__main__":
    main()
