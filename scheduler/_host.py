"""How much of the machine this process may use, within a container's (cgroup v2) limits."""

import math
import os
from pathlib import Path

_CGROUP = Path("/sys/fs/cgroup")


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    match _words(_CGROUP / "cpu.max"):
        case [quota, period] if quota != "max":
            return min(cores, math.ceil(int(quota) / int(period)))
    return cores


def free_memory() -> int:
    """In bytes. The page cache counts as free, since the system gives it up."""
    available = _entry(Path("/proc/meminfo"), "MemAvailable:")
    free = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if available is None else available * 1024
    match _words(_CGROUP / "memory.max"):
        case [limit] if limit != "max":
            return min(free, int(limit) - (_entry(_CGROUP / "memory.stat", "anon") or 0))
    return free


def _words(path: Path) -> list[str]:
    return path.read_text().split() if path.exists() else []


def _entry(path: Path, name: str) -> int | None:
    words = _words(path)
    return int(words[words.index(name) + 1]) if name in words else None
