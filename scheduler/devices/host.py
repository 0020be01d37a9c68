"""How much of the machine this process may use, within the limits of its cgroup and of those above it."""

import math
import os
from collections.abc import Callable, Iterator
from pathlib import Path

_PROC = Path("/proc")
_CGROUPS = Path("/sys/fs/cgroup")


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for group in _groups("cpu"):
        match _words(group / "cpu.max") or _words(group / "cpu.cfs_quota_us") + _words(group / "cpu.cfs_period_us"):
            case [quota, period] if quota.isdecimal():  # otherwise "max", or -1
                cores = min(cores, math.ceil(int(quota) / int(period)))
    return cores


def free_memory() -> int:
    """In bytes. The page cache counts as free, since the system gives it up."""
    available = _entry(_PROC / "meminfo", "MemAvailable:")
    free = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if available is None else available * 1024
    for group in _groups("memory"):
        match _words(group / "memory.max") or _words(group / "memory.limit_in_bytes"):
            case [limit] if limit.isdecimal():
                used = _entry(group / "memory.stat", "anon") or _entry(group / "memory.stat", "total_rss") or 0
                free = min(free, max(0, int(limit) - used))
    return free


def _groups(controller: str) -> Iterator[Path]:
    """In version 2 or 1. A container may see its own group at the root, and then the folders below do not exist."""
    for line in _text(_PROC / "self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if controllers == "" or controller in controllers.split(","):
            own = Path(name.lstrip("/"))
            yield from (_CGROUPS / (controllers and controller) / level for level in (own, *own.parents))


def _text(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""


def _words(path: Path) -> list[str]:
    return _text(path).split()


def _entry(path: Path, name: str) -> int | None:
    words = _words(path)
    return int(words[words.index(name) + 1]) if name in words else None


def is_out_of_memory(error: BaseException) -> bool:
    """torch has a class for a GPU's memory, and only the driver's words for pinned host memory."""
    of_torch = type(error).__name__ == "OutOfMemoryError" or "CUDA error: out of memory" in str(error)
    return isinstance(error, MemoryError) or of_torch


def fits(allocate: Callable[[], None]) -> bool:
    """Whether it finds the memory that it needs. If not, no traceback is left to hold what it did get."""
    try:
        allocate()
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        return False
    return True
