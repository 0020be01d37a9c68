"""All that a scheduler asks of the transport between replicas."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Protocol

Frames = Sequence[bytes | memoryview]
"""An answer. Each frame is a flat run of bytes, which nobody may change afterwards."""


class Transport(Protocol):
    """Questions to other replicas, and answers to theirs. Nothing here waits."""

    address: str  # at which this replica is asked

    def ask(self, address: str, question: bytes, seconds: float) -> Future[Frames]:
        """From any thread. The future fails with OSError if the other is gone, or has not answered in time."""

    def serve(self, answer: Callable[[bytes], Frames]) -> None:
        """Answers the questions that have come, on the caller's thread."""
