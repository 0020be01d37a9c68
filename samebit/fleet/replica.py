"""What the fleet knows of one replica: a scheduler with its ranks, and a detokenizer."""

import secrets
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from samebit.config.settings import ReplicaMode
from samebit.protocol.commands import Action
from samebit.protocol.messages import Command, CommandResult, Commit, Load, Ready, Stage, State, ToScheduler

Phase = Literal["joining", "serving", "draining", "gone"]
"""They follow in this order. Only one that is serving gets requests, and a draining one still gets commands."""


@dataclass(eq=False)
class Call:
    """A command to one replica. It is over when the result has come, or the replica has gone."""

    replica: "Replica"
    number: int
    result: CommandResult | None = None

    @property
    def over(self) -> bool:
        return self.result is not None or self.replica.phase == "gone"


@dataclass(eq=False)
class Replica:
    """One replica, for one session. If it comes back after it has gone, it is another."""

    name: str
    mode: ReplicaMode
    send: Callable[[list[ToScheduler]], object]
    session: int = field(default_factory=lambda: secrets.randbits(63))
    phase: Phase = "joining"
    leaving: bool = False  # it has asked to be drained
    problem: str = ""  # why it is still joining
    load: Load = field(default_factory=Load)
    output_tokens: int = 0
    _ready: Ready | None = None
    _state: State | None = None
    _calls: dict[int, Call] = field(default_factory=dict)

    @property
    def is_ready(self) -> bool:
        """Whether it has answered Hello. Only then does it have a `ready` and a `state`."""
        return self._ready is not None

    @property
    def ready(self) -> Ready:
        assert self._ready is not None
        return self._ready

    @property
    def state(self) -> State:
        return self._state or self.ready.state

    @property
    def pool_tokens(self) -> int:
        return self.ready.runner_info.kv_pages * self.ready.runner_info.page_size

    def call(self, action: Action | Stage | Commit, least_counts: tuple[int, int] = (0, 0)) -> Call:
        # Not a count, since an earlier session's command may still be under way.
        number = secrets.randbits(63)
        call = self._calls[number] = Call(self, number)
        self.send([Command(number, action, least_counts)])
        return call

    def take_ready(self, ready: Ready) -> bool:
        """False if it is of an earlier session."""
        self._ready = ready if ready.session == self.session else None
        return self.is_ready

    def take_result(self, result: CommandResult) -> None:
        self._state = result.state
        if call := self._calls.pop(result.number, None):
            call.result = result
