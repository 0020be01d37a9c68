"""The states of a model with recurrent layers. A state is written once, so no position ever runs on the wrong one."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping

from samebit.kernels.interface import PAGE_SIZE
from samebit.protocol.messages import StatePool
from samebit.scheduler.batching.kv_manager import KVManager
from samebit.scheduler.batching.sequence import Sequence
from samebit.scheduler.batching.snapshots import branch_points, resume_point
from samebit.scheduler.kv_cache.hybrid_cache import HybridCache
from samebit.scheduler.kv_cache.pages import PagePool
from samebit.scheduler.kv_cache.radix_cache import Node


class RecurrentKVManager(KVManager):
    """A KVManager with a second pool, whose slots each hold all recurrent layers' state before some position.

    A sequence holds its state at `computed`, and a step writes the later ones to new slots. Only `advance` moves on to
    one of those. So after a fault, a late mask or a wrong draft the old state is still there, and forks just share it.

    A state at the end of a page may stay on that page's node as a *snapshot*. A cache hit goes back to the last one,
    and runs from there over the stored keys and values.
    """

    cache: HybridCache

    def __init__(self, pages: int, caching: bool, states: StatePool) -> None:
        super().__init__(pages, caching)
        self.state_pool = PagePool(states.slots)
        self.cache = HybridCache(self.pool, self.state_pool)
        self._snapshots_per_step, self._interval = states.for_snapshots, states.snapshot_interval

    @property
    def usage(self) -> float:
        return max(super().usage, self.cache.slot_usage)

    @property
    def slots(self) -> Mapping[Node, int]:
        return self.cache.slots

    def will_cache_more(self, running: Sequence, waiting: Sequence, cached: int) -> bool:
        """That is a further page, or the snapshot for those that are there."""
        stored = super()._resumes_at(waiting)
        number = (point := stored - stored % PAGE_SIZE) // PAGE_SIZE
        comes_by = running.computed < point and running.path[number - 1 : number] == [waiting.match[number - 1]]
        return (comes_by and point > cached) or super().will_cache_more(running, waiting, stored)

    def could_fit(self, sequence: Sequence, spare: int, behind: list[Sequence]) -> bool:
        node = _node_before(sequence.match, self._resumes_at(sequence))
        lacking = 1 + (node is not None and self.cache.is_slot_idle(node)) - self.cache.available_slots
        fits = lacking <= 0 or self._states_freed_by(behind, node) >= lacking
        return fits and super().could_fit(sequence, spare, behind)

    def attach(self, sequence: Sequence) -> None:
        self.look_up(sequence)
        parting = super()._resumes_at(sequence)  # where two prompts part, a third may follow
        super().attach(sequence)
        sequence.resume_points = {parting - parting % PAGE_SIZE, resume_point(sequence, sequence.given)}
        if node := _node_before(sequence.path, sequence.computed):
            sequence.states = {sequence.computed: self.cache.hold_slot(node)}
            self.cache.protect([node])

    def reserve(self, sequence: Sequence, spare: int = 0, ahead: int = 0) -> bool:
        """The number of running sequences is bounded by the states, so none are kept `spare`."""
        self._let_go(sequence, [at for at in sequence.states if at > sequence.next_position])  # of rejected tokens
        missing = max(0, 1 + ahead - len(sequence.spare_states))
        left = self.cache.available_slots - missing
        if ahead and missing > len(self.state_pool.free) and left < self.state_pool.size // 2:
            return False  # a draft is not worth a small pool's snapshots
        if left < 0 or not super().reserve(sequence, spare, ahead):
            return False
        sequence.spare_states += [self.cache.allocate_slot() for _ in range(missing)]
        sequence.reserved = 0  # every step needs a new slot
        return True

    def begin_step(
        self, plan: Mapping[Sequence, int], drafts: Mapping[Sequence, list[int]], waiting: Callable[[], list[Sequence]]
    ) -> None:
        """Each sequence's spare slots go to the end of its tokens and of each guess. Snapshots take what is left."""
        # One stays, so that the first in priority can get on by taking only others' slots.
        room = min(self._snapshots_per_step, self.cache.available_slots - 1)
        for sequence, tokens in plan.items():
            end = sequence.next_position + tokens
            if tokens > 1 or sequence.in_prompt:
                for at in self._snapshots_within(sequence, end, waiting())[: max(0, room)]:
                    sequence.states[at], room = self.cache.allocate_slot(), room - 1
            for at in range(end, end + 1 + len(drafts.get(sequence, ()))):
                sequence.states[at] = sequence.spare_states.pop()

    def advance(self, sequence: Sequence, tokens: int) -> None:
        start = sequence.computed
        super().advance(sequence, tokens)
        reached = sorted(at for at in sequence.states if start < at <= sequence.computed)
        self._let_go(sequence, [start] if start else [])
        for at in reached:
            if node := _node_before(sequence.path, at):
                self._keep_snapshot(sequence, at, node)
        self._let_go(sequence, reached[:-1])

    def share(self, sequence: Sequence, sibling: Sequence) -> None:
        super().share(sequence, sibling)
        sibling.states = {sequence.computed: sequence.states[sequence.computed]}
        self.state_pool.hold(sibling.states[sequence.computed])

    def release(self, sequence: Sequence) -> None:
        if node := _node_before(sequence.path, sequence.computed - sequence.computed % PAGE_SIZE):
            self.cache.protect([node])  # for its next turn, or for itself if it is preempted
        self._let_go(sequence, [*sequence.states])
        while sequence.spare_states:
            self.state_pool.release(sequence.spare_states.pop())
        super().release(sequence)

    def adopt_slots(self, nodes: list[Node], fill: Callable[[list[int]], None]) -> None:
        self.cache.adopt_slots(nodes, fill)

    def _resumes_at(self, sequence: Sequence) -> int:
        return self._slots_for(sequence.match, super()._resumes_at(sequence)).stop * PAGE_SIZE

    def _slots_for(self, path: list[Node], position: int) -> range:
        """The last snapshot, if there is one."""
        end = position // PAGE_SIZE
        while end and path[end - 1] not in self.cache.slots:
            end -= 1
        return range(max(0, end - 1), end)

    def _snapshots_within(self, sequence: Sequence, end: int, waiting: list[Sequence]) -> list[int]:
        """The positions before `end` that are worth one and have none, the most useful first."""
        if not self.caching or sequence.stale_kv:
            return []
        start = sequence.next_position
        sequence.resume_points |= branch_points(sequence, end, waiting)
        regular = range(start - start % self._interval, end, self._interval)
        wanted = dict.fromkeys([*sorted(sequence.resume_points), *reversed(regular)])
        return [at for at in wanted if start < at < end and _node_before(sequence.path, at) not in self.cache.slots]

    def _keep_snapshot(self, sequence: Sequence, at: int, node: Node) -> None:
        """A decode passes the end of every page. Between the regular snapshots, only its latest is kept."""
        sequence.states[at] = self.cache.add_slot(node, sequence.states[at])
        if at in sequence.resume_points:
            self.cache.protect([node])
        previous = _node_before(sequence.path, before := at - PAGE_SIZE)
        if previous and before >= sequence.given and before % self._interval and previous in self.cache.passed:
            self.cache.drop_slot(previous)

    def _let_go(self, sequence: Sequence, positions: Iterable[int]) -> None:
        for at in positions:
            if node := self._snapshot_held(sequence, at):
                self.cache.release_slot(node)
            else:
                self.state_pool.release(sequence.states[at])
            del sequence.states[at]

    def _snapshot_held(self, sequence: Sequence, at: int) -> Node | None:
        node = _node_before(sequence.path, at)
        return node if node and self.cache.slots.get(node) == sequence.states[at] else None

    def _states_freed_by(self, sequences: list[Sequence], shared: Node | None) -> int:
        holds: Counter[int] = Counter()
        for sequence in sequences:
            holds.update([*sequence.states.values(), *sequence.spare_states])
        cached = {one.states[at] for one in sequences for at in one.states if self._snapshot_held(one, at)}
        if shared:
            del holds[self.cache.slots[shared]]
        return sum(self.state_pool.holders[slot] == count + (slot in cached) for slot, count in holds.items())


def _node_before(path: list[Node], position: int) -> Node | None:
    """The one whose page ends there."""
    number, within = divmod(position, PAGE_SIZE)
    return path[number - 1] if not within and 0 < number <= len(path) else None
