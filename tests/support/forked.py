"""launch_server, forked from a process that has done its imports. It is the real `main`, and starts real children."""

import contextlib
import functools
import multiprocessing
import multiprocessing.forkserver
import os
import signal
import subprocess
from pathlib import Path
from unittest import mock

_NETWORK = "/proc/thread-self/ns/net"
_FIRST_NETWORK = os.readlink(_NETWORK)


def can_fork():
    """Not for a test that has moved to a network namespace, where the fork server is not."""
    return os.readlink(_NETWORK) == _FIRST_NETWORK


@functools.cache
def _context():
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["support.preloaded"])
    path = os.pathsep.join(filter(None, [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")]))
    with mock.patch.dict(os.environ, PYTHONPATH=path, PYTHONSAFEPATH="1"):
        multiprocessing.forkserver.ensure_running()
    return context


def _serve(*arguments):
    from support.preloaded import serve  # here, since the tests' own process needs torch

    serve(*arguments)


class Forked:
    """As much of a Popen as the tests use."""

    def __init__(self, arguments, cwd, stderr, env=None, *, stdout, text, start_new_session):
        assert stdout == subprocess.PIPE and text and start_new_session
        reader, writer = _context().Pipe(duplex=False)
        with reader, writer:
            self._process = _context().Process(
                target=_serve, args=(arguments, str(cwd), dict(env or os.environ), writer, stderr.name)
            )
            self._process.start()
            self.stdout = os.fdopen(os.dup(reader.fileno()))
        self.pid = self._process.pid
        self.kill = functools.partial(self.send_signal, signal.SIGKILL)
        self.terminate = functools.partial(self.send_signal, signal.SIGTERM)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stdout.close()
        self.wait()

    def poll(self):
        return self._process.exitcode

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self.poll() is None:
            raise subprocess.TimeoutExpired("launch_server", timeout)
        return self.poll()

    def send_signal(self, number):
        if self.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)
