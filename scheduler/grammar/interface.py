"""All that the scheduler asks of the grammars' processes, as plain data."""

from typing import Protocol

import msgspec


class Fork(msgspec.Struct, frozen=True, tag=True):
    """The order for a new worker, which comes to compile a grammar or to follow one choice."""

    grammar: str | None  # a Grammar as JSON; None if the parent has compiled it
    choices: int | None  # of the choice's request, which share the memory limit; None if it only compiles
    niceness: int  # above the scheduler's. One that only compiles takes it on once it has replied


class Mask(msgspec.Struct, frozen=True, tag=True):
    """Which tokens may come next."""

    bits: bytes  # one per token id, lowest first
    may_end: bool
    seconds: float = 0  # of CPU time, that it took
    memory: int = 0  # bytes, that the compiled grammar takes


class Refusal(msgspec.Struct, frozen=True, tag=True):
    """Why a grammar cannot be followed any further."""

    reason: str
    param: str | None = None
    by_request: bool = True  # false if the process was killed, or could not be started


Reply = Mask | Refusal


class Worker(Protocol):
    """One place in one grammar.

    One that only compiles replies once, with the first mask. One that follows a choice replies to each token.
    """

    def fork(self, order: Fork) -> "Worker | None":
        """None if it has too many orders waiting. Raises OSError if it is gone."""

    def send(self, token: int) -> None: ...

    def receive(self, timeout: float) -> Reply | None:
        """None if there is no reply within so many seconds."""

    def close(self) -> None: ...


class Workers(Protocol):
    """The workers for one tokenizer."""

    def fork(self, order: Fork) -> Worker | None: ...

    def close(self) -> None: ...
