"""How much memory there is, and what running out of it looks like."""

import contextlib
import gc
import resource
import sys
from collections.abc import Iterator
from pathlib import Path

import psutil
import torch

from covey.errors import RunError
from covey.utils.malloc import release_memory

# Only CUDA's allocator has an exception of its own.
_OUT_OF_MEMORY = ("can't allocate memory", "not enough memory", "out of memory", "bad_alloc", "_ALLOC_FAILED")

# By the controller's name in /proc/self/cgroup: the folder, the limit, the usage, and the prefix of the statistics.
_CGROUP_FILES = {
    "memory": ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
    "": ("", "memory.max", "memory.current", ""),
}


def free_memory(device: torch.device) -> int:
    """The bytes that this process can still take there. Swap does not count."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    rooms = [psutil.virtual_memory().available, *cgroup_rooms()]
    if (limit := resource.getrlimit(resource.RLIMIT_AS)[0]) != resource.RLIM_INFINITY:
        rooms.append(limit - psutil.Process().memory_info().vms)
    return max(0, min(rooms))


def free_memory_after_loading(weights: int, device: torch.device) -> int:
    """What is free once this many bytes of loaded weights are the process's own.

    Float32 weights are mapped from their file, and pass for free memory until the first update writes to them.
    """
    if device.type != "cpu":
        return free_memory(device)
    own = psutil.Process().memory_info()
    return free_memory(device) - max(0, weights - (own.rss - getattr(own, "shared", 0)))


def held_memory(device: torch.device) -> int:
    """The bytes that this process and its reward workers hold there now."""
    if device.type == "cuda":
        return torch.cuda.memory_allocated(device)
    return psutil.Process().memory_info().rss + _workers_memory()


def peak_memory(device: torch.device) -> int:
    """The most that this process has held there since it started, and what its workers hold now."""
    if device.type == "cuda":
        return torch.cuda.max_memory_reserved(device)
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit + _workers_memory()


def cgroup_rooms(root: Path = Path("/")) -> Iterator[int]:
    """What is left under each limit on this process's control group and its ancestors, in v1 or v2."""
    try:
        memberships = [line.split(":", 2) for line in (root / "proc/self/cgroup").read_text().splitlines()]
    except OSError:
        return
    for _, controllers, path in memberships:
        for controller in _CGROUP_FILES.keys() & controllers.split(","):
            mount, *files = _CGROUP_FILES[controller]
            own = Path(path.lstrip("/"))
            for group in (own, *own.parents):
                # A container may see only its own group, as the root; and no limit reads as "max".
                with contextlib.suppress(OSError, ValueError):
                    yield _room(root / "sys/fs/cgroup" / mount / group, *files)


def _room(group: Path, limit: str, usage: str, prefix: str) -> int:
    room = int((group / limit).read_text()) - int((group / usage).read_text())
    statistics = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
    # Cached files count as used, but the kernel drops them before it kills anything.
    return room + sum(int(statistics.get(f"{prefix}{kind}_file", 0)) for kind in ("active", "inactive"))


def _workers_memory() -> int:
    total = 0
    for worker in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            total += worker.memory_info().rss
    return total


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    from_torch = isinstance(error, RuntimeError) and not isinstance(error, RunError)
    return from_torch and any(words in str(error) for words in _OUT_OF_MEMORY)


@contextlib.contextmanager
def explaining_out_of_memory(message: str) -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if is_out_of_memory(error):
            raise RunError(message) from None
        raise


def reclaim_memory() -> None:
    """After a failed pass. Call it outside the `except` block, whose traceback holds the pass's tensors."""
    gc.collect()
    torch.cuda.empty_cache()
    release_memory()
