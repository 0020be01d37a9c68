"""What two replicas say about a prefix: the source makes an offer, and the receiver asks for it piece by piece."""

from collections.abc import Iterator, Sequence
from typing import TypeVar

import msgspec
from blake3 import blake3

from samebit.base.generation import TokenResult
from samebit.kernels.interface import PAGE_SIZE
from samebit.scheduler.kv_cache.radix_cache import Node, Scoring
from samebit.scheduler.transfer.interface import Frames

PIECE_BYTES = 4 << 20
"""What a replica handles between two steps, unless one page or one state is larger."""

_LOGPROB_BYTES = 256  # a logprob takes about as long to decode as so many bytes take to copy

_Header = TypeVar("_Header")


class Offer(msgspec.Struct, frozen=True):
    """What the source has of a prefix. Here and in a piece, a page's number is its place in the prefix."""

    scorings: list[Scoring | None]  # one for each page
    slots: list[int]  # the pages whose window page or snapshot a resume needs


class Piece(msgspec.Struct):
    """The pages of which the receiver wants the keys and values, the slots, and the scores."""

    pages: list[int] = []  # consecutive
    slots: list[int] = []
    scores: list[int] = []

    @property
    def end(self) -> int:
        """How many pages lead up to its last one."""
        return 1 + max([*self.pages, *self.slots, *self.scores], default=-1)


Scores = list[tuple[Scoring | None, Sequence[TokenResult]]]
"""The header of a piece's answer. Its other frames are the pages, the slots and the routed experts."""


def cut_into_pieces(
    offer: Offer, path: list[Node], lacking_slots: set[int], page_bytes: int, slot_bytes: int
) -> Iterator[Piece]:
    """What the offer has beyond the receiver's `path`, from the root on."""
    piece, size = Piece(), 0
    for number, scoring in enumerate(offer.scorings):
        if number >= len(path):
            piece.pages.append(number)
            size += page_bytes
        if number in lacking_slots:
            piece.slots.append(number)
            size += slot_bytes
        if scoring and not (number < len(path) and path[number].has_scores(scoring)):
            piece.scores.append(number)
            size += PAGE_SIZE * (1 + scoring.alternatives + len(scoring.listed)) * _LOGPROB_BYTES
        if size >= PIECE_BYTES:
            yield piece
            piece, size = Piece(), 0
    if piece.end:
        yield piece


def pack(question: msgspec.Struct, header: Offer | Scores, *bodies: bytes | memoryview) -> Frames:
    """An answer. A checksum leads it, since one wrong bit in a page would change what is decoded from it."""
    frames = [msgspec.msgpack.encode(header), *bodies]
    return [_checksum(question, frames), *frames]


def unpack(question: msgspec.Struct, answer: Frames, kind: type[_Header]) -> tuple[_Header, Frames]:
    """The header and the bodies. Raises ValueError unless they are what was packed for this question."""
    checksum, *frames = answer
    if checksum != _checksum(question, frames):
        raise ValueError("the answer is damaged")
    return msgspec.msgpack.decode(frames[0], type=kind), frames[1:]


def _checksum(question: msgspec.Struct, frames: Frames) -> bytes:
    hasher = blake3(msgspec.msgpack.encode([question, [len(frame) for frame in frames]]))
    for frame in frames:
        hasher.update(frame)
    return hasher.digest()
