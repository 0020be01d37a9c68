"""Which sequences run in a step, and how many tokens of each. First come, first served."""

import itertools
from collections import OrderedDict

from samebit.kernels._interface import PAGE_SIZE
from samebit.scheduler._memory import KVMemory
from samebit.scheduler._sequence import Sequence

_LOOKAHEAD = 64  # how many waiting sequences one step may pass over


class BatchPolicy:
    """A waiting sequence holds no pages. An admitted one does, and the oldest `max_running` of those run.

    The rest are forked choices that found no room in the batch. They keep their share of the prompt's pages.
    """

    def __init__(self, memory: KVMemory, max_running: int, prefill_budget: int) -> None:
        self.waiting: OrderedDict[Sequence, None] = OrderedDict()
        self.admitted: dict[Sequence, None] = {}  # oldest first
        self._waiting_choices = 0
        self.preemptions = 0
        self._memory = memory
        self._max_running = max_running
        self._prefill_budget = prefill_budget

    def count_choices(self) -> tuple[int, int]:
        """How many run, and how many do not."""
        running = self._running()
        admitted = sum(sequence.choices for sequence in running) + len(self.admitted) - len(running)
        return min(admitted, self._max_running), max(0, admitted - self._max_running) + self._waiting_choices

    def enqueue(self, sequence: Sequence, first: bool = False) -> None:
        self.waiting[sequence] = None
        self.waiting.move_to_end(sequence, last=not first)
        self._waiting_choices += sequence.choices

    def fork(self, sequence: Sequence, sibling: Sequence) -> None:
        self._memory.share(sequence, sibling)
        self.admitted[sibling] = None

    def remove(self, sequence: Sequence) -> None:
        if sequence in self.waiting:
            self._dequeue(sequence)
        self.admitted.pop(sequence, None)
        self._memory.release(sequence)

    def plan(self) -> dict[Sequence, int]:
        """Every decoding sequence gets its one token. Prefills share the budget, oldest first."""
        preempted = self._make_room()
        plan: dict[Sequence, int] = {}
        budget = self._prefill_budget
        for sequence in self._running():
            if sequence.awaits_token and not sequence.runs_ahead:
                continue
            if sequence.decoding or sequence.runs_ahead:
                plan[sequence] = 1
            elif budget:
                plan[sequence] = min(sequence.uncomputed - sequence.in_flight, budget)
                budget -= plan[sequence]
        if self.waiting and not preempted:
            self._admit(plan, budget)
        return plan

    def _running(self) -> list[Sequence]:
        return list(itertools.islice(self.admitted, self._max_running))

    def _make_room(self) -> bool:
        """Preempts the youngest until the rest have their pages. The oldest always fits, so work always goes on."""
        before = self.preemptions
        for sequence in self._running():
            while sequence in self.admitted and not self._memory.reserve(sequence):
                youngest = next(reversed(self.admitted))
                self.remove(youngest)
                self.enqueue(youngest, first=True)
                self.preemptions += 1
        return self.preemptions > before

    def _admit(self, plan: dict[Sequence, int], budget: int) -> None:
        choices, _ = self.count_choices()
        prefilling = [sequence for sequence in self._running() if not sequence.decoding]
        for sequence in list(itertools.islice(self.waiting, self._max_running - choices + _LOOKAHEAD)):
            if not budget or choices >= self._max_running:
                return
            self._memory.attach(sequence)
            if self._memory.caching and any(_will_cache_next_page(other, sequence) for other in prefilling):
                self._memory.release(sequence)
                continue
            # A spare page for each running choice keeps the newcomer from being preempted at once.
            if not self._memory.reserve(sequence, spare=choices):
                self._memory.release(sequence)
                return
            self._dequeue(sequence)
            self.admitted[sequence] = None
            if sequence.cached_tokens is None:
                sequence.cached_tokens = sequence.computed
            prefilling.append(sequence)
            choices += sequence.choices
            plan[sequence] = min(sequence.uncomputed, budget)
            budget -= plan[sequence]

    def _dequeue(self, sequence: Sequence) -> None:
        del self.waiting[sequence]
        self._waiting_choices -= sequence.choices


def _will_cache_next_page(running: Sequence, waiting: Sequence) -> bool:
    """Whether `running` is about to compute the first whole page that `waiting` lacks, which is worth waiting for."""
    end = ((waiting.computed + 1) // PAGE_SIZE + 1) * PAGE_SIZE
    return (
        running.computed + 1 < end <= min(len(running.tokens), len(waiting.tokens))
        and running.request.cache_salt == waiting.request.cache_salt
        and running.tokens[end - 1] == waiting.tokens[end - 1]  # spares most pairs the long comparison
        and running.tokens[:end] == waiting.tokens[:end]
    )
