"""Which sequences run in a step: admission and preemption, both in order of priority."""

import heapq
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from operator import attrgetter

from sortedcontainers import SortedSet

from samebit.scheduler.batching.kv_manager import KVManager
from samebit.scheduler.batching.sequence import Sequence
from samebit.scheduler.batching.slot_table import SlotTable
from samebit.scheduler.batching.token_budget import TokenBudget

_LOOKAHEAD = 64  # how many waiting sequences one step may pass over
_by_priority = attrgetter("priority")


@dataclass(slots=True)
class _Batch:
    """A step's sequences so far, while it is planned."""

    budget: TokenBudget
    size: int = 0
    choices: int = 0  # a prompt counts for all that it will fork into
    prefilling: list[Sequence] = field(default_factory=list)
    admitting: bool = True

    def add(self, sequence: Sequence) -> None:
        self.size += 1
        if sequence.decoding:
            self.choices += 1
            self.budget.add_decode(sequence)
        else:
            self.choices += sequence.choices
            self.prefilling.append(sequence)
            self.budget.add_prefill(sequence)


class BatchPolicy:
    """The queue of sequences, and the choice of each step's batch from it.

    A waiting sequence holds no pages. An admitted one does, and the first `max_running` of those run.
    The rest were forked or overtaken when the batch was full. They keep their pages for as long as nobody needs them.
    """

    def __init__(self, kv_manager: KVManager, max_running: int, prefill_budget: int, slots: SlotTable) -> None:
        self.waiting: SortedSet[Sequence] = SortedSet(key=_by_priority)
        self.admitted: SortedSet[Sequence] = SortedSet(key=_by_priority)
        self.waiting_tokens = 0
        self._waiting_choices = 0
        self._unforked: list[Sequence] = []  # the admitted ones that may stand for several choices
        self.preemptions = 0
        self._kv_manager = kv_manager
        self._slots = slots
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
        sibling.admitted = True

    def remove(self, sequence: Sequence) -> None:
        if sequence in self.waiting:
            self._dequeue(sequence)
        self.admitted.discard(sequence)
        sequence.admitted = False
        if sequence in self._unforked:
            self._unforked.remove(sequence)
        self._kv_manager.release(sequence)

    def retract(self, sequences: Iterable[Sequence]) -> None:
        """Takes their pages. They wait, and are computed again."""
        for sequence in list(sequences):
            self.remove(sequence)
            self.enqueue(sequence)

    def plan(self, with_adapters: bool = False) -> dict[Sequence, int]:
        """The next step's sequences, and how many tokens of each. The first in priority always gets on."""
        batch, preemptions = _Batch(TokenBudget(self._prefill_budget)), self.preemptions
        for sequence in self._candidates_with_slots() if with_adapters else self._candidates():
            if batch.size == self._max_running:
                break
            if not sequence.admitted:
                # A step that has had to preempt has no pages to give away.
                if self.preemptions != preemptions or not self._try_to_admit(sequence, batch):
                    continue
            elif len(sequence.tokens) + sequence.in_flight > sequence.reserved and not self._make_room(sequence):
                self._preempt(sequence)  # all behind it are gone already
                break
            batch.add(sequence)
            if sequence.adapter:
                self._slots.choose(sequence.adapter)
        return batch.budget.finish()

    def next_waiting(self) -> list[Sequence]:
        return list(itertools.islice(self.waiting, _LOOKAHEAD))

    def _running(self) -> list[Sequence]:
        return list(itertools.islice(self.admitted, self._max_running))

    def _candidates(self) -> Iterable[Sequence]:
        if not self.waiting:
            return self._running()
        return sorted(self._running() + self.waiting[: self._max_running + _LOOKAHEAD], key=_by_priority)

    def _candidates_with_slots(self) -> Iterator[Sequence]:
        """Those whose adapter can get no slot are passed over, and take neither a row nor a place in the lookahead."""
        lookahead = self._max_running + _LOOKAHEAD
        for sequence in heapq.merge([*self.admitted], [*self.waiting], key=_by_priority):
            waits = not sequence.admitted
            if (lookahead or not waits) and (not sequence.adapter or self._slots.has_room_for(sequence.adapter)):
                lookahead -= waits
                yield sequence

    def _try_to_admit(self, sequence: Sequence, batch: _Batch) -> bool:
        has_room = batch.choices < self._max_running and batch.budget.has_room_for(len(sequence.tokens))
        if not (batch.admitting and has_room) or self._awaits_cache(sequence, batch.prefilling):
            return False
        # A spare page for each running choice keeps the newcomer from being preempted at once. If it lacks pages,
        # nothing behind it is admitted either, or it might never fit.
        batch.admitting = self._admit(sequence, spare=batch.choices)
        return batch.admitting

    def _awaits_cache(self, sequence: Sequence, prefilling: list[Sequence]) -> bool:
        """Looks it up, and says whether the cache is about to have more for it."""
        manager, cached = self._kv_manager, self._kv_manager.look_up(sequence)
        return manager.caching and any(manager.will_cache_more(other, sequence, cached) for other in prefilling)

    def _admit(self, sequence: Sequence, spare: int) -> bool:
        if not self._kv_manager.could_fit(sequence, spare, behind=list(self.admitted.irange(sequence))):
            return False
        self._kv_manager.attach(sequence)
        if not self._make_room(sequence, spare):
            self._kv_manager.release(sequence)
            return False
        self._dequeue(sequence)
        self.admitted.add(sequence)
        sequence.admitted = True
        self._unforked.append(sequence)
        if sequence.cached_tokens is None:
            sequence.cached_tokens = sequence.computed
        return True

    def _make_room(self, sequence: Sequence, spare: int = 0) -> bool:
        """Preempts those behind it, last first, until it has its pages."""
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
