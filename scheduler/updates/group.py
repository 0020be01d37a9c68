"""The server's place in a trainer's torch.distributed group.

A process of its own holds it. gloo and NCCL abort the process on some faults and cannot be interrupted in others, and
this way neither touches the scheduler, which on a CPU also needs no torch.

A trainer expects a member for each tensor-parallel rank. The first one's tensors are used; the others only take part.
"""

import math
import mmap
import os
import socket
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import msgspec
import numpy as np

from samebit.base.errors import InvalidRequest
from samebit.kernels.interface import Weights
from samebit.processes.memory_file import memory_file
from samebit.protocol.commands import JoinGroup, Tensor
from samebit.scheduler.updates.staging import numpy_dtype

_ALIGNMENT = 64
_STDERR = 2
_RECEIVER = "samebit.scheduler.updates.receiver"
# Trainers made for SGLang turn these off, as it does. Members that differ in them may hang.
_NCCL_DEFAULTS = {"NCCL_CUMEM_ENABLE": "0", "NCCL_NVLS_ENABLE": "0"}


class Group:
    """The server's membership of one group.

    `join` and `receive` wait, so they belong on `thread`. If either raises, the group is of no more use.
    """

    def __init__(self, terms: JoinGroup, seconds: float) -> None:
        self.thread = ThreadPoolExecutor(1)
        self._terms = terms
        self._seconds = seconds
        self._members: list[tuple[subprocess.Popen[bytes], socket.socket]] = []
        try:
            for number in range(terms.members):
                ours, theirs = socket.socketpair()
                ours.settimeout(seconds)
                command = [sys.executable, "-P", "-m", _RECEIVER, str(number)]
                with theirs:  # the libraries greet on stdout
                    process = subprocess.Popen(
                        command, stdin=theirs.fileno(), stdout=_STDERR, env=_NCCL_DEFAULTS | os.environ
                    )
                self._members.append((process, ours))
        except OSError:
            self.close()
            raise

    def join(self) -> None:
        self._ask(self._terms, [], "joining")

    def check(self, port: int | None) -> None:
        """Refuses if the trainer at this port would broadcast in vain."""
        if port not in (None, self._terms.port):
            raise InvalidRequest(f"the group {self._terms.group!r} is now that of a trainer at another master_port")
        if any(process.poll() is not None for process, _ in self._members):
            raise InvalidRequest(f"the receiver for the group {self._terms.group!r} has ended; join it again")

    def receive(self, tensors: Sequence[Tensor]) -> list[tuple[str, Weights]]:
        """They arrive in memory that the two processes share."""
        dtypes, offsets = [numpy_dtype(tensor.dtype, tensor.name) for tensor in tensors], [0]
        for tensor, dtype in zip(tensors, dtypes, strict=True):
            offsets.append(
                offsets[-1] + math.prod(tensor.shape) * dtype.itemsize // _ALIGNMENT * _ALIGNMENT + _ALIGNMENT
            )
        with open(memory_file(), "wb") as file:
            file.truncate(offsets[-1])
            self._ask([*zip(tensors, offsets, strict=False)], [file.fileno()], "receiving from")
            memory = mmap.mmap(file.fileno(), 0)
        return [
            (tensor.name, np.ndarray(tensor.shape, dtype, memory, offset))
            for tensor, dtype, offset in zip(tensors, dtypes, offsets, strict=False)
        ]

    def close(self) -> None:
        for process, connection in self._members:
            process.kill()  # which also ends any wait for it
            self.thread.submit(process.wait)
            self.thread.submit(connection.close)
        self.thread.shutdown(wait=False)

    def _ask(self, question: object, files: list[int], doing: str) -> None:
        """Each member's answer is a line that says what went wrong, or an empty one."""
        try:
            for number, (_, connection) in enumerate(self._members):
                socket.send_fds(connection, [b" "], files if number == 0 else [])
                connection.sendall(msgspec.json.encode(question) + b"\n")
            answer = next((line for _, member in self._members if (line := _line_from(member)) != "\n"), "\n")
        except TimeoutError:
            answer = f"it took more than {self._seconds:g} s (--weight-update-timeout)"
        except OSError:
            answer = ""
        if answer != "\n":
            reason = answer.strip() or "its receiver ended, as it does if a tensor is larger than was announced"
            raise InvalidRequest(f"{doing} the group {self._terms.group!r} failed: {reason}")


def _line_from(connection: socket.socket) -> str:
    with connection.makefile(errors="replace") as lines:
        return lines.readline()
