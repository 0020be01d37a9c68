"""One rank's keys and values: a pool for each kind of attention layer."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from samebit.kernels.interface import ELEMENT_BYTES, Attention, Kernels
from samebit.parallel.ranks import Ranks
from samebit.parallel.shares import head_shares, scaled
from samebit.scheduler.runner.interface import PageCopy
from samebit.scheduler.runner.pool_sizes import TokenBytes
from samebit.weights.parameters import AttentionLayer


class Kind(NamedTuple):
    """What the layers of one pool have in common. The heads are this rank's."""

    heads: int
    kv_heads: int
    head_size: int
    sliding: bool


class Place(NamedTuple):
    """Where a layer keeps its keys and values, and which columns of its result each rank has."""

    kind: Kind
    number: int  # among the layers of its kind
    shares: list[range]


class Pools:
    """The pools of a model's attention layers. They start with one page each, which is enough to measure a step."""

    def __init__(self, layers: Sequence[AttentionLayer], context_length: int, kernels: Kernels, ranks: Ranks) -> None:
        self._kernels = kernels
        self._counts: Counter[Kind] = Counter()
        self.places: list[Place] = []  # by the layer's number
        self.window = 0  # the widest that a context can outgrow. The sliding pools share one page table
        for layer in layers:
            window = layer.window if layer.window and layer.window < context_length else 0
            heads = head_shares(layer.heads, layer.kv_heads, ranks.size)
            kind = Kind(len(heads[ranks.rank].queries), len(heads[ranks.rank].kv), layer.head_size, window > 0)
            self.places.append(Place(kind, self._counts[kind], [scaled(own.queries, layer.head_size) for own in heads]))
            self._counts[kind] += 1
            self.window = max(self.window, window)
        self.of_kind: dict[Kind, Attention] = {}
        self.allocate()

    def token_bytes(self, dtype: str) -> TokenBytes:
        sizes = [0, 0]
        for kind, count in self._counts.items():
            sizes[kind.sliding] += 2 * count * kind.kv_heads * kind.head_size * ELEMENT_BYTES[dtype]
        return TokenBytes(*sizes)

    def allocate(self, pages: int = 1, window_pages: int = 1) -> None:
        """In place of those that it has."""
        self.of_kind = {
            kind: self._kernels.attention(
                count, kind.heads, kind.kv_heads, kind.head_size, window_pages if kind.sliding else pages, kind.sliding
            )
            for kind, count in self._counts.items()
        }

    def copy_pages(self, copies: list[PageCopy]) -> None:
        for kind, pool in self.of_kind.items():
            for source, target, sliding in copies:
                if sliding == kind.sliding:
                    pool.copy_page(source, target)
