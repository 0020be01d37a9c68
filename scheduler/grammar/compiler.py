"""The requests that wait for their grammar to compile, and the cache of compiled grammars."""

import contextlib
import heapq
from collections import OrderedDict
from collections.abc import Iterator

from samebit.protocol.messages import Generate
from samebit.scheduler.grammar.interface import Fork, Mask, Refusal, Reply, Worker, Workers

_AT_ONCE = 2  # one slow grammar holds up no other, and many leave the steps their cores
_MOST_CACHED = 32
_NICENESS = range(10, 20)  # of the running choices, in the order in which they start


class CompiledGrammar:
    """A grammar and its first mask. It stays usable after it has left the cache."""

    def __init__(self, text: str, compiler: "GrammarCompiler") -> None:
        self.text = text
        self.compiler = compiler
        self.worker: Worker | None = None  # while it is cached
        self.first: Reply | None = None


class GrammarCompiler:
    """Compiles grammars a few at a time, in the order of their requests' priorities, and starts their choices' workers.

    The cached grammars together take no more than `memory`.
    """

    def __init__(self, workers: Workers, memory: int) -> None:
        self.waiting: dict[int, Generate] = {}
        self.followers = 0  # the choices that have a worker
        self._workers = workers
        self._memory = memory
        self._queue: list[tuple[tuple[int, ...], int]] = []  # a heap of priorities, with their requests
        self._compiling: dict[str, CompiledGrammar] = {}
        self._sharing: dict[CompiledGrammar, list[int]] = {}  # the requests of those that are cached or compiling
        self._cached: OrderedDict[str, CompiledGrammar] = OrderedDict()  # least recently used first

    @property
    def busy(self) -> bool:
        return bool(self.waiting or self._compiling)

    def add(self, request: Generate, priority: tuple[int, ...]) -> None:
        self.waiting[request.request] = request
        if not self._share(request):
            heapq.heappush(self._queue, (priority, request.request))

    def forget(self, request: int) -> None:
        self.waiting.pop(request, None)

    def finished(self) -> Iterator[tuple[Generate, CompiledGrammar]]:
        """The requests whose grammar now has its first mask, or was refused."""
        for grammar in list(self._compiling.values()):
            if grammar.worker and (first := grammar.worker.receive(0)):
                self._finish(grammar, first)
        self._start_next()
        for grammar in [grammar for grammar in self._sharing if grammar.first]:
            for number in self._sharing.pop(grammar):
                if request := self.waiting.pop(number, None):
                    yield request, grammar

    def follow(self, grammar: CompiledGrammar, choices: int) -> Worker | None:
        """A worker for one choice, or None for now. Raises OSError if no process can be started.

        The more there are, the less CPU time a new one gets while a step runs, so together they cannot slow it much.
        """
        niceness = _NICENESS[min(self.followers, len(_NICENESS) - 1)]
        if grammar.worker:
            with contextlib.suppress(ConnectionError):
                return grammar.worker.fork(Fork(None, choices, niceness))
            self._evict(grammar)  # it was killed
        return self._workers.fork(Fork(grammar.text, choices, niceness))

    def close(self) -> None:
        for grammar in [*self._compiling.values(), *self._cached.values()]:
            self._evict(grammar)
        self._workers.close()

    def _share(self, request: Generate) -> bool:
        assert request.grammar is not None
        if request.grammar in self._cached:
            self._cached.move_to_end(request.grammar)
        if grammar := self._cached.get(request.grammar) or self._compiling.get(request.grammar):
            self._sharing.setdefault(grammar, []).append(request.request)
        return grammar is not None

    def _start_next(self) -> None:
        while self._queue:
            request = self.waiting.get(self._queue[0][1])
            if request and not (self._share(request) or self._start(request)):
                return
            heapq.heappop(self._queue)

    def _start(self, request: Generate) -> bool:
        assert request.grammar is not None
        if len(self._compiling) == _AT_ONCE:
            return False
        grammar = CompiledGrammar(request.grammar, self)
        try:
            grammar.worker = self._workers.fork(Fork(grammar.text, None, _NICENESS[0]))
            if not grammar.worker:
                return False
            self._compiling[grammar.text] = grammar
        except OSError as error:
            grammar.first = cannot_start(error)
        self._sharing[grammar] = [request.request]
        return True

    def _finish(self, grammar: CompiledGrammar, first: Reply) -> None:
        grammar.first = first
        self._cached[grammar.text] = self._compiling.pop(grammar.text)
        if isinstance(first, Refusal):
            return self._evict(grammar)
        while len(self._cached) > _MOST_CACHED or self._cached_bytes() > self._memory:
            self._evict(next(iter(self._cached.values())))

    def _cached_bytes(self) -> int:
        return sum(grammar.first.memory for grammar in self._cached.values() if isinstance(grammar.first, Mask))

    def _evict(self, grammar: CompiledGrammar) -> None:
        assert grammar.worker is not None
        self._cached.pop(grammar.text, None)
        grammar.worker.close()  # it still carries out the orders that it has
        grammar.worker = None


def cannot_start(error: OSError) -> Refusal:
    return Refusal(f"no process could be started for the grammar: {error.strerror}", by_request=False)
