"""Moves a cached prefix from one replica's prefix cache into another's. Whatever goes wrong is a cache miss."""

import itertools
import logging
from collections import deque
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future
from typing import NamedTuple

import msgspec
import numpy as np
from msgspec.structs import replace

from samebit.kernels.interface import PAGE_SIZE, Contents
from samebit.protocol.messages import State
from samebit.scheduler.batching.kv_manager import KVManager
from samebit.scheduler.kv_cache.radix_cache import Node
from samebit.scheduler.kv_cache.route_store import RouteStore
from samebit.scheduler.runner.interface import Forward, LogitQueries, Runner
from samebit.scheduler.transfer.interface import Frames, Transport
from samebit.scheduler.transfer.prefix_pieces import Offer, Piece, Scores, cut_into_pieces, pack, unpack

_PIECES_IN_FLIGHT = 8  # the source answers only between its steps, and a prefill's are long
_log = logging.getLogger(__name__)


class PrefixQuestion(msgspec.Struct, frozen=True, tag=True):
    """Asks for an offer, or for a piece of one. An answer with no frames says that the source does not have it."""

    fingerprint: str
    namespace: tuple[str | None, str | None]
    tokens: tuple[int, ...]
    routes: bool  # whether pages have to come with their routed experts
    piece: Piece | None = None


class _Asked(NamedTuple):
    question: PrefixQuestion
    answer: Future[Frames]


class _Miss(Exception):
    """Ends a fetch early, through nobody's fault."""


class Prefixes:
    """Both ends of a prefix's transfer. Neither holds a page between two steps, so nobody waits for one.

    Steps in flight need no draining: they write no cached page, and the runner does its work in order.
    """

    def __init__(
        self,
        runner: Runner,
        kv_manager: KVManager,
        routes: RouteStore | None,
        transport: Transport,
        state: Callable[[], State],
        seconds: float,
    ) -> None:
        self.tokens = 0  # taken in
        self.failures = 0
        self._runner, self._kv_manager, self._routes = runner, kv_manager, routes
        self._transport, self._state, self._seconds = transport, state, seconds

    def answer(self, question: PrefixQuestion) -> Frames:
        if not self._serves(question):
            return []
        path, piece = self._path_of(question), question.piece
        if piece is None:
            slots = self._kv_manager.slots_to_resume(path, len(question.tokens))
            return pack(question, Offer([node.scoring for node in path], slots))
        if piece.end > len(path) or any(path[number] not in self._kv_manager.slots for number in piece.slots):
            return []  # evicted since the offer
        pages = [path[number].page for number in piece.pages]
        slots = [self._kv_manager.slots[path[number]] for number in piece.slots]
        return pack(
            question,
            [(path[number].scoring, path[number].scores) for number in piece.scores],
            self._runner.read("pages", pages).ravel().data,
            self._runner.read("slots", slots).ravel().data,
            self._routes.read_pages(pages).ravel().data if self._routes and question.routes else b"",
        )

    def fetch(
        self, address: str, namespace: tuple[str | None, str | None], tokens: Sequence[int]
    ) -> Generator[None, None, None]:
        """A job to resume between steps, each time for at most one piece. What has come stays, however it ends."""
        question = PrefixQuestion(self._state().system_fingerprint, namespace, tuple(tokens), bool(self._routes))
        if len(tokens) < PAGE_SIZE or not (self._kv_manager.caching and self._serves(question)):
            return
        try:
            offer, _ = unpack(question, (yield from self._wait_for(self._ask(address, question))), Offer)
            asking = (
                self._ask(address, replace(question, tokens=question.tokens[: piece.end * PAGE_SIZE], piece=piece))
                for piece in self._lacking(offer, self._path_of(question))
            )
            in_flight = deque(itertools.islice(asking, _PIECES_IN_FLIGHT))
            while in_flight:
                asked = in_flight.popleft()
                self._take_in(asked.question, (yield from self._wait_for(asked)))
                in_flight.extend(itertools.islice(asking, 1))
        except _Miss:
            pass
        except (OSError, ValueError, msgspec.DecodeError) as error:
            self.failures += 1
            _log.warning("cannot fetch a prefix from %s, so it is computed here: %s", address, error)

    def _serves(self, question: PrefixQuestion) -> bool:
        state = self._state()
        has_routes = self._routes is not None or not question.routes
        return state.system_fingerprint == question.fingerprint and not state.released and has_routes

    def _path_of(self, question: PrefixQuestion) -> list[Node]:
        path: list[Node] = []
        self._kv_manager.cache.match(path, question.namespace, question.tokens)
        return path

    def _ask(self, address: str, question: PrefixQuestion) -> _Asked:
        return _Asked(question, self._transport.ask(address, msgspec.msgpack.encode(question), self._seconds))

    def _wait_for(self, asked: _Asked) -> Generator[None, None, Frames]:
        yield  # even if it has come, so that a step runs between two pieces
        while self._serves(asked.question) and not asked.answer.done():
            yield
        if not (self._serves(asked.question) and (frames := asked.answer.result())):
            raise _Miss
        return frames

    def _lacking(self, offer: Offer, path: list[Node]) -> list[Piece]:
        slots = {number for number in offer.slots if number >= len(path) or path[number] not in self._kv_manager.slots}
        sizes = self._runner.contents_bytes
        return list(cut_into_pieces(offer, path, slots, sizes["pages"], sizes["slots"]))

    def _take_in(self, question: PrefixQuestion, answer: Frames) -> None:
        piece, sizes = question.piece, self._runner.contents_bytes
        assert piece is not None
        scores, (pages, slots, routes) = unpack(question, answer, Scores)
        page_contents = _rows(pages, len(piece.pages), sizes["pages"])
        slot_contents = _rows(slots, len(piece.slots), sizes["slots"])
        page_routes = _rows(routes, len(piece.pages), self._routes.page_bytes if self._routes else 0)

        path = self._path_of(question)
        if len(path) < piece.end - len(piece.pages):
            raise _Miss  # the pages before it were evicted meanwhile
        self._copy_pending_pages()
        self._add_pages(question, path, page_contents, page_routes)
        for number, (scoring, results) in zip(piece.scores, scores, strict=True):
            if number < len(path) and scoring and not path[number].has_scores(scoring):
                path[number].keep_scores(results, scoring)
        if len(path) < piece.end:
            raise _Miss  # the pool is full
        self._add_slots([path[number] for number in piece.slots], slot_contents)

    def _copy_pending_pages(self) -> None:
        """A copy that waits for the next step may be to or from a page that has been freed, and is given out next."""
        if copies := self._kv_manager.take_copies():
            self._runner.submit(LogitQueries(), Forward(copies))
            for source, target, sliding in copies:
                if self._routes and not sliding:
                    self._routes.copy_page(source, target)

    def _add_pages(self, question: PrefixQuestion, path: list[Node], contents: Contents, routes: Contents) -> None:
        """The contents are those of the question's last pages. The cache may have got some of them meanwhile."""
        count = len(question.tokens) // PAGE_SIZE - len(path)
        first = len(contents) - count

        def fill(pages: list[int]) -> None:
            rows = slice(first, first + len(pages))
            self._runner.write("pages", pages, contents[rows])
            if self._routes:
                self._routes.write_pages(pages, routes[rows])
            self.tokens += len(pages) * PAGE_SIZE

        self._kv_manager.adopt_pages(path, question.namespace, question.tokens, count, fill)

    def _add_slots(self, nodes: list[Node], contents: Contents) -> None:
        self._kv_manager.adopt_slots(nodes, lambda slots: self._runner.write("slots", slots, contents[: len(slots)]))


def _rows(frame: bytes | memoryview, count: int, size: int) -> Contents:
    if len(frame) != count * size:
        raise ValueError("its pools are not like this one's; the context lengths may differ")
    return np.frombuffer(frame, np.uint8).reshape(count, size)
