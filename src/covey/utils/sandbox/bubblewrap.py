"""The sandbox's restrictions: bubblewrap's options, and a seccomp filter of system calls.

The system calls that sandboxed code may not make, as a classic BPF program for seccomp.

Memory limits count one process's address space. So a program may start threads but not processes, and may not keep
memory outside its address space. It is also denied some large parts of the kernel that it has no use for.
"""

import errno
import functools
import json
import os
import socket
import struct
import sys
import sysconfig
from pathlib import Path

SCRATCH = "/tmp"
NOBODY = 65534

_SYSTEM_LIBRARIES = ("/lib", "/lib64", "/usr/lib", "/usr/lib64", "/etc/ld.so.cache")
_DEVICES = ("/dev/null", "/dev/zero", "/dev/urandom")


def interpreter() -> str:
    """The Python that a virtual environment was made from, since the environment may be in the user's project."""
    return os.path.realpath(getattr(sys, "_base_executable", sys.executable))


def library_folder() -> str:
    return os.path.realpath(os.path.join(sys.base_prefix, sys.platlibdir))


def options(scratch_bytes: int) -> list[str]:
    return [
        *("--unshare-all", "--unshare-user", "--hostname", "sandbox", "--cap-drop", "ALL"),
        *("--die-with-parent", "--new-session", "--as-pid-1"),
        *("--setenv", "LD_LIBRARY_PATH", library_folder()),
        # Before Python's own files, which may lie under it.
        *("--perms", "1777", "--size", str(scratch_bytes), "--tmpfs", SCRATCH, "--chdir", SCRATCH),
        *_python_mounts(),
        *("--dir", "/dev"),
        *(word for device in _DEVICES for word in ("--dev-bind", device, device)),
        *("--remount-ro", "/"),
    ]


@functools.cache
def _python_mounts() -> tuple[str, ...]:
    """The interpreter, its standard library and the shared libraries, without the installed packages."""
    standard_library = os.path.realpath(sysconfig.get_path("stdlib"))
    words: list[str] = []
    for path in dict.fromkeys([*_SYSTEM_LIBRARIES, library_folder(), standard_library, interpreter()]):
        if os.path.exists(path):
            # Left to itself, bubblewrap makes parent folders that only root can enter.
            words += ["--dir", os.path.dirname(path), "--ro-bind", path, path]
    for name in ("site-packages", "dist-packages"):
        if os.path.isdir(packages := os.path.join(standard_library, name)):
            words += ["--tmpfs", packages, "--remount-ro", packages]
    return tuple(words)


def must_leave_root() -> bool:
    """Root is exempt from the limit on threads. The root of a container with one user is not, and cannot leave."""
    if os.getuid() != 0:
        return False
    ranges = [line.split() for line in Path("/proc/self/uid_map").read_text().splitlines()]
    return any(int(first) <= NOBODY < int(first) + int(count) for first, _, count in ranges)


def leave_root_options(report: int, resume: int) -> list[str]:
    """Bubblewrap maps one user only. These make it wait for `map_nobody`, and let the launcher change user."""
    capabilities = ("CAP_SETUID", "CAP_SETGID", "CAP_KILL")
    return [
        *("--info-fd", str(report), "--userns-block-fd", str(resume)),
        *(word for name in capabilities for word in ("--cap-add", name)),
    ]


def map_nobody(report: socket.socket, resume: socket.socket) -> None:
    with report.makefile("rb") as file:
        pid = json.load(file)["child-pid"]
    for name, own in (("uid_map", os.getuid()), ("gid_map", os.getgid())):
        Path(f"/proc/{pid}/{name}").write_text("".join(f"{id_} {id_} 1\n" for id_ in {own, NOBODY}))
    resume.sendall(b"1")


MACHINES = ("x86_64", "aarch64")

# Each pair is in the order of MACHINES. None where a machine lacks the call.
_AUDIT_ARCH = (0xC000003E, 0xC00000B7)
_CLONE = (56, 220)
_REFUSED = {
    "fork": (57, None),
    "vfork": (58, None),
    "unshare": (272, 97),
    "ptrace": (101, 117),
    "process_vm_readv": (310, 270),
    "process_vm_writev": (311, 271),
    "socket": (41, 198),
    "shmget": (29, 194),
    "semget": (64, 190),
    "msgget": (68, 186),
    "memfd_create": (319, 279),
    "fallocate": (285, 47),
    "add_key": (248, 217),
    "request_key": (249, 218),
    "keyctl": (250, 219),
    "bpf": (321, 280),
    "perf_event_open": (298, 241),
    "userfaultfd": (323, 282),
}
_FIRST_RECENT_CALL = 424
"""Calls from here up (io_uring, clone3, the x32 ABI) seem not to exist, and the C library falls back on older ones."""
_CLONE_THREAD = 0x10000

_LOAD, _IF_EQUAL, _IF_AT_LEAST, _IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x35, 0x45, 0x06
_NUMBER, _ARCH, _FIRST_ARGUMENT = 0, 4, 16  # offsets in struct seccomp_data
_ALLOW, _KILL, _ERRNO = 0x7FFF0000, 0x80000000, 0x00050000


def program(machine: str) -> bytes:
    column = MACHINES.index(machine)
    refused = [number for numbers in _REFUSED.values() if (number := numbers[column]) is not None]
    steps = [
        _step(_LOAD, _ARCH),
        _return_unless(_IF_EQUAL, _AUDIT_ARCH[column], _KILL),
        _step(_LOAD, _NUMBER),
        _return_if(_IF_AT_LEAST, _FIRST_RECENT_CALL, _ERRNO | errno.ENOSYS),
        *(_return_if(_IF_EQUAL, number, _ERRNO | errno.EPERM) for number in refused),
        _return_unless(_IF_EQUAL, _CLONE[column], _ALLOW),
        _step(_LOAD, _FIRST_ARGUMENT),
        _return_if(_IF_ANY_BIT, _CLONE_THREAD, _ALLOW),
        _step(_RETURN, _ERRNO | errno.EPERM),
    ]
    return b"".join(steps)


def _return_if(test: int, operand: int, action: int) -> bytes:
    return _step(test, operand, skip_if_false=1) + _step(_RETURN, action)


def _return_unless(test: int, operand: int, action: int) -> bytes:
    return _step(test, operand, skip_if_true=1) + _step(_RETURN, action)


def _step(code: int, operand: int, skip_if_true: int = 0, skip_if_false: int = 0) -> bytes:
    return struct.pack("=HBBI", code, skip_if_true, skip_if_false, operand)
