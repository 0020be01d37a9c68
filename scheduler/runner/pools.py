"""One rank's keys and values: a pool for each kind of attention layer."""

from collections.abc import Sequence
from typing import NamedTuple

from samebit.kernels.interface import ELEMENT_BYTES, Attention, Kernels
from samebit.parallel.ranks import Ranks
from samebit.parallel.shares import head_shares, scaled
from samebit.weights.parameters import AttentionLayer


class Kind(NamedTuple):
    """What the layers of one pool have in common. The heads are this rank's."""

    heads: int
    kv_heads: int
    head_size: int


class Place(NamedTuple):
    """Where a layer keeps its keys and values, and which columns of its result each rank has."""

    kind: Kind
    number: int  # among the layers of its kind
    shares: list[range]


class Pools:
    """The pools of a model's attention layers. They start with one page each, which is enough to measure a step."""

    def __init__(self, layers: Sequence[AttentionLayer], kernels: Kernels, dtype: str, ranks: Ranks) -> None:
        self._kernels, self._dtype = kernels, dtype
        self._layers: dict[Kind, int] = {}  # how many
        self.places: list[Place] = []  # by the layer's number
        for layer in layers:
            heads = head_shares(layer.heads, layer.kv_heads, ranks.size)
            kind = Kind(len(heads[ranks.rank].queries), len(heads[ranks.rank].kv), layer.head_size)
            shares = [scaled(own.queries, layer.head_size) for own in heads]
            self.places.append(Place(kind, self._layers.get(kind, 0), shares))
            self._layers[kind] = self.places[-1].number + 1
        self.of_kind: dict[Kind, Attention] = {}
        self.allocate(pages=1)

    @property
    def token_bytes(self) -> int:
        elements = sum(2 * count * kind.kv_heads * kind.head_size for kind, count in self._layers.items())
        return elements * ELEMENT_BYTES[self._dtype]

    def allocate(self, pages: int) -> None:
        """In place of those that it has."""
        self.of_kind = {kind: self._kernels.attention(count, *kind, pages) for kind, count in self._layers.items()}

    def copy_pages(self, copies: list[tuple[int, int]]) -> None:
        for pool in self.of_kind.values():
            for source, target in copies:
                pool.copy_page(source, target)
