"""The prefix cache of a model with a second pool: of window pages, or of recurrent states."""

from collections import OrderedDict
from collections.abc import Callable

from samebit.scheduler.kv_cache.pages import PagePool
from samebit.scheduler.kv_cache.radix_cache import Node, RadixCache

_PASSED_SHARE = 1 / 4  # of the idle slots. So a prefix that was just computed is still there for one that waits for it


class HybridCache(RadixCache):
    """A radix cache in which a node may also have a slot of a second pool, and may lose that and stay in the tree.

    Slots are evicted by a segmented LRU. Those at a point where a later request is likely to go on are *protected*,
    and those that a sequence merely *passed* go first. So one long prompt cannot sweep out all the others.
    """

    def __init__(self, pool: PagePool, slot_pool: PagePool) -> None:
        super().__init__(pool)
        self.slots: dict[Node, int] = {}
        self.passed: OrderedDict[Node, None] = OrderedDict()  # idle ones, least recently used first, like the next
        self.protected: OrderedDict[Node, None] = OrderedDict()
        self._marked: set[Node] = set()  # as protected, whether or not they have an idle slot now
        self._slot_pool = slot_pool

    @property
    def idle_slots(self) -> int:
        return len(self.passed) + len(self.protected)

    @property
    def available_slots(self) -> int:
        """Those that no sequence holds."""
        return len(self._slot_pool.free) + self.idle_slots

    @property
    def slot_usage(self) -> float:
        return (self._slot_pool.size - self.available_slots) / self._slot_pool.size

    def is_slot_idle(self, node: Node) -> bool:
        return node in self._queue(node)

    def allocate_slot(self) -> int:
        if not self._slot_pool.free:
            self.evict_slot()
        return self._slot_pool.allocate()

    def hold_slot(self, node: Node) -> int:
        self._queue(node).pop(node, None)
        self._slot_pool.hold(slot := self.slots[node])
        return slot

    def add_slot(self, node: Node, slot: int) -> int:
        """The caller has just filled `slot`. If the node has one already, the caller's hold moves to that."""
        self.slots.setdefault(node, slot)
        if (kept := self.hold_slot(node)) != slot:
            self._slot_pool.release(slot)
        return kept

    def adopt_slots(self, nodes: list[Node], fill: Callable[[list[int]], None]) -> None:
        """Gives idle, protected slots to as many of the first nodes as there is room for."""
        slots = [self.allocate_slot() for _ in nodes[: self.available_slots]]
        with self._slot_pool.released_on_error(slots):
            fill(slots)
        for node, slot in zip(nodes, slots, strict=False):
            self.add_slot(node, slot)
            self.protect([node])
            self.release_slot(node)

    def release_slot(self, node: Node) -> None:
        self._slot_pool.release(slot := self.slots[node])
        if self._slot_pool.holders[slot] == 1:
            self._queue(node)[node] = None

    def protect(self, nodes: list[Node]) -> None:
        for node in nodes:
            self._marked.add(node)
            if node in self.passed:
                self.protected[node] = self.passed.pop(node)

    def evict_slot(self) -> None:
        queue = self.passed if len(self.passed) > _PASSED_SHARE * self.idle_slots else self.protected
        self.drop_slot(next(iter(queue)))

    def drop_slot(self, node: Node) -> None:
        self._queue(node).pop(node, None)
        self._slot_pool.release(self.slots.pop(node))

    def _drop(self, node: Node) -> None:
        super()._drop(node)
        if node in self.slots:
            self.drop_slot(node)
        self._marked.discard(node)

    def _queue(self, node: Node) -> OrderedDict[Node, None]:
        return self.protected if node in self._marked else self.passed
