"""The one order in which sequences get pages, rows and prefill tokens, and in reverse lose them.

The request's own `priority` comes first, and then its turn, which is mostly the order of arrival. But a large request
takes its place in parts of up to 16 choices, each a turn behind the last. And a new request stands only one turn from
the front for each request that is open. So no request waits for all of a large one, and a large one advances however
many small ones follow.

For example, A arrives with 64 choices and gets the turns 0, 1, 2 and 3. While turn 0 is served, B arrives and gets turn
1, and then C gets turn 2. They run in the order A0, A1, B, A2, C, A3.
"""

from collections import Counter
from typing import NamedTuple

from samebit.protocol.messages import Generate

_MOST_PER_TURN = 16  # choices. A group of rollouts on one prompt mostly stays together


class Priority(NamedTuple):
    """A sequence's place in the order. Lower goes first."""

    level: int  # the request's own priority
    turn: int
    request: int
    choice: int


class _Arrival(NamedTuple):
    turn: int
    batch: int


class PriorityOrder:
    """The turns of the open requests, from which each sequence gets its Priority."""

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

    def priority_of(self, request: Generate, choice: int) -> Priority:
        turn = self.arrivals[request.request].turn + choice // self._per_turn
        return Priority(request.priority, turn, request.request, choice)

    def forget(self, request: int) -> None:
        if arrival := self.arrivals.pop(request, None):
            self._batches[arrival.batch] -= 1
            if not self._batches[arrival.batch]:
                del self._batches[arrival.batch]
