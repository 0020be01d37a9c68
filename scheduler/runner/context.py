"""A served forward pass, as its layers see it."""

import functools

from samebit.kernels.interface import Array, Batch, Routes
from samebit.parallel.ranks import Ranks
from samebit.scheduler.runner.pools import Pools
from samebit.weights.parameters import AttentionLayer


class PagedContext:
    """The Context of one batch, whose layers attend over the pools' pages."""

    def __init__(self, batch: Batch, pools: Pools, ranks: Ranks, routes: dict[int, Array] | None) -> None:
        self._batch, self._pools, self._ranks, self._routes = batch, pools, ranks, routes
        self._rotations = functools.cache(lambda rope: rope and rope(batch.positions))

    def attend(self, layer: AttentionLayer, qkv: Array) -> Array:
        kind, number, shares = self._pools.places[layer.number]
        rotations, sinks = self._rotations(layer.rope), layer.sinks() if layer.sinks else None
        pool = self._pools.of_kind[kind]
        own = pool(number, qkv, self._batch, layer.scale, rotations, layer.window, layer.soft_cap, sinks)
        return self._ranks.gather(own, shares)

    def record(self, number: int, routes: Routes) -> None:
        if self._routes is not None:
            self._routes[number] = routes.experts
