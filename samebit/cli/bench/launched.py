"""A server that lasts as long as a benchmark."""

import contextlib
import re
import subprocess
import sys
from collections.abc import Iterator, Sequence

from samebit.base.errors import FatalError


@contextlib.contextmanager
def launched(flags: Sequence[str], python: str = sys.executable) -> Iterator[tuple[str, int]]:
    """Yields its URL and its process id."""
    command = [python, "-P", "-m", "samebit.launch_server", "--port", "0", "--log-level", "warning", *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            assert server.stdout is not None
            ready = re.match(r"(samebit is ready at (\S+) .*)\. Try: ", server.stdout.readline())
            if ready is None:
                raise FatalError("the server did not start")
            print(ready[1], file=sys.stderr)
            yield ready[2], server.pid
        finally:
            server.terminate()
