"""A real server, started as a user would start it."""

import contextlib
import itertools
import os
import re
import select
import socket
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import aiohttp
import psutil

from support.forked import Forked, can_fork

LAUNCH = [sys.executable, "-m", "samebit.launch_server"]
_PORTS = itertools.count(10000 + os.getpid() % 100 * 200)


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
        # It gives an idle connection up before a server with a short --client-timeout does, or the two would race.
        connector, timeout = aiohttp.TCPConnector(limit=0, keepalive_timeout=0.25), aiohttp.ClientTimeout(total=600)
        return aiohttp.ClientSession(self.url, connector=connector, timeout=timeout, **options)


def children_of(pid, role=r"samebit\.(\w+)\.process"):
    """The ids of a process's scheduler and detokenizer, by role."""
    found = {}
    for child in psutil.Process(pid).children():
        with contextlib.suppress(psutil.NoSuchProcess):  # it has just ended
            found |= dict.fromkeys(re.findall(role, " ".join(child.cmdline())), child.pid)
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


def free_ports(count):
    """From below the range that the system hands out, so that no other program's connection gets one meanwhile."""
    ports = []
    while len(ports) < count:
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port := next(_PORTS))):
            ports.append(port)
    return ports


@contextlib.contextmanager
def running(arguments, popen=subprocess.Popen, **options):
    """Any program, with its standard error in a file."""
    with tempfile.TemporaryDirectory() as folder, open(Path(folder) / "log", "w") as log:
        options = {"cwd": folder, "start_new_session": True, "stdout": log} | options
        with popen([*map(str, arguments)], stderr=log, text=True, **options) as process:
            try:
                yield Server(process, "", "", Path(log.name))
                assert "Traceback" not in (logged := Path(log.name).read_text()), logged
            except BaseException:
                print(*arguments, Path(log.name).read_text()[-4000:])
                raise
            finally:
                process.kill()


def start(model, *flags, command=None, **options):
    """Give a `command` where the imports matter, or the environment that they read. Otherwise they are done already."""
    arguments = ["--model-path", model, "--port", 0, *flags]
    if command is None and can_fork():
        return running(arguments, Forked, stdout=subprocess.PIPE, **options)
    return running([*(command or LAUNCH), *arguments], stdout=subprocess.PIPE, **options)


@contextlib.contextmanager
def launch(model, *flags, **options):
    """Waits until it is ready."""
    with start(model, *flags, **options) as server:
        server.ready_line = server.process.stdout.readline()
        assert server.ready_line.startswith("samebit is ready at "), server.log.read_text()
        server.url = server.ready_line.split()[4]
        yield server
