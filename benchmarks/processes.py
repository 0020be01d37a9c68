"""What a server's processes use, summed from /proc."""

from pathlib import Path


def family(pid: int) -> list[Path]:
    """The folders of a process and of all below it."""
    own = Path(f"/proc/{pid}")
    children = (child for file in own.glob("task/*/children") for child in file.read_text().split())
    return [own, *(folder for child in children for folder in family(int(child)))]


def cpu_seconds(pid: int) -> float:
    threads = (file for folder in family(pid) for file in folder.glob("task/*/schedstat"))
    return sum(int(file.read_text().split()[0]) for file in threads) / 1e9


def megabytes(pid: int, file: str, entry: str) -> float:
    lines = (line for folder in family(pid) for line in (folder / file).read_text().splitlines())
    return sum(int(line.split()[1]) for line in lines if line.startswith(f"{entry}:")) * 1024 / 1e6
