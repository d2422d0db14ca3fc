"""Builds the bubblewrap options that isolate sandboxed code from the user's files, network and processes."""

import functools
import json
import os
import socket
import sys
import sysconfig
from collections.abc import Iterable
from pathlib import Path

SCRATCH = "/tmp"
NOBODY = 65534

_SYSTEM_LIBRARIES = ("/lib", "/lib64", "/usr/lib", "/usr/lib64", "/etc/ld.so.cache")
_DEVICES = ("/dev/null", "/dev/zero", "/dev/urandom")


def interpreter() -> str:
    """Return the base Python interpreter, since a virtual environment may lie inside the user's project."""
    return os.path.realpath(getattr(sys, "_base_executable", sys.executable))


def _library_folder() -> str:
    return os.path.realpath(os.path.join(sys.base_prefix, sys.platlibdir))


def options(scratch_bytes: int, read_only: Iterable[str] = ()) -> list[str]:
    """Return the options for a sandbox with a scratch folder of `scratch_bytes`, which also shows these paths."""
    return [
        *("--unshare-all", "--unshare-user", "--hostname", "sandbox", "--cap-drop", "ALL"),
        *("--die-with-parent", "--new-session", "--as-pid-1"),
        *("--setenv", "LD_LIBRARY_PATH", _library_folder()),
        # Before Python's own files, which may lie under it.
        *("--perms", "1777", "--size", str(scratch_bytes), "--tmpfs", SCRATCH, "--chdir", SCRATCH),
        *_python_mounts(),
        *_mounts(read_only),
        *("--dir", "/dev"),
        *(argument for device in _DEVICES for argument in ("--dev-bind", device, device)),
        *("--remount-ro", "/"),
    ]


@functools.cache
def _python_mounts() -> tuple[str, ...]:
    """Return options that mount the interpreter and its libraries, but not the installed packages."""
    standard_library = os.path.realpath(sysconfig.get_path("stdlib"))
    arguments = _mounts([*_SYSTEM_LIBRARIES, _library_folder(), standard_library, interpreter()])
    for name in ("site-packages", "dist-packages"):
        if os.path.isdir(packages := os.path.join(standard_library, name)):
            arguments += ["--tmpfs", packages, "--remount-ro", packages]
    return tuple(arguments)


def _mounts(paths: Iterable[str]) -> list[str]:
    # Left to itself, bubblewrap makes parent folders that only root can enter.
    present = filter(os.path.exists, dict.fromkeys(paths))
    return [word for path in present for word in ("--dir", os.path.dirname(path), "--ro-bind", path, path)]


def must_leave_root() -> bool:
    """Whether the sandbox must switch from root, which is exempt from the thread limit, to `nobody`.

    The root of a container with a single user is not exempt, and cannot switch.
    """
    if os.getuid() != 0:
        return False
    ranges = [line.split() for line in Path("/proc/self/uid_map").read_text().splitlines()]
    return any(int(first) <= NOBODY < int(first) + int(count) for first, _, count in ranges)


def leave_root_options(report: int, resume: int) -> list[str]:
    """Return options that make bubblewrap wait for `map_nobody`, and let the launcher change user."""
    capabilities = ("CAP_SETUID", "CAP_SETGID", "CAP_KILL")
    return [
        *("--info-fd", str(report), "--userns-block-fd", str(resume)),
        *(argument for name in capabilities for argument in ("--cap-add", name)),
    ]


def map_nobody(report: socket.socket, resume: socket.socket) -> None:
    """Add `nobody` to the sandbox's user namespace, since bubblewrap maps only one user, and let it resume."""
    with report.makefile("rb") as file:
        pid = json.load(file)["child-pid"]
    for name, own in (("uid_map", os.getuid()), ("gid_map", os.getgid())):
        Path(f"/proc/{pid}/{name}").write_text("".join(f"{id_} {id_} 1\n" for id_ in {own, NOBODY}))
    resume.sendall(b"1")
