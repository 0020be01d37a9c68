"""The prefix cache of a model with sliding windows, whose nodes may lose their window pages and stay in the tree."""

from collections import OrderedDict

from samebit.scheduler.kv_cache.pages import PagePool
from samebit.scheduler.kv_cache.radix_cache import Node, RadixCache

_PASSED_SHARE = 1 / 4  # of the idle pages. So a prefix that was just computed is still there for one that waits for it


class WindowCache(RadixCache):
    """A radix cache in which a node may also have a page of the sliding pool.

    Those are evicted by a segmented LRU. Pages just before a point where a later request is likely to go on are
    *protected*, and those that a window merely *passed* go first. So one long prompt cannot sweep out all the others.
    """

    def __init__(self, pool: PagePool, window_pool: PagePool) -> None:
        super().__init__(pool)
        self.window_pages: dict[Node, int] = {}
        self.passed: OrderedDict[Node, None] = OrderedDict()  # idle ones, least recently used first, like the next
        self.protected: OrderedDict[Node, None] = OrderedDict()
        self._marked: set[Node] = set()  # as protected, whether or not they have an idle page now
        self._window_pool = window_pool

    @property
    def idle_windows(self) -> int:
        return len(self.passed) + len(self.protected)

    def is_window_idle(self, node: Node) -> bool:
        return node in self._queue(node)

    def hold_window(self, node: Node) -> int:
        self._queue(node).pop(node, None)
        self._window_pool.hold(page := self.window_pages[node])
        return page

    def add_window(self, node: Node, page: int) -> int:
        """The caller has just filled `page`. If the node has one already, the caller's hold moves to that."""
        self.window_pages.setdefault(node, page)
        if (kept := self.hold_window(node)) != page:
            self._window_pool.release(page)
        return kept

    def release_window(self, node: Node) -> None:
        self._window_pool.release(page := self.window_pages[node])
        if self._window_pool.holders[page] == 1:
            self._queue(node)[node] = None

    def protect(self, nodes: list[Node]) -> None:
        for node in nodes:
            self._marked.add(node)
            if node in self.passed:
                self.protected[node] = self.passed.pop(node)

    def evict_window(self) -> None:
        queue = self.passed if len(self.passed) > _PASSED_SHARE * self.idle_windows else self.protected
        self._drop_window(next(iter(queue)))

    def _drop(self, node: Node) -> None:
        super()._drop(node)
        if node in self.window_pages:
            self._drop_window(node)
        self._marked.discard(node)

    def _drop_window(self, node: Node) -> None:
        self._queue(node).pop(node, None)
        self._window_pool.release(self.window_pages.pop(node))

    def _queue(self, node: Node) -> OrderedDict[Node, None]:
        return self.protected if node in self._marked else self.passed
