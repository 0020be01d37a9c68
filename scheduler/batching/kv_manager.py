"""Gives sequences their pages: from the prefix cache, from the pool, or shared with a sibling."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping

from msgspec.structs import replace

from samebit.base.generation import PAIR
from samebit.base.integers import ceil_div
from samebit.kernels.interface import PAGE_SIZE
from samebit.scheduler.batching.sequence import Sequence
from samebit.scheduler.kv_cache.pages import PagePool, page_table
from samebit.scheduler.kv_cache.radix_cache import Node, RadixCache, Scoring, common_length
from samebit.scheduler.runner.interface import PageCopy


class KVManager:
    """The owner of the KV pool's pages and of the prefix cache. Only it changes a sequence's pages."""

    def __init__(self, pages: int, caching: bool) -> None:
        self.pool = PagePool(pages)
        self.cache = RadixCache(self.pool)
        self.caching = caching
        self._copies: list[PageCopy] = []

    @property
    def available(self) -> int:
        """Pages that no sequence holds."""
        return len(self.pool.free) + len(self.cache.idle)

    @property
    def usage(self) -> float:
        """The share of the pool that sequences hold."""
        return (self.pool.size - self.available) / self.pool.size

    @property
    def slots(self) -> Mapping[Node, int]:
        """The cached nodes' places in a second pool, if the model has one."""
        return {}

    def look_up(self, sequence: Sequence) -> int:
        """How many of a waiting sequence's positions the cache would spare it. Its length adds nothing to a repeat."""
        self.cache.match(sequence.match, sequence.namespace, sequence.tokens)
        self._read_scores(sequence)
        return self._resumes_at(sequence)

    def will_cache_more(self, running: Sequence, waiting: Sequence, cached: int) -> bool:
        """Whether `running` is about to compute the first whole page that `waiting` lacks. That is worth a wait."""
        end = ((cached + 1) // PAGE_SIZE + 1) * PAGE_SIZE
        if not (
            running.computed + 1 < end <= min(len(running.tokens), len(waiting.tokens))
            and running.namespace == waiting.namespace
            and running.tokens[end - 1] == waiting.tokens[end - 1]  # spares most pairs the comparison
        ):
            return False
        start = common_length(running.path, waiting.match) * PAGE_SIZE
        return running.tokens[start:end] == waiting.tokens[start:end]

    def could_fit(self, sequence: Sequence, spare: int, behind: list[Sequence]) -> bool:
        """Whether one that was just looked up could be attached and reserved, if those `behind` gave up their pages."""
        path = self._usable(sequence)
        lacking = self._pages_for(sequence) - self.cache.in_use(path) + spare - self.available
        return lacking <= 0 or self._freed_by(behind, path) >= lacking

    def attach(self, sequence: Sequence) -> None:
        """Starts a sequence that holds nothing from what the cache has of its tokens and of their scores."""
        sequence.computed = self.look_up(sequence)
        sequence.path, sequence.match = self._usable(sequence), []
        self.cache.hold(sequence.path)
        sequence.pages = page_table(node.page for node in sequence.path)

    def reserve(self, sequence: Sequence, spare: int = 0, ahead: int = 0) -> bool:
        """Makes room to write the sequence's tokens and `ahead` more, unless that leaves under `spare` pages."""
        pages, (writing, shared, missing) = sequence.pages, self._needs(sequence, ahead)
        if missing + shared + spare > self.available:
            return False
        if shared:
            source, pages[writing] = pages[writing], self._allocate()
            self._copies.append(PageCopy(source, pages[writing]))
            self.pool.release(source)
        for _ in range(missing):
            pages.append(self._allocate())
        sequence.reserved = min(writing + 1, len(pages)) * PAGE_SIZE
        return True

    def begin_step(
        self, plan: Mapping[Sequence, int], drafts: Mapping[Sequence, list[int]], waiting: Callable[[], list[Sequence]]
    ) -> None:
        """Learns how many tokens each sequence runs next, and who is next in the queue. Pages need neither."""

    def take_copies(self) -> list[PageCopy]:
        """The pages to copy, in this order, before the step writes anything."""
        copies, self._copies = self._copies, []
        return copies

    def advance(self, sequence: Sequence, tokens: int) -> None:
        """Records that `tokens` more positions ran, and publishes the pages and scores that they completed."""
        start = sequence.computed
        sequence.computed = end = start + tokens
        if end <= sequence.given or end % PAGE_SIZE < tokens:  # within a page, a decode completes nothing
            self._publish(sequence, start)

    def share(self, sequence: Sequence, sibling: Sequence) -> None:
        """Lets `sibling` read the sequence's pages. Whoever writes to the last, partial one copies it first."""
        sibling.pages, sibling.path, sibling.computed = sequence.pages[:], list(sequence.path), sequence.computed
        sequence.reserved = 0
        for page in sibling.pages:
            self.pool.hold(page)

    def release(self, sequence: Sequence) -> None:
        for page in reversed(sequence.pages[len(sequence.path) :]):
            self.pool.release(page)
        self.cache.release(sequence.path)
        sequence.pages, sequence.path, sequence.computed, sequence.in_flight = page_table(), [], 0, 0
        sequence.reserved, sequence.stale_kv = 0, False

    def outdate(self, holders: Iterable[Sequence]) -> None:
        """The weights change. These sequences, the only ones with pages, keep them for themselves."""
        self.cache.clear()
        for sequence in holders:
            sequence.path, sequence.stale_kv, sequence.reserved = [], True, 0

    def slots_to_resume(self, path: list[Node], length: int) -> list[int]:
        """Which nodes' slots a sequence of this length would start from, by their places in its cached `path`."""
        positions = {min(len(path) * PAGE_SIZE, length - 1)} if path else set()
        if path and path[-1].scoring:  # if it wants scores, the position before the first unknown one has to run
            positions.add(len(path) * PAGE_SIZE - 1)
        return sorted({number for position in positions for number in self._slots_for(path, position)})

    def adopt_pages(
        self,
        path: list[Node],
        namespace: Hashable,
        tokens: tuple[int, ...],
        count: int,
        fill: Callable[[list[int]], None],
    ) -> None:
        """Extends the tokens' longest cached `path` by up to `count` idle pages that were computed elsewhere.

        It takes no page from a sequence. The pending copies must have been made.
        """
        self.cache.hold(path)  # or it might evict its own end
        try:
            pages = [self._allocate() for _ in range(min(count, self.available))]
            with self.pool.released_on_error(pages):
                fill(pages)
            for page in pages:
                path.append(self.cache.extend(path, namespace, tokens, page))
        finally:
            self.cache.release(path)

    def adopt_slots(self, nodes: list[Node], fill: Callable[[list[int]], None]) -> None:
        """The same for some nodes' slots, if the model has a second pool."""

    def _publish(self, sequence: Sequence, start: int) -> None:
        """Gives the cache the pages and scores that the sequence has completed since this position."""
        if not self.caching or sequence.stale_kv:
            return
        for number in range(len(sequence.path), sequence.computed // PAGE_SIZE):
            node = self.cache.extend(sequence.path, sequence.namespace, sequence.tokens, sequence.pages[number])
            sequence.path.append(node)
            sequence.pages[number] = node.page
        self._write_scores(sequence, start // PAGE_SIZE)

    def _slots_for(self, path: list[Node], position: int) -> range:
        """Those that a hit starts from, once it has gone back from this position as far as it must."""
        return range(0)

    def _resumes_at(self, sequence: Sequence) -> int:
        """The position before the first unknown token or score always runs, since its logits are what gives them."""
        first_unknown = len(sequence.scores) if sequence.needs_scores else len(sequence.tokens)
        return min(len(sequence.match) * PAGE_SIZE, first_unknown - 1)

    def _usable(self, sequence: Sequence) -> list[Node]:
        """The nodes of its match that it would hold."""
        return sequence.match

    def _freed_by(self, sequences: list[Sequence], shared: list[Node]) -> int:
        """How many pages would become available without these sequences, besides those of the `shared` path."""
        holds: Counter[int] = Counter()
        cached: set[int] = set()
        for sequence in sequences:
            own = common_length(sequence.path, shared)
            holds.update(sequence.pages[own:])
            cached.update(sequence.pages[own : len(sequence.path)])
        return sum(self.pool.holders[page] == count + (page in cached) for page, count in holds.items())

    def _needs(self, sequence: Sequence, ahead: int) -> tuple[int, bool, int]:
        """Which of its pages it writes next, whether it has to copy that one first, and how many it has to add."""
        pages, writing = sequence.pages, max(sequence.next_position, sequence.stored) // PAGE_SIZE
        shared = writing < len(pages) and self.pool.holders[pages[writing]] > 1
        return writing, shared, max(0, self._pages_for(sequence, ahead) - len(pages))

    def _pages_for(self, sequence: Sequence, ahead: int = 0) -> int:
        return ceil_div(len(sequence.tokens) + sequence.runs_ahead + ahead, PAGE_SIZE)

    def _allocate(self) -> int:
        if not self.pool.free:
            self.cache.evict()
        return self.pool.allocate()

    def _read_scores(self, sequence: Sequence) -> None:
        params, scores = sequence.request.params, sequence.scores
        if params.prompt_logprobs is None or params.scores_by_position or not sequence.needs_scores:
            return
        scoring = Scoring.of(params)
        for number in range(len(scores) // PAGE_SIZE, len(sequence.match)):
            if not (node := sequence.match[number]).has_scores(scoring):
                break
            scores += [
                replace(
                    result,
                    packed_alternatives=result.packed_alternatives[: params.prompt_logprobs * PAIR.size],
                    listed=result.listed[: len(params.listed_tokens)],
                    entropy=result.entropy if params.return_entropy else None,
                )
                for result in node.scores[len(scores) % PAGE_SIZE :]
            ]
        del scores[len(sequence.prompt) :]  # the match may run on into an output that was given

    def _write_scores(self, sequence: Sequence, first_page: int) -> None:
        params = sequence.request.params
        if params.prompt_logprobs is None or params.scores_by_position:
            return
        if params.prompt_logprobs_start:  # the pages up to there lack some scores
            first_page = max(first_page, params.prompt_logprobs_start // PAGE_SIZE + 1)
        for number in range(first_page, min(len(sequence.path), len(sequence.scores) // PAGE_SIZE)):
            node, scoring = sequence.path[number], Scoring.of(params)
            if not node.has_scores(scoring):
                node.keep_scores(sequence.scores[number * PAGE_SIZE : (number + 1) * PAGE_SIZE], scoring)
