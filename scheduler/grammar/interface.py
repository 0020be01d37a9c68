"""All that the scheduler asks of the grammars' processes, as plain data."""

from typing import Protocol

import msgspec

SLOW_SECONDS = 0.005  # of CPU time. After such a mask, no step waits for the next one


class Compile(msgspec.Struct, frozen=True, tag=True):
    """The order for a worker that compiles a grammar, and replies once, with its first mask."""

    grammar: str  # a Grammar as JSON
    niceness: int  # above the scheduler's, from when it has replied
    timed: bool  # false if the grammar has met the time limit before


class Follow(msgspec.Struct, frozen=True, tag=True):
    """The order for a worker that follows one choice, and replies to each further token with the next mask."""

    tokens: tuple[int, ...]  # that the choice has come past
    niceness: int


class Mask(msgspec.Struct, frozen=True, tag=True):
    """Which tokens may come next."""

    bits: bytes  # one per token id, lowest first
    may_end: bool
    seconds: float = 0  # of CPU time, that it took
    memory: int = 0  # bytes, that the compiled grammar takes
    bloated: bool = False  # a new worker would take much less memory than this one, whose caches have grown


class Refusal(msgspec.Struct, frozen=True, tag=True):
    """Why a grammar cannot be followed any further."""

    reason: str
    param: str | None = None
    by_request: bool = True  # false if the process was killed, or could not be started


Reply = Mask | Refusal


class Worker(Protocol):
    """One place in one grammar."""

    def fork(self, order: Follow) -> "Worker | None":
        """None if it has too many orders waiting. Raises OSError if it is gone."""

    def send(self, token: int) -> None: ...

    def receive(self, timeout: float) -> Reply | None:
        """None if there is no reply within so many seconds."""

    def close(self) -> None: ...


class Workers(Protocol):
    """The workers for one tokenizer."""

    def fork(self, order: Compile) -> Worker | None: ...

    def close(self) -> None: ...
