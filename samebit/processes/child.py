"""Starting one child process, from both sides."""

import asyncio
import contextlib
import ctypes
import os
import shutil
import signal
import subprocess
import sys
import threading
from collections.abc import AsyncIterator
from concurrent.futures import Future
from pathlib import Path
from typing import NoReturn

import msgspec

from samebit.base.errors import FatalError
from samebit.config.model_config import ModelConfig
from samebit.config.settings import Settings
from samebit.processes.log import log_to_stderr
from samebit.processes.standard_streams import open_closed_streams

_PR_SET_PDEATHSIG = 1
_DYING_SECONDS = 5  # one that is stuck in a driver may never end, and nothing else should hang with it


class ReplicaConfig(msgspec.Struct, frozen=True):
    """Where a replica listens for the others of its fleet, and which of the host's GPUs are its own."""

    host: str
    port: int  # 0 picks a free one
    secret: str | None
    gpus: str | None = None  # as in CUDA_VISIBLE_DEVICES. None leaves that as it is


class ChildConfig(msgspec.Struct, frozen=True):
    """What a child process is told when it starts."""

    socket_folder: str
    settings: Settings
    config: ModelConfig
    replica: ReplicaConfig | None = None


@contextlib.asynccontextmanager
async def child(name: str, module: list[str], child_config: ChildConfig) -> AsyncIterator[asyncio.Future[NoReturn]]:
    """Runs a module with its arguments. Yields a future that fails when it ends. Leaving the block ends it."""
    # A fresh interpreter, since multiprocessing would import the caller's script again. -P keeps the working folder
    # off the import path. In a session of its own the child gets no Ctrl-C, which is the parent's to handle.
    command = [sys.executable, "-P", "-m", *module]
    # Not asyncio's subprocesses, which need a say in the SIGCHLD handling of a program that may not be ours.
    process = subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True, bufsize=0)  # noqa: ASYNC220
    assert process.stdin is not None
    exited: Future[NoReturn] = Future()
    exited.set_running_or_notify_cancel()
    threading.Thread(target=_watch, args=[name, process, exited], daemon=True).start()
    ended = asyncio.wrap_future(exited)
    ended.add_done_callback(lambda _: ended.exception())  # it need not be looked at
    with process.stdin:
        try:
            with contextlib.suppress(BrokenPipeError):  # the watcher has more to say about that
                process.stdin.write(msgspec.json.encode(child_config) + b"\n")
            yield ended
        finally:
            process.kill()  # children keep nothing that needs saving
            await asyncio.wait([ended], timeout=_DYING_SECONDS)


def _watch(name: str, process: subprocess.Popen[bytes], ended: Future[NoReturn]) -> None:
    code = process.wait()
    how = f"was killed by signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"exited with status {code}"
    ended.set_exception(FatalError(f"the {name} process {how}"))


def join_parent(when_orphaned: signal.Signals) -> ChildConfig:
    """Reads this child's config, and sees to it that the child does not outlive its parent."""
    signal_when_orphaned(when_orphaned)
    open_closed_streams()  # the parent may be any program
    line = sys.stdin.buffer.readline()
    if not line:
        sys.exit(1)
    child_config = msgspec.json.decode(line, type=ChildConfig)
    if child_config.replica and child_config.replica.gpus is not None:
        os.environ["CUDA_VISIBLE_DEVICES"] = child_config.replica.gpus
    log_to_stderr(child_config.settings)
    threading.Thread(target=_exit_with_parent, args=[Path(child_config.socket_folder)], daemon=True).start()
    return child_config


def signal_when_orphaned(number: signal.Signals) -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, number, 0, 0, 0)


def _exit_with_parent(socket_folder: Path) -> None:
    os.read(sys.stdin.fileno(), 1)  # returns when the pipe closes, however the parent ended
    shutil.rmtree(socket_folder, ignore_errors=True)
    os._exit(1)
