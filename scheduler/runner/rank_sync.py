"""Rank 0 alone schedules and samples. Before it does anything with its shard, it has the others do the same."""

import contextlib
from array import array
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NoReturn

import msgspec
import numpy as np
from msgspec.structs import replace

from samebit.kernels.interface import Array, Contents, Factors, Span, Weights
from samebit.processes.ipc import IpcLink
from samebit.protocol.commands import Ping, Tensor
from samebit.scheduler.runner.interface import PageCopy, Store
from samebit.scheduler.runner.shard import NoRoom, Pass, Shard


class _Order(msgspec.Struct, frozen=True, tag=True):
    pass


class CopyPages(_Order, frozen=True):
    """An order for Shard.copy_pages."""

    copies: list[PageCopy]


class ReadContents(_Order, frozen=True):
    """An order to give this rank's heads of some pages or slots."""

    store: Store
    places: list[int]


class WriteContents(_Order, frozen=True):
    """An order to write this rank's heads of some pages or slots."""

    store: Store
    places: list[int]
    parts: list[Tensor]  # one for each pool


class Forward(_Order, frozen=True):
    """An order to prepare and run a forward pass."""

    spans: list[Span]  # without their page tables
    tables: list[tuple[bytes, bytes]]  # each one's `pages` and `window_pages`, as words
    wanted: list[int]


class Logits(_Order, frozen=True):
    """An order for Shard.logits."""

    first: int
    end: int


class Write(_Order, frozen=True):
    """An order to write this rank's parts of a tensor."""

    parts: list[Tensor]


class LoadSlot(_Order, frozen=True):
    """An order for Shard.load_adapter. Adapters are small, so each rank gets all and takes its part."""

    slot: int
    factors: list[tuple[Tensor, Tensor, float]]  # under their module's name


class ReleasePool(_Order, frozen=True):
    """An order for Shard.release_pool."""


class RestorePool(_Order, frozen=True):
    """An order for Shard.restore_pool."""


class MoveWeights(_Order, frozen=True):
    """An order for Shard.move_weights."""

    to_host: bool


Order = (
    Ping | CopyPages | ReadContents | WriteContents | Forward | Logits
    | Write | LoadSlot | ReleasePool | RestorePool | MoveWeights
)  # fmt: skip


class OutOfStep(BaseException):
    """A rank failed where the others went on. It is no Exception, since nothing may take it for one request's fault."""


class Leader:
    """Rank 0's shard, wrapped so that every other rank is told to make the same calls."""

    def __init__(self, shard: Shard, followers: Sequence[Callable[[list[Order]], None]]) -> None:
        self.prepare = shard.prepare
        self._shard = shard
        self._followers = followers
        with self._together(Ping()):
            shard.meet()  # so their sockets are connected before the files go

    def copy_pages(self, copies: list[PageCopy]) -> None:
        with self._together(CopyPages(copies)):
            self._shard.copy_pages(copies)

    def read(self, store: Store, places: list[int]) -> Contents:
        with self._together(ReadContents(store, places)):
            return self._shard.read(store, places)

    def write(self, store: Store, places: list[int], contents: Contents) -> None:
        for rank, send in enumerate(self._followers, start=1):
            parts = self._shard.contents.cut(store, contents, rank)
            send([WriteContents(store, places, [_sent(store, part) for part in parts])])
        self._shard.write(store, places, contents)

    def forward(self, prepared: Pass) -> None:
        spans = [replace(span, pages=(), window_pages=()) for span in prepared.spans]
        tables = [(_words(span.pages), _words(span.window_pages)) for span in prepared.spans]
        with self._together(Forward(spans, tables, prepared.wanted)):
            self._shard.forward(prepared)

    def logits(self, first: int, end: int) -> Array:
        with self._together(Logits(first, end)):
            return self._shard.logits(first, end)

    def write_weights(self, tensors: Mapping[str, Weights]) -> None:
        for name, tensor in tensors.items():
            for rank, send in enumerate(self._followers, start=1):
                parts = self._shard.parameters.cut(name, tensor, rank)
                send([Write([_sent(name, part) for part in parts])])
            with self._together(Ping()):
                self._shard.write_weights({name: tensor})
                self._shard.meet()  # or the whole model could pile up in the queues

    def load_adapter(self, slot: int, factors: Mapping[str, Factors]) -> None:
        sent = [(_sent(name, down), _sent(name, up), scale) for name, (down, up, scale) in factors.items()]
        with self._together(LoadSlot(slot, sent)):
            self._shard.load_adapter(slot, factors)

    def release_pool(self) -> None:
        with self._together(ReleasePool()):
            self._shard.release_pool()

    def restore_pool(self) -> None:
        with self._together(RestorePool()):
            self._shard.restore_pool()

    def move_weights(self, to_host: bool) -> None:
        with self._together(MoveWeights(to_host)):
            self._shard.move_weights(to_host)

    @contextlib.contextmanager
    def _together(self, order: Order) -> Iterator[None]:
        try:
            for send in self._followers:
                send([order])
            yield
        except NoRoom:
            raise
        except Exception as error:
            raise OutOfStep from error


def follow(shard: Shard, link: IpcLink[Order]) -> NoReturn:
    while True:
        for order in link.receive(timeout=None):
            match order:
                case CopyPages():
                    shard.copy_pages(order.copies)
                case ReadContents():
                    shard.contents.gather(order.store, order.places)
                case WriteContents():
                    shard.contents.write(order.store, order.places, [*map(_received, order.parts)])
                case Forward():
                    for span, (pages, window_pages) in zip(order.spans, order.tables, strict=True):
                        span.pages, span.window_pages = array("i", pages), array("i", window_pages)
                    shard.forward(shard.prepare(order.spans, order.wanted))
                case Logits():
                    shard.logits(order.first, order.end)
                case Write(parts):
                    shard.parameters.write(parts[0].name, [*map(_received, parts)], shard.heartbeat)
                case LoadSlot(slot, sent):
                    factors = {down.name: Factors(_received(down), _received(up), scale) for down, up, scale in sent}
                    shard.load_adapter(slot, factors)
                case Ping():
                    shard.meet()
                case ReleasePool():
                    shard.release_pool()
                case RestorePool():
                    with contextlib.suppress(NoRoom):  # rank 0 answers for all
                        shard.restore_pool()
                case MoveWeights():
                    with contextlib.suppress(NoRoom):
                        shard.move_weights(order.to_host)


def _words(pages: Sequence[int]) -> bytes:
    return array("i", pages).tobytes()


def _sent(name: str, values: Weights) -> Tensor:
    return Tensor(name, values.dtype.name, values.shape, values.tobytes())


def _received(tensor: Tensor) -> Weights:
    return np.ndarray(tensor.shape, tensor.dtype, tensor.data)


def inbox_of(rank: int) -> str:
    return f"rank-{rank}"
