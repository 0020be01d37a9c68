"""What one rank keeps of its sequences: a pool of pages or of states for each kind of layer that mixes positions."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from samebit.kernels.interface import ELEMENT_BYTES, PAGE_SIZE, DeltaShape, Kernels, Pool
from samebit.parallel.ranks import Ranks
from samebit.parallel.shares import Heads, head_shares, scaled
from samebit.scheduler.runner.interface import PageCopy, Store
from samebit.scheduler.runner.pool_sizes import TokenBytes
from samebit.weights.mixers import DeltaLayer, LatentLayer, Mixer


class Capacity(NamedTuple):
    """How much the pools hold. The least is enough to measure a step."""

    pages: int = 1
    window_pages: int = 1
    states: int = 1


@dataclass(frozen=True)
class _Attention:
    heads: int
    kv_heads: int
    head_size: int
    sliding: bool
    shares: tuple[Heads, ...]

    @property
    def store(self) -> Store:
        return "slots" if self.sliding else "pages"

    @property
    def elements(self) -> int:
        return 2 * self.kv_heads * self.head_size

    def held_bytes(self, layers: int, dtype: str) -> list[range]:
        return [scaled(own.kv, layers * 2 * PAGE_SIZE * self.head_size * ELEMENT_BYTES[dtype]) for own in self.shares]

    def open(self, kernels: Kernels, layers: int, capacity: Capacity) -> Pool:
        pages = capacity.window_pages if self.sliding else capacity.pages
        return kernels.attention(layers, self.heads, self.kv_heads, self.head_size, pages, self.sliding)


@dataclass(frozen=True)
class _Latent:
    heads: int
    rotary_size: int
    rank: int
    shares: tuple[Heads, ...]
    sliding = False
    store: ClassVar[Store] = "pages"

    @property
    def elements(self) -> int:
        return self.rotary_size + self.rank

    def held_bytes(self, layers: int, dtype: str) -> list[range]:
        return [range(layers * PAGE_SIZE * self.elements * ELEMENT_BYTES[dtype]) for _ in self.shares]

    def open(self, kernels: Kernels, layers: int, capacity: Capacity) -> Pool:
        return kernels.latent_attention(layers, self.heads, self.rotary_size, self.rank, capacity.pages)


@dataclass(frozen=True)
class _Recurrent:
    shape: DeltaShape
    shares: tuple[Heads, ...]
    store: ClassVar[Store] = "slots"

    def held_bytes(self, layers: int, dtype: str) -> list[range]:
        return [scaled(own.queries, layers * self.shape.head_bytes) for own in self.shares]

    def open(self, kernels: Kernels, layers: int, capacity: Capacity) -> Pool:
        return kernels.delta_net(layers, self.shape, capacity.states)


Kind = _Attention | _Latent | _Recurrent
"""What the layers of one pool have in common. The heads are this rank's, and `elements` are those of one position.

`shares` are all ranks' heads, so every rank has the same layers in a pool. `held_bytes` says what part of a page's or
a slot's contents each rank has.
"""


class Place(NamedTuple):
    """A layer's pool, and which columns of its result each rank has."""

    kind: Kind
    number: int  # among the layers of its kind
    shares: list[range]


class Pools:
    """The pools of a model's mixers. They start at the least capacity."""

    def __init__(self, layers: Sequence[Mixer], context_length: int, kernels: Kernels, ranks: Ranks) -> None:
        self._kernels, self._ranks, self._context_length = kernels, ranks, context_length
        self.counts: Counter[Kind] = Counter()  # of layers
        self.places: list[Place] = []  # by the layer's number
        self.window = 0  # the widest that a context can outgrow. The sliding pools share one page table
        for layer in layers:
            kind, shares = self._kind_of(layer)
            self.places.append(Place(kind, self.counts[kind], shares))
            self.counts[kind] += 1
        self._paged = [kind for kind in self.counts if not isinstance(kind, _Recurrent)]
        self.of_kind: dict[Kind, Any] = {}
        self.allocate(Capacity())

    @property
    def state_bytes(self) -> int:
        """Of one sequence's recurrent state. It is 0 for a model without."""
        return sum(kind.shape.state_bytes * n for kind, n in self.counts.items() if isinstance(kind, _Recurrent))

    def token_bytes(self, dtype: str) -> TokenBytes:
        sizes = [0, 0]
        for kind in self._paged:
            sizes[kind.sliding] += self.counts[kind] * kind.elements * ELEMENT_BYTES[dtype]
        return TokenBytes(*sizes)

    def allocate(self, capacity: Capacity) -> None:
        """In place of those that it has."""
        self.of_kind = {kind: kind.open(self._kernels, count, capacity) for kind, count in self.counts.items()}

    def copy_pages(self, copies: list[PageCopy]) -> None:
        for kind in self._paged:
            for source, target, sliding in copies:
                if sliding == kind.sliding:
                    self.of_kind[kind].copy_page(source, target)

    def _kind_of(self, layer: Mixer) -> tuple[Kind, list[range]]:
        rank, size = self._ranks.rank, self._ranks.size
        if isinstance(layer, DeltaLayer):
            heads = head_shares(layer.shape.value_heads, layer.shape.key_heads, size)
            shape = layer.shape._replace(key_heads=len(heads[rank].kv), value_heads=len(heads[rank].queries))
            return _Recurrent(shape, tuple(heads)), [scaled(own.queries, shape.value_size) for own in heads]
        if isinstance(layer, LatentLayer):
            heads = head_shares(layer.heads, 1, size)
            return _Latent(len(heads[rank].queries), layer.rotary_size, layer.rank, tuple(heads)), []
        window = layer.window if layer.window and layer.window < self._context_length else 0
        self.window = max(self.window, window)
        heads = head_shares(layer.heads, layer.kv_heads, size)
        kind = _Attention(len(heads[rank].queries), len(heads[rank].kv), layer.head_size, window > 0, tuple(heads))
        return kind, [scaled(own.queries, layer.head_size) for own in heads]
