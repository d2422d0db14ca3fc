"""Tunes memory management for a job: glibc's allocator, where there is one, and Python's garbage collector."""

import ctypes
import gc
import platform
from collections.abc import Iterator
from contextlib import contextmanager

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4
_OBJECTS_PER_COLLECTION = 50_000
_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


@contextmanager
def reusing_memory() -> Iterator[None]:
    """Stop glibc from returning large blocks to the system, which has to fault them in again page by page.

    Every step frees and allocates the same gigabytes, and on a CPU those faults can take a fifth of its time.
    """
    _set_options(trim_threshold=-1, mmap_max=0)
    try:
        yield
    finally:
        _set_options(trim_threshold=2**26, mmap_max=2**16)
        release_memory()


@contextmanager
def collecting_rarely() -> Iterator[None]:
    """Look for reference cycles less often. Each full search walks through all of torch's and transformers' objects."""
    before = gc.get_threshold()
    gc.set_threshold(before[0] and max(before[0], _OBJECTS_PER_COLLECTION))  # 0 means never
    try:
        yield
    finally:
        gc.set_threshold(*before)


def release_memory() -> None:
    """Return free heap memory to the system. Calling this occasionally limits fragmentation."""
    if _GLIBC is not None:
        _GLIBC.malloc_trim(0)


def _set_options(trim_threshold: int, mmap_max: int) -> None:
    if _GLIBC is not None:
        _GLIBC.mallopt(_M_TRIM_THRESHOLD, trim_threshold)
        _GLIBC.mallopt(_M_MMAP_MAX, mmap_max)
