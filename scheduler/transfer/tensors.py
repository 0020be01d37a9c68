"""Weights and adapters between replicas: the questions, their answers as frames, and the side that asks."""

from collections.abc import Iterable, Iterator, Mapping

import msgspec
import numpy as np

from samebit.base.errors import InvalidRequest
from samebit.kernels.interface import Factors, Weights
from samebit.protocol.commands import Tensor
from samebit.scheduler.transfer.interface import Frames, Transport
from samebit.scheduler.updates.staging import numpy_dtype
from samebit.weights.adapter import Adapter

_BYTES_AT_ONCE = 256 << 20  # a source answers only between its steps, so each question should be worth the wait


class ListTensors(msgspec.Struct, frozen=True, tag=True):
    """Asks for the Listing of the weights with this fingerprint."""

    fingerprint: str


class Listing(msgspec.Struct, frozen=True):
    """The hash of every tensor, and the size in bytes of those that a replica can give."""

    hashes: dict[str, str]
    sizes: dict[str, int]


class GetTensors(msgspec.Struct, frozen=True, tag=True):
    """Asks for some tensors of the weights with this fingerprint."""

    fingerprint: str
    names: list[str]


class GetAdapter(msgspec.Struct, frozen=True, tag=True):
    """Asks for an adapter's factors."""

    digest: str


def tensor_frames(tensors: Mapping[str, Weights]) -> Frames:
    table = [Tensor(name, tensor.dtype.name, tensor.shape) for name, tensor in tensors.items()]
    return [msgspec.msgpack.encode(table), *(tensor.ravel().view(np.uint8).data for tensor in tensors.values())]


def adapter_frames(adapter: Adapter) -> Frames:
    scales = {name: factors.scale for name, factors in adapter.factors.items()}
    tensors = {f"{name} {part}": getattr(one, part) for name, one in adapter.factors.items() for part in ("down", "up")}
    return [msgspec.msgpack.encode(scales), *tensor_frames(tensors)]


class Source:
    """Another replica, as one that lacks something sees it. Its calls wait, and raise InvalidRequest if they fail."""

    def __init__(self, transport: Transport, address: str, seconds: float) -> None:
        self._transport = transport
        self._address = address
        self._seconds = seconds

    def listing(self, fingerprint: str) -> Listing:
        return msgspec.msgpack.decode(self._ask(ListTensors(fingerprint))[0], type=Listing)

    def tensors(self, fingerprint: str, sizes: Mapping[str, int]) -> Iterator[tuple[str, Weights]]:
        for names in _batches(sizes):
            yield from _tensors_in(self._ask(GetTensors(fingerprint, names)))

    def factors(self, digest: str) -> dict[str, Factors]:
        first, *rest = self._ask(GetAdapter(digest))
        scales, tensors = msgspec.msgpack.decode(first, type=dict[str, float]), dict(_tensors_in(rest))
        return {name: Factors(tensors[f"{name} down"], tensors[f"{name} up"], scale) for name, scale in scales.items()}

    def _ask(self, question: msgspec.Struct) -> Frames:
        try:
            frames = self._transport.ask(self._address, msgspec.msgpack.encode(question), self._seconds).result()
        except OSError as error:
            raise InvalidRequest(f"a transfer between replicas failed: {error}") from None
        if not frames:
            raise InvalidRequest(f"the replica at {self._address} no longer has what was asked of it")
        return frames


def _batches(sizes: Mapping[str, int]) -> Iterable[list[str]]:
    batches: dict[int, list[str]] = {}
    before = 0
    for name, size in sizes.items():
        batches.setdefault(before // _BYTES_AT_ONCE, []).append(name)
        before += size
    return batches.values()


def _tensors_in(frames: Frames) -> Iterator[tuple[str, Weights]]:
    for one, data in zip(msgspec.msgpack.decode(frames[0], type=list[Tensor]), frames[1:], strict=True):
        tensor = np.frombuffer(data, numpy_dtype(one.dtype, one.name)).reshape(one.shape)
        yield one.name, np.require(tensor, requirements="A")  # a frame may begin at any byte
