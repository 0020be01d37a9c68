"""The process behind a Group: joins, and then receives each bucket that it is told of. Its stdin is a socket."""

import datetime
import mmap
import os
import signal
import socket
import sys
from typing import Any, cast

import msgspec
import numpy as np
import torch
from torch.distributed import TCPStore  # type: ignore[attr-defined]
from torch.distributed import distributed_c10d as c10d

from samebit.kernels.gpu.transfer import download_into
from samebit.processes.child import signal_when_orphaned
from samebit.protocol.commands import JoinGroup, Tensor

_PATIENCE = datetime.timedelta(days=1)  # the scheduler keeps the time


def main(number: int) -> None:
    signal_when_orphaned(signal.SIGKILL)
    torch.set_num_threads(1)  # the cores are the scheduler's
    scheduler, member = socket.socket(fileno=0), None
    while (opening := socket.recv_fds(scheduler, 1, 1))[0]:
        with scheduler.makefile("rb") as questions:
            question = questions.readline()
        try:
            if member is None:
                member = _Member(msgspec.json.decode(question, type=JoinGroup), number)
            else:
                member.receive(msgspec.json.decode(question, type=list[tuple[Tensor, int]]), *opening[1])
        except Exception as error:
            scheduler.sendall((str(error).strip().partition("\n")[0] or type(error).__name__).encode() + b"\n")
            os._exit(1)  # the group's own way of ending may hang
        scheduler.sendall(b"\n")


class _Member:
    def __init__(self, terms: JoinGroup, number: int) -> None:
        """Trainers make their end as a second default group, for which torch has no public function."""
        store = TCPStore(terms.host, terms.port, terms.world_size, timeout=_PATIENCE)
        self._device = "cuda" if terms.backend == "nccl" else "cpu"
        if self._device == "cuda":
            torch.cuda.set_device(number)  # NCCL refuses two members on one GPU
        self._group: Any = c10d._new_process_group_helper(
            terms.world_size,
            terms.rank + number,
            [],
            c10d.Backend(terms.backend),
            c10d.PrefixStore(terms.group, store),
            group_name=cast(Any, terms.group),
            timeout=_PATIENCE,
        )[0]

    def receive(self, tensors: list[tuple[Tensor, int]], file: int | None = None) -> None:
        if file is None:
            for tensor, _ in tensors:
                dropped = torch.empty(tensor.shape, dtype=getattr(torch, tensor.dtype), device=self._device)
                self._group.broadcast(dropped, 0).wait()
            return
        memory = torch.from_numpy(np.frombuffer(mmap.mmap(file, 0), np.uint8))
        os.close(file)
        for tensor, offset in tensors:
            target = memory[offset:].view(getattr(torch, tensor.dtype))[: torch.Size(tensor.shape).numel()]
            landing = target if self._device == "cpu" else torch.empty_like(target, device=self._device)
            landing.view(torch.uint8).fill_(0xFF)  # a NaN in every float type, so that too short a broadcast shows
            self._group.broadcast(landing, 0).wait()
            if landing is not target:
                download_into(target, landing)


if __name__ == "__main__":
    main(int(sys.argv[1]))
