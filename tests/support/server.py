"""A real server, started as a user would start it."""

import contextlib
import os
import re
import select
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import aiohttp

LAUNCH = [sys.executable, "-m", "samebit.launch_server"]


@dataclass
class Server:
    process: subprocess.Popen
    url: str
    ready_line: str
    log: Path

    @property
    def port(self):
        return int(self.url.rpartition(":")[2])

    def client(self, **options):
        connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout(total=600)
        return aiohttp.ClientSession(self.url, connector=connector, timeout=timeout, **options)


def children_of(pid, role=r"samebit\.(\w+)\._process"):
    """The ids of a process's scheduler and detokenizer, by role."""
    children = [int(c) for task in Path(f"/proc/{pid}/task").iterdir() for c in (task / "children").read_text().split()]
    found = {}
    for child in children:
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):  # it has just ended
            found |= dict.fromkeys(re.findall(role, Path(f"/proc/{child}/cmdline").read_text()), child)
    return found


@contextlib.contextmanager
def watching(children):
    """Yields a function that says whether they all end within so many seconds."""
    assert children
    handles = [os.pidfd_open(pid) for pid in children.values()]
    try:
        yield lambda seconds: all(select.select([handle], [], [], seconds)[0] for handle in handles)
    finally:
        for handle in handles:
            os.close(handle)


@contextlib.contextmanager
def launch(model, *flags, command=LAUNCH, **options):
    with tempfile.TemporaryDirectory() as folder, open(Path(folder) / "log", "w") as log:
        arguments = [*command, "--model-path", str(model), "--port", "0", *map(str, flags)]
        options = {"cwd": folder, "start_new_session": True} | options
        with subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=log, text=True, **options) as process:
            try:
                line = process.stdout.readline()
                assert line.startswith("samebit is ready at "), Path(log.name).read_text()
                yield Server(process, line.split()[4], line, Path(log.name))
                assert "Traceback" not in (logged := Path(log.name).read_text()), logged
            finally:
                process.kill()
