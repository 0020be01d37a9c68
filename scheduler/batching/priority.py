"""The one order in which sequences get pages, rows and prefill tokens, and in reverse lose them.

Priority comes first, and then the order of arrival. But a large request takes its place in parts, each a turn behind
the last, and a new request stands only one turn from the front for each that is open. So no request waits for all of a
large one, and a large one advances however many small ones follow.
"""

from collections import Counter
from typing import NamedTuple

from samebit.protocol.messages import Generate

_MOST_PER_TURN = 16  # choices. A group of rollouts on one prompt mostly stays together


class Priority(NamedTuple):
    priority: int
    turn: int
    request: int
    choice: int


class _Arrival(NamedTuple):
    turn: int
    batch: int


class PriorityOrder:
    def __init__(self, max_running: int) -> None:
        self.arrivals: dict[int, _Arrival] = {}  # of the open requests, in ascending order
        self._batches: Counter[int] = Counter()  # how many open requests each has
        self._per_turn = max(1, min(_MOST_PER_TURN, max_running // 8))

    def arrive(self, request: Generate, serving: int) -> None:
        """`serving` is the turn at the front. The requests of a batch arrive in one piece, and count as one."""
        arrival = last = next(reversed(self.arrivals.values()), _Arrival(0, request.request))
        if request.first_choice == 0:
            arrival = _Arrival(max(last.turn, serving + len(self._batches)), request.request)
        self.arrivals[request.request] = arrival
        self._batches[arrival.batch] += 1

    def priority(self, request: Generate, choice: int) -> Priority:
        turn = self.arrivals[request.request].turn + choice // self._per_turn
        return Priority(request.priority, turn, request.request, choice)

    def forget(self, request: int) -> None:
        if arrival := self.arrivals.pop(request, None):
            self._batches[arrival.batch] -= 1
            if not self._batches[arrival.batch]:
                del self._batches[arrival.batch]
