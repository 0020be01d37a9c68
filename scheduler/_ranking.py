"""The one order in which sequences get pages, rows and prefill tokens, and in reverse lose them.

Priority comes first, and then the order of arrival. But a large request takes its place in parts: its first few choices
stand where it arrived, the next few behind the request after it, and so on. So no request waits for all of a large one,
and a large one advances however many small ones follow.
"""

from typing import NamedTuple

from samebit._messages import Generate

_MOST_PER_TURN = 16  # choices. A group of rollouts on one prompt mostly stays together


class Rank(NamedTuple):
    priority: int
    turn: int
    request: int
    choice: int


class Ranking:
    def __init__(self, max_running: int) -> None:
        self.turns: dict[int, int] = {}  # where each open request arrived, in ascending order
        self._per_turn = max(1, min(_MOST_PER_TURN, max_running // 4))

    def arrive(self, request: Generate, serving: int) -> None:
        """`serving` is the turn at the front. Nothing gets ahead of that by having come late."""
        last = next(reversed(self.turns.values()), 0)
        continues_a_batch = request.first_choice > 0  # which arrives in one piece
        self.turns[request.request] = last if continues_a_batch else max(last + 1, serving)

    def rank(self, request: Generate, choice: int) -> Rank:
        return Rank(request.priority, self.turns[request.request] + choice // self._per_turn, request.request, choice)

    def forget(self, request: int) -> None:
        self.turns.pop(request, None)
