"""Builds the seccomp filter, a classic BPF program, that denies system calls to sandboxed code.

Memory limits count one process's address space. So a program may start threads but not processes, and may not keep
memory outside its address space. It is also denied some large parts of the kernel that it has no use for.
"""

import errno
import struct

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
    """Return the filter for one of `MACHINES`, as packed BPF instructions."""
    column = MACHINES.index(machine)
    refused = [number for numbers in _REFUSED.values() if (number := numbers[column]) is not None]
    instructions = [
        _instruction(_LOAD, _ARCH),
        _return_unless(_IF_EQUAL, _AUDIT_ARCH[column], _KILL),
        _instruction(_LOAD, _NUMBER),
        _return_if(_IF_AT_LEAST, _FIRST_RECENT_CALL, _ERRNO | errno.ENOSYS),
        *(_return_if(_IF_EQUAL, number, _ERRNO | errno.EPERM) for number in refused),
        _return_unless(_IF_EQUAL, _CLONE[column], _ALLOW),
        _instruction(_LOAD, _FIRST_ARGUMENT),
        _return_if(_IF_ANY_BIT, _CLONE_THREAD, _ALLOW),
        _instruction(_RETURN, _ERRNO | errno.EPERM),
    ]
    return b"".join(instructions)


def _return_if(test: int, operand: int, action: int) -> bytes:
    return _instruction(test, operand, skip_if_false=1) + _instruction(_RETURN, action)


def _return_unless(test: int, operand: int, action: int) -> bytes:
    return _instruction(test, operand, skip_if_true=1) + _instruction(_RETURN, action)


def _instruction(code: int, operand: int, skip_if_true: int = 0, skip_if_false: int = 0) -> bytes:
    return struct.pack("=HBBI", code, skip_if_true, skip_if_false, operand)
