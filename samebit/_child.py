"""Starting the scheduler and the detokenizer as child processes, from both sides."""

import asyncio
import os
import shutil
import sys
import threading
from pathlib import Path

import msgspec

from samebit._model_config import ModelConfig
from samebit._ring import Role
from samebit._settings import Settings


class Assignment(msgspec.Struct, frozen=True):
    socket_folder: str
    settings: Settings
    config: ModelConfig


async def spawn(role: Role, assignment: Assignment) -> asyncio.subprocess.Process:
    # A fresh interpreter, since multiprocessing would import the caller's script again. -P keeps the working folder
    # off the import path. In a session of its own the child gets no Ctrl-C, which is the parent's to handle.
    command = [sys.executable, "-P", "-m", f"samebit.{role}._process"]
    process = await asyncio.create_subprocess_exec(*command, stdin=asyncio.subprocess.PIPE, start_new_session=True)
    assert process.stdin is not None
    process.stdin.write(msgspec.json.encode(assignment) + b"\n")
    return process


def join_parent() -> Assignment:
    """Reads this child's assignment, and sees to it that the child does not outlive its parent."""
    line = sys.stdin.buffer.readline()
    if not line:
        sys.exit(1)
    assignment = msgspec.json.decode(line, type=Assignment)
    threading.Thread(target=_exit_with_parent, args=[Path(assignment.socket_folder)], daemon=True).start()
    return assignment


def _exit_with_parent(socket_folder: Path) -> None:
    os.read(sys.stdin.fileno(), 1)  # returns when the pipe closes, however the parent ended
    shutil.rmtree(socket_folder, ignore_errors=True)
    os._exit(1)
