"""Whole pages and slots, with all their layers and heads: gathered from the ranks' pools, or cut up for them."""

from typing import NamedTuple, get_args

import numpy as np

from samebit.kernels.interface import Array, Contents, Kernels
from samebit.parallel.ranks import Ranks
from samebit.scheduler.runner.interface import Store
from samebit.scheduler.runner.pools import Kind, Pools


class _Section(NamedTuple):
    """One pool's run of a page's or a slot's bytes."""

    kind: Kind
    start: int
    held: list[range]  # by each rank, counted from `start`

    @property
    def given(self) -> list[range]:
        """Where several ranks keep a copy of one head, the first of them gives it."""
        return [own if own not in self.held[:rank] else range(0) for rank, own in enumerate(self.held)]


class PoolContents:
    """The contents of a store: those of its pools side by side, in the order of their first layers."""

    def __init__(self, pools: Pools, dtype: str, kernels: Kernels, ranks: Ranks) -> None:
        self._pools, self._kernels, self._ranks = pools, kernels, ranks
        self.sizes: dict[Store, int] = dict.fromkeys(get_args(Store), 0)
        self._sections: dict[Store, list[_Section]] = {store: [] for store in self.sizes}
        for kind, layers in pools.counts.items():
            held = kind.held_bytes(layers, dtype)
            self._sections[kind.store].append(_Section(kind, self.sizes[kind.store], held))
            self.sizes[kind.store] += held[-1].stop

    def gather(self, store: Store, places: list[int]) -> list[Array]:
        """Each pool's section, on the device. All ranks must call it."""
        gathered = []
        for section in self._sections[store]:
            own, given = self._pools.of_kind[section.kind].read(places), section.given
            gathered.append(self._ranks.gather(own[:, : len(given[self._ranks.rank])], given))
        return gathered

    def download(self, gathered: list[Array]) -> Contents:
        """A CPU's arrays are in host memory already, and a second copy would take longer than the first."""
        sections = [one if isinstance(one, np.ndarray) else self._kernels.download([one])()[:, 0] for one in gathered]
        return sections[0] if len(sections) == 1 else np.concatenate(sections, axis=1)

    def cut(self, store: Store, contents: Contents, rank: int) -> list[Contents]:
        """That rank's part of each pool's section."""
        sections = self._sections[store]
        return [contents[:, start + held[rank].start : start + held[rank].stop] for _, start, held in sections]

    def write(self, store: Store, places: list[int], parts: list[Contents]) -> None:
        for section, part in zip(self._sections[store], parts, strict=True):
            usable = part.flags.c_contiguous and part.ctypes.data % 4 == 0  # a frame may start at any address
            self._pools.of_kind[section.kind].write(places, part if usable else part.copy())
