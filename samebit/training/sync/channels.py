"""What every way of carrying an update offers, and the way into an engine of this process."""

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor

from samebit.llm.weights import SharedTensors
from samebit.training.sync.servers import Local, Server

BUCKET_BYTES = 256 << 20


class Channel(Protocol):
    """One update's way to some servers of one dtype. None of them changes before its `commit`."""

    @property
    def servers(self) -> Sequence[Server]: ...

    def open(self) -> None: ...

    def add(self, name: str, tensor: Tensor) -> None: ...

    def flush(self) -> None:
        """Returns when all tensors are where the servers can take them."""

    def commit(self, number: int) -> str:
        """Has this one of the servers switch, and returns its weight version."""

    def close(self) -> None:
        """Called in any case. It drops what has not been committed."""


class MemoryChannel:
    """Shared memory, as in `LLM.update_weights`."""

    def __init__(self, server: Local, dtype: str, version: str | None) -> None:
        self.servers = [server]
        self._engine = server.engine
        self._shared = SharedTensors(dtype, version)

    def open(self) -> None:
        pass

    def add(self, name: str, tensor: Tensor) -> None:
        self._shared.add(name, tensor)

    def flush(self) -> None:
        pass

    def commit(self, number: int) -> str:
        with self._shared.offered() as update:
            self._engine._command(update).result()
        return self._engine.weight_version

    def close(self) -> None:
        self._shared.close()
