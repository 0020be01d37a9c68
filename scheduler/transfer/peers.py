"""A scheduler's dealings with the other replicas: it answers their questions, and fetches its requests' prompts."""

from collections import Counter
from collections.abc import Generator
from typing import NamedTuple

import msgspec

from samebit.protocol.messages import Generate
from samebit.scheduler.transfer.interface import Frames, Transport
from samebit.scheduler.transfer.prefixes import Prefixes, PrefixQuestion
from samebit.scheduler.transfer.replication import Replication
from samebit.scheduler.transfer.tensors import GetAdapter, GetTensors, ListTensors

_FETCHES_PER_SOURCE = 2  # each takes in a piece between two steps, which all decodes wait for
_Question = PrefixQuestion | ListTensors | GetTensors | GetAdapter


class _Fetch(NamedTuple):
    request: Generate
    source: str
    job: Generator[None, None, None]


class Peers:
    """The other replicas, as one scheduler sees them."""

    def __init__(self, transport: Transport, prefixes: Prefixes, replication: Replication) -> None:
        self.address = transport.address
        self.prefixes = prefixes
        self.replication = replication
        self.fetching: dict[int, _Fetch] = {}  # by request, in order of arrival
        self._transport = transport

    @property
    def waiting_choices(self) -> int:
        return sum(len(fetch.request.seeds) for fetch in self.fetching.values())

    def fetch(self, request: Generate, source: str, adapter_digest: str | None) -> None:
        """Holds the request back until the cache has what the source can give of its prompts."""

        def job() -> Generator[None, None, None]:
            for number, prompt in enumerate(request.prompts):
                tokens = prompt + request.output_of(number)
                yield from self.prefixes.fetch(source, (request.cache_salt, adapter_digest), tokens)

        self.fetching[request.request] = _Fetch(request, source, job())

    def forget(self, request: int) -> None:
        if fetch := self.fetching.pop(request, None):
            fetch.job.close()

    def advance(self) -> list[Generate]:
        """Returns the requests that are held back no longer."""
        self._transport.serve(self._answer)
        active: Counter[str] = Counter()
        failed: set[str] = set()  # or each request would wait for the same dead source in turn
        ended = []
        for request, source, job in self.fetching.values():
            if source in failed:
                ended.append(request)
            elif active[source] < _FETCHES_PER_SOURCE:
                active[source] += 1
                failures = self.prefixes.failures
                if next(job, True) or self.prefixes.failures > failures:
                    ended.append(request)
                if self.prefixes.failures > failures:
                    failed.add(source)
        for request in ended:
            self.forget(request.request)
        return ended

    def _answer(self, data: bytes) -> Frames:
        question: _Question = msgspec.msgpack.decode(data, type=_Question)
        if isinstance(question, PrefixQuestion):
            return self.prefixes.answer(question)
        return self.replication.answer(question)
