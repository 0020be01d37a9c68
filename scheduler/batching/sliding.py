"""The pages of a model with sliding windows. Its sequences let go of those that their window has passed."""

from collections import Counter
from collections.abc import Callable, Mapping

from samebit.base.integers import ceil_div
from samebit.kernels.interface import PAGE_SIZE
from samebit.protocol.messages import SlidingPool
from samebit.scheduler.batching.kv_manager import KVManager
from samebit.scheduler.batching.sequence import Sequence
from samebit.scheduler.kv_cache.hybrid_cache import HybridCache
from samebit.scheduler.kv_cache.pages import PagePool, page_table
from samebit.scheduler.kv_cache.radix_cache import Node
from samebit.scheduler.runner.interface import PageCopy

_MARGIN = 2  # pages. A prompt's last position runs again, and a next turn may part from it a little before its end


class SlidingKVManager(KVManager):
    """A KVManager with a second pool, for the layers that have a window.

    A sequence holds its `window_pages` from the window of its first position that is not `computed`. Steps in flight
    do not move that, so a position that runs again finds its window: after a fault, a late mask or a wrong draft.

    A model that has only such layers still gets full pages. They take no memory, and the cache's tree is made of them.
    """

    cache: HybridCache

    def __init__(self, pages: int, caching: bool, sliding: SlidingPool) -> None:
        super().__init__(pages, caching)
        self.window_pool = PagePool(sliding.pages)
        self.cache = HybridCache(self.pool, self.window_pool)
        self._reach, self._most_held = sliding.reach, sliding.most_held

    @property
    def usage(self) -> float:
        return max(super().usage, self.cache.slot_usage)

    @property
    def slots(self) -> Mapping[Node, int]:
        return self.cache.slots

    def could_fit(self, sequence: Sequence, spare: int, behind: list[Sequence]) -> bool:
        first = self._first_held(self._resumes_at(sequence))
        shared = self._usable(sequence)[first:]
        in_use = sum(not self.cache.is_slot_idle(node) for node in shared)
        lacking = self._end_held(sequence, first) - first - in_use + spare - self.cache.available_slots
        fits = lacking <= 0 or self._windows_freed_by(behind, shared) >= lacking
        return fits and super().could_fit(sequence, spare, behind)

    def attach(self, sequence: Sequence) -> None:
        match = sequence.match
        super().attach(sequence)
        self._protect(match)  # where two prompts part, a third may follow
        first = self._first_held(sequence.computed)
        sequence.window_pages = page_table([0] * first + [self.cache.hold_slot(node) for node in sequence.path[first:]])

    def reserve(self, sequence: Sequence, spare: int = 0, ahead: int = 0) -> bool:
        pages, (writing, shared, _) = sequence.window_pages, self._needs(sequence, ahead)  # both pools share alike
        missing = max(0, self._end_held(sequence, self._first_held(sequence.computed), ahead) - len(pages))
        if missing + shared + spare > self.cache.available_slots or not super().reserve(sequence, spare, ahead):
            return False
        if shared:
            source, pages[writing] = pages[writing], self.cache.allocate_slot()
            self._copies.append(PageCopy(source, pages[writing], sliding=True))
            self.window_pool.release(source)
        for _ in range(missing):
            pages.append(self.cache.allocate_slot())
        sequence.reserved = min(sequence.reserved, len(pages) * PAGE_SIZE)
        return True

    def share(self, sequence: Sequence, sibling: Sequence) -> None:
        super().share(sequence, sibling)
        sibling.window_pages = sequence.window_pages[:]
        for number in self.held(sibling):
            self.window_pool.hold(sibling.window_pages[number])

    def release(self, sequence: Sequence) -> None:
        self._protect(sequence.path)
        self._let_go(sequence, self.held(sequence)[::-1])
        sequence.window_pages = page_table()
        super().release(sequence)

    def adopt_slots(self, nodes: list[Node], fill: Callable[[list[int]], None]) -> None:
        self.cache.adopt_slots(nodes, fill)

    def held(self, sequence: Sequence) -> range:
        """Which of its window pages are its to read."""
        return range(self._first_held(sequence.computed), len(sequence.window_pages))

    def _publish(self, sequence: Sequence, start: int) -> None:
        """It also lets go of the pages that its window has passed."""
        pages, published = sequence.window_pages, len(sequence.path)
        super()._publish(sequence, start)
        for number in range(published, len(sequence.path)):
            pages[number] = self.cache.add_slot(sequence.path[number], pages[number])
        if sequence.computed == sequence.given:
            self._protect(sequence.path)
        self._let_go(sequence, range(self._first_held(start), self._first_held(sequence.computed)))

    def _resumes_at(self, sequence: Sequence) -> int:
        position = super()._resumes_at(sequence)
        return min(position, self._slots_for(sequence.match, position).stop * PAGE_SIZE)

    def _slots_for(self, path: list[Node], position: int) -> range:
        """The cache's hit goes back to the last position whose whole window is there."""
        while True:
            window = range(self._first_held(position), ceil_div(position, PAGE_SIZE))
            gap = next((number for number in window if path[number] not in self.cache.slots), None)
            if gap is None:
                return window
            position = gap * PAGE_SIZE

    def _usable(self, sequence: Sequence) -> list[Node]:
        """It has to write the later window pages, and a position is written to both pools or to neither."""
        return sequence.match[: ceil_div(self._resumes_at(sequence), PAGE_SIZE)]

    def _first_held(self, position: int) -> int:
        return max(0, position // PAGE_SIZE - self._reach)

    def _end_held(self, sequence: Sequence, first: int, ahead: int = 0) -> int:
        """A long prompt takes all that it will need from the start, so that it is not admitted only to be preempted."""
        return min(self._pages_for(sequence, ahead), first + self._most_held + ceil_div(ahead, PAGE_SIZE))

    def _windows_freed_by(self, sequences: list[Sequence], shared: list[Node]) -> int:
        holds: Counter[int] = Counter()
        cached: set[int] = set()
        for sequence in sequences:
            first = self.held(sequence).start
            holds.update(sequence.window_pages[first:])
            cached.update(sequence.window_pages[first : len(sequence.path)])
        for node in shared:
            del holds[self.cache.slots[node]]
        return sum(self.window_pool.holders[page] == count + (page in cached) for page, count in holds.items())

    def _protect(self, path: list[Node]) -> None:
        self.cache.protect(path[-(self._reach + _MARGIN) :])

    def _let_go(self, sequence: Sequence, numbers: range) -> None:
        for number in numbers:
            if number < len(sequence.path):
                self.cache.release_slot(sequence.path[number])
            else:
                self.window_pool.release(sequence.window_pages[number])
            sequence.window_pages[number] = 0
