"""The server's place in a trainer's torch.distributed group.

A process of its own holds it. gloo and NCCL abort the process on some faults and cannot be interrupted in others, and
this way neither touches the scheduler, which on a CPU also needs no torch.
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

from samebit._actions import JoinGroup, Tensor
from samebit._errors import InvalidRequest
from samebit.kernels._interface import Weights
from samebit.scheduler._updates.staging import numpy_dtype

_ALIGNMENT = 64
_STDERR = 2
_RECEIVER = "samebit.scheduler._updates.receiver"


class Group:
    """`join` and `receive` wait, so they belong on `thread`. If either raises, the group is of no more use."""

    def __init__(self, terms: JoinGroup, seconds: float) -> None:
        self.thread = ThreadPoolExecutor(1)
        self._terms = terms
        self._seconds = seconds
        self._socket, theirs = socket.socketpair()
        self._socket.settimeout(seconds)
        with theirs:  # the libraries greet on stdout
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", _RECEIVER], stdin=theirs.fileno(), stdout=_STDERR
            )

    def join(self) -> None:
        self._ask(self._terms, [], "joining")

    def receive(self, tensors: Sequence[Tensor]) -> list[tuple[str, Weights]]:
        """They arrive in memory that the two processes share."""
        dtypes, offsets = [numpy_dtype(tensor.dtype, tensor.name) for tensor in tensors], [0]
        for tensor, dtype in zip(tensors, dtypes, strict=True):
            offsets.append(
                offsets[-1] + math.prod(tensor.shape) * dtype.itemsize // _ALIGNMENT * _ALIGNMENT + _ALIGNMENT
            )
        with open(os.memfd_create("weights"), "wb") as file:
            file.truncate(offsets[-1])
            self._ask([*zip(tensors, offsets, strict=False)], [file.fileno()], "receiving from")
            memory = mmap.mmap(file.fileno(), 0)
        return [
            (tensor.name, np.ndarray(tensor.shape, dtype, memory, offset))
            for tensor, dtype, offset in zip(tensors, dtypes, offsets, strict=False)
        ]

    def close(self) -> None:
        self._process.kill()  # which also ends any wait for it
        self.thread.submit(self._process.wait)
        self.thread.submit(self._socket.close)
        self.thread.shutdown(wait=False)

    def _ask(self, question: object, files: list[int], doing: str) -> None:
        """The answer is a line that says what went wrong, or an empty one."""
        try:
            socket.send_fds(self._socket, [b" "], files)
            self._socket.sendall(msgspec.json.encode(question) + b"\n")
            with self._socket.makefile(errors="replace") as answers:
                answer = answers.readline()
        except TimeoutError:
            answer = f"it took more than {self._seconds:g} s (--weight-update-timeout)"
        except OSError:
            answer = ""
        if answer != "\n":
            reason = answer.strip() or "its receiver ended, as it does if a tensor is larger than was announced"
            raise InvalidRequest(f"{doing} the group {self._terms.group!r} failed: {reason}")
