"""The requests that wait for their grammar to compile, and the cache of compiled grammars."""

import contextlib
import heapq
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from weakref import WeakValueDictionary

from samebit.protocol.messages import Generate
from samebit.scheduler.grammar.interface import Compile, Follow, Mask, Refusal, Reply, Worker, Workers

_MOST_ORDERED = 16  # they compile a few at a time, and this many keep that going through a long step
_MOST_CACHED = 32
_NICENESS = range(10, 20)  # of the running choices, in the order in which they start


class CompiledGrammar:
    """A grammar and its first mask. If it has left the cache when a choice needs it, it is compiled again."""

    def __init__(self, text: str, compiler: "GrammarCompiler") -> None:
        self.text = text
        self.compiler = compiler
        self.worker: Worker | None = None  # while it compiles or is cached
        self.first: Reply | None = None


class GrammarCompiler:
    """Has grammars compiled in the order of their requests' priorities, and starts their choices' workers.

    The cached grammars together take no more than `memory`.
    """

    def __init__(self, workers: Workers, memory: int) -> None:
        self.waiting: dict[int, Generate] = {}
        self.followers = 0  # the choices that have a worker
        self._workers = workers
        self._memory = memory
        self._known: WeakValueDictionary[str, CompiledGrammar] = WeakValueDictionary()
        self._queue: list[tuple[tuple[int, ...], int]] = []  # a heap of priorities, with their requests
        self._needed_again: dict[CompiledGrammar, None] = {}  # these go before the queue
        self._compiling: list[CompiledGrammar] = []
        self._requests_of: dict[CompiledGrammar, list[int]] = {}  # those that have left the queue
        self._cached: OrderedDict[CompiledGrammar, int] = OrderedDict()  # with its bytes; least recently used first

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
        for grammar in list(self._compiling):
            if grammar.worker and (first := grammar.worker.receive(0)):
                self._finish(grammar, first)
        self._start_more()
        for grammar in [grammar for grammar in self._requests_of if grammar.first]:
            for number in self._requests_of.pop(grammar):
                if request := self.waiting.pop(number, None):
                    yield request, grammar

    def follow(self, grammar: CompiledGrammar, tokens: Sequence[int]) -> Worker | Refusal | None:
        """A worker for a choice that has come past these tokens, or None for now.

        The more there are, the less CPU time a new one gets while a step runs, so together they cannot slow it much.
        """
        if isinstance(grammar.first, Refusal):
            return grammar.first
        if grammar.worker and grammar in self._cached:
            self._cached.move_to_end(grammar)
            try:
                with contextlib.suppress(ConnectionError):
                    return grammar.worker.fork(
                        Follow(tuple(tokens), _NICENESS[min(self.followers, len(_NICENESS) - 1)])
                    )
            except OSError as error:
                return _cannot_start(error)
            self._evict(grammar)  # it was killed
        if not grammar.worker:
            self._needed_again[grammar] = None
        return None

    def close(self) -> None:
        for grammar in [*self._compiling, *self._cached]:
            self._evict(grammar)
        self._workers.close()

    def _share(self, request: Generate) -> bool:
        assert request.grammar is not None
        if grammar := self._known.get(request.grammar):
            self._requests_of.setdefault(grammar, []).append(request.request)
        return grammar is not None

    def _start_more(self) -> None:
        for grammar in list(self._needed_again):
            if not self._start(grammar):
                return
            del self._needed_again[grammar]
        while self._queue:
            request = self.waiting.get(self._queue[0][1])
            if request and not self._share(request):
                assert request.grammar is not None
                if not self._start(grammar := CompiledGrammar(request.grammar, self)):
                    return
                self._requests_of[grammar] = [request.request]
            heapq.heappop(self._queue)

    def _start(self, grammar: CompiledGrammar) -> bool:
        """False if it has to wait."""
        if len(self._compiling) == _MOST_ORDERED:
            return False
        try:
            grammar.worker = self._workers.fork(Compile(grammar.text, _NICENESS[0], timed=grammar.first is None))
        except OSError as error:
            self._refuse(grammar, _cannot_start(error))
            return True
        if grammar.worker:
            self._compiling.append(grammar)
            self._known[grammar.text] = grammar
        return grammar.worker is not None

    def _finish(self, grammar: CompiledGrammar, first: Reply) -> None:
        self._compiling.remove(grammar)
        if not isinstance(first, Mask):
            self._evict(grammar)
            return self._refuse(grammar, first)
        grammar.first, self._cached[grammar] = first, first.memory
        while len(self._cached) > _MOST_CACHED or (len(self._cached) > 1 and sum(self._cached.values()) > self._memory):
            self._evict(next(iter(self._cached)))

    def _refuse(self, grammar: CompiledGrammar, refusal: Refusal) -> None:
        grammar.first = refusal
        self._known.pop(grammar.text, None)

    def _evict(self, grammar: CompiledGrammar) -> None:
        assert grammar.worker is not None
        self._cached.pop(grammar, None)
        grammar.worker.close()  # it still carries out the orders that it has
        grammar.worker = None


def _cannot_start(error: OSError) -> Refusal:
    return Refusal(f"no process could be started for the grammar: {error.strerror}", by_request=False)
