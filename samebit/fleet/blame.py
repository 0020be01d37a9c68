"""Which request, if any, has killed two replicas.

A death does not say what caused it, so all that were on the replica become *suspects*, until they have got well past
that point. A harmful request most likely strikes when it first runs. So the choices that had not started are also
*isolated*: they go on one request at a time on each replica, and a second death then names just one. Running streams go
on at once, and are isolated only if they see a second death that names nobody.
"""

from collections.abc import Iterable

from samebit.fleet.journal import Assignment, Choice, Request, Standing
from samebit.fleet.replica import Call, Replica
from samebit.protocol.commands import Ping

_CLEARING_TOKENS = 32  # more than were on their way when the replica died
_CLEARING_CHOICES = 256  # about a batch. The rest of a large request were only queued
_PATIENCE = 2  # ticks


class Blame:
    """The suspects' marks, and the replicas that they may go to."""

    def __init__(self) -> None:
        self._isolated: dict[Replica, set[Choice]] = {}  # the choices of one request, on each replica that has any
        self._probes: dict[Replica, Call] = {}
        self._patience = 0

    def culprit_among(self, assignments: Iterable[Assignment], others: Iterable[Replica]) -> Request | None:
        """For those of a replica that has died. All their choices become suspects."""
        choices = [(assignment.request, choice) for assignment in assignments for choice in assignment.open]
        suspects = {request for request, choice in choices if choice.standing == "suspect"}
        accused = {request for request, choice in choices if choice.standing == "isolated"} or suspects
        for request, choice in choices:
            request.cleared = 0
            is_one_of_several = choice.standing != "clear" and len(accused) > 1
            choice.standing = "isolated" if is_one_of_several or not choice.started else "suspect"
            choice.clear_at = len(choice.output) + (_CLEARING_TOKENS if choice.started else 1)
        self._probes, self._patience = {other: other.call(Ping()) for other in others}, _PATIENCE
        return accused.pop() if len(accused) == 1 else None

    def open_to(self, standing: Standing, replicas: list[Replica]) -> list[Replica]:
        """A suspect goes only to one that has answered since the last death, and so has not died at the same time."""
        if standing == "clear":
            return replicas
        alive = [replica for replica in replicas if replica not in self._probes or self._probes[replica].over]
        if self._patience and len(alive) < len(replicas):  # or the quickest would get all the work
            return []
        return [replica for replica in alive if standing == "suspect" or replica not in self._isolated]

    def tick(self) -> None:
        self._patience = max(0, self._patience - 1)

    def isolate(self, replica: Replica, choices: Iterable[Choice]) -> None:
        self._isolated.setdefault(replica, set()).update(choices)

    def note_progress(self, assignment: Assignment, choice: Choice, finished: bool) -> None:
        if finished or len(choice.output) >= choice.clear_at:
            assignment.request.cleared += 1
            for one in assignment.open if assignment.request.cleared > _CLEARING_CHOICES else [choice]:
                self.release(assignment.replica, one)
                one.standing = "clear"

    def release(self, replica: Replica, choice: Choice) -> None:
        """It is no longer isolated on this replica."""
        if choice in self._isolated.get(replica, ()):
            self._isolated[replica].remove(choice)
            if not self._isolated[replica]:
                del self._isolated[replica]
