"""Which sequences run in a step, and how many tokens of each. Everything goes by their priority."""

import heapq
import itertools
import math
from collections.abc import Iterable
from operator import attrgetter

from sortedcontainers import SortedSet

from samebit.base.integers import ceil_div
from samebit.kernels.interface import PAGE_SIZE
from samebit.scheduler.batching.kv_manager import KVManager
from samebit.scheduler.batching.sequence import Sequence

_LOOKAHEAD = 64  # how many waiting sequences one step may pass over
_by_priority = attrgetter("priority")


class _PrefillBudget:
    """A prompt that needs several whole steps offers half of what it finds to shorter ones behind it."""

    def __init__(self, tokens: int) -> None:
        self._whole = self._left = tokens
        self._offering: list[Sequence] = []
        self._only_below = math.inf

    def is_open_to(self, tokens: int) -> bool:
        return self._left > 0 and tokens < self._only_below

    def take(self, sequence: Sequence, plan: dict[Sequence, int]) -> None:
        needed = sequence.uncomputed - sequence.in_flight
        if not self.is_open_to(needed):
            return
        plan[sequence] = min(needed, self._left)
        if needed > self._whole:
            plan[sequence], self._only_below = ceil_div(self._left, 2), needed
            self._offering.append(sequence)
        self._left -= plan[sequence]

    def give_back(self, plan: dict[Sequence, int]) -> None:
        if self._offering:
            plan[self._offering[0]] += self._left


class BatchPolicy:
    """A waiting sequence holds no pages. An admitted one does, and the first `max_running` of those run.

    The rest were forked or overtaken when the batch was full. They keep their pages for as long as nobody needs them.
    """

    def __init__(self, kv_manager: KVManager, max_running: int, prefill_budget: int) -> None:
        self.waiting: SortedSet[Sequence] = SortedSet(key=_by_priority)
        self.admitted: SortedSet[Sequence] = SortedSet(key=_by_priority)
        self.waiting_tokens = 0
        self._waiting_choices = 0
        self._unforked: list[Sequence] = []  # the admitted ones that may stand for several choices
        self.preemptions = 0
        self._kv_manager = kv_manager
        self._max_running = max_running
        self._prefill_budget = prefill_budget

    @property
    def serving(self) -> int:
        """The turn at the front."""
        return (
            min(sequence.priority for sequence in self.admitted[:1] + self.waiting[:1]).turn
            if self.admitted or self.waiting
            else 0
        )

    def count_choices(self) -> tuple[int, int]:
        """How many run, and how many do not."""
        self._unforked = [sequence for sequence in self._unforked if sequence.choices > 1]
        admitted = len(self.admitted) + sum(sequence.choices - 1 for sequence in self._unforked)
        return min(admitted, self._max_running), max(0, admitted - self._max_running) + self._waiting_choices

    def enqueue(self, sequence: Sequence) -> None:
        self.waiting.add(sequence)
        self._waiting_choices += sequence.choices
        self.waiting_tokens += len(sequence.tokens)

    def fork(self, sequence: Sequence, sibling: Sequence) -> None:
        self._kv_manager.share(sequence, sibling)
        self.admitted.add(sibling)

    def remove(self, sequence: Sequence) -> None:
        if sequence in self.waiting:
            self._dequeue(sequence)
        self.admitted.discard(sequence)
        if sequence in self._unforked:
            self._unforked.remove(sequence)
        self._kv_manager.release(sequence)

    def retract(self, sequences: Iterable[Sequence]) -> None:
        """Takes their pages. They wait, and are computed again."""
        for sequence in list(sequences):
            self.remove(sequence)
            self.enqueue(sequence)

    def plan(self) -> dict[Sequence, int]:
        """Every decoding sequence gets its one token, and prefills share the budget. The first always gets on."""
        plan: dict[Sequence, int] = {}
        budget, preemptions = _PrefillBudget(self._prefill_budget), self.preemptions
        prefilling: list[Sequence] = []
        seated, choices, blocked = 0, 0, False
        for sequence in self._candidates():
            if seated == self._max_running:
                break
            if sequence in self.waiting:
                full = blocked or self.preemptions > preemptions or choices >= self._max_running
                if full or not budget.is_open_to(len(sequence.tokens)) or not self._attach(sequence, prefilling):
                    continue
                # A spare page for each running choice keeps the newcomer from being preempted at once.
                if blocked := not self._admit(sequence, spare=choices):  # nothing overtakes it, or it might never fit
                    continue
            elif not self._make_room(sequence):
                self._preempt(sequence)
                break  # it was the last one left
            seated, choices = seated + 1, choices + sequence.choices
            if not sequence.decoding:
                prefilling.append(sequence)
            if sequence.runs_ahead or (sequence.decoding and not sequence.awaits_token):
                plan[sequence] = 1
            elif not sequence.awaits_token:
                budget.take(sequence, plan)
        budget.give_back(plan)
        return plan

    def _running(self) -> list[Sequence]:
        return list(itertools.islice(self.admitted, self._max_running))

    def _candidates(self) -> Iterable[Sequence]:
        if not self.waiting:
            return self._running()
        return heapq.merge(self._running(), self.waiting[: self._max_running + _LOOKAHEAD], key=_by_priority)

    def _attach(self, sequence: Sequence, prefilling: list[Sequence]) -> bool:
        """Starts it from the cache, unless the cache is about to have more for it."""
        self._kv_manager.attach(sequence)
        if self._kv_manager.caching and any(_will_cache_next_page(other, sequence) for other in prefilling):
            self._kv_manager.release(sequence)
            return False
        return True

    def _admit(self, sequence: Sequence, spare: int) -> bool:
        lacking, behind = self._kv_manager.lacking(sequence, spare), self.admitted.irange(sequence)
        if (lacking and self._kv_manager.held_only_by(behind) < lacking) or not self._make_room(sequence, spare):
            self._kv_manager.release(sequence)
            return False
        self._dequeue(sequence)
        self.admitted.add(sequence)
        self._unforked.append(sequence)
        if sequence.cached_tokens is None:
            sequence.cached_tokens = sequence.computed
        return True

    def _make_room(self, sequence: Sequence, spare: int = 0) -> bool:
        """Preempts those that priority behind it, last first, until it has its pages."""
        while not self._kv_manager.reserve(sequence, spare):
            if not self.admitted or self.admitted[-1].priority <= sequence.priority:
                return False
            self._preempt(self.admitted[-1])
        return True

    def _preempt(self, sequence: Sequence) -> None:
        self.retract([sequence])
        self.preemptions += 1

    def _dequeue(self, sequence: Sequence) -> None:
        self.waiting.remove(sequence)
        self._waiting_choices -= sequence.choices
        self.waiting_tokens -= len(sequence.tokens)


def _will_cache_next_page(running: Sequence, waiting: Sequence) -> bool:
    """Whether `running` is about to compute the first whole page that `waiting` lacks, which is worth waiting for."""
    end = ((waiting.computed + 1) // PAGE_SIZE + 1) * PAGE_SIZE
    return (
        running.computed + 1 < end <= min(len(running.tokens), len(waiting.tokens))
        and running.request.cache_salt == waiting.request.cache_salt
        and running.tokens[end - 1] == waiting.tokens[end - 1]  # spares most pairs the long comparison
        and running.tokens[:end] == waiting.tokens[:end]
    )
