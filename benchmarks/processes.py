"""What a server's processes use together."""

from pathlib import Path

import psutil

ROLES = "frontend", "scheduler", "detokenizer"


def family(pid: int) -> list[psutil.Process]:
    """A process and all below it."""
    own = psutil.Process(pid)
    return [own, *own.children(recursive=True)]


def cpu_seconds(pid: int) -> dict[str, float]:
    """Of each role, with its own children. The first process is the frontend."""
    own = psutil.Process(pid)
    seconds = dict.fromkeys(ROLES, 0.0) | {"frontend": sum(own.cpu_times()[:2])}
    for child in own.children():
        role = "detokenizer" if "detokenizer" in child.cmdline()[-1] else "scheduler"
        seconds[role] += sum(sum(one.cpu_times()[:2]) for one in family(child.pid))
    return seconds


def megabytes(pid: int, file: str, entry: str) -> float:
    """Of an entry in a file under /proc, since psutil does not tell the peak."""
    lines = (line for one in family(pid) for line in Path(f"/proc/{one.pid}/{file}").read_text().splitlines())
    return sum(int(line.split()[1]) for line in lines if line.startswith(f"{entry}:")) * 1024 / 1e6
