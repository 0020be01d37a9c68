"""A real server, started as a user would start it."""

import contextlib
import re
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

    def client(self):
        return aiohttp.ClientSession(self.url, timeout=aiohttp.ClientTimeout(total=600))

    def children(self):
        """Process ids by role."""
        pid = self.process.pid
        children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
        commands = {int(child): Path(f"/proc/{child}/cmdline").read_text() for child in children}
        return {re.search(r"samebit\.(\w+)", command)[1]: child for child, command in commands.items()}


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
            finally:
                process.kill()
