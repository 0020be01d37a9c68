"""Runs steps on a real model, on any device."""

import bisect
from collections.abc import Callable, Iterator, Mapping, Sequence
from operator import attrgetter
from typing import Any, TypeVar

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from samebit.config.model_config import ModelConfig
from samebit.config.settings import Settings
from samebit.kernels.cpu.float_mode import in_default_float_mode
from samebit.kernels.interface import PAGE_SIZE, Array, Contents, Draw, QueryResults, Score, Weights
from samebit.parallel.ranks import Ranks
from samebit.protocol.messages import RunnerInfo, SlidingPool, StatePool
from samebit.scheduler.devices import Device
from samebit.scheduler.runner.fingerprint import Fingerprinter, check_ranks_agree, device_kind
from samebit.scheduler.runner.interface import Forward, LogitQueries, Pending, Results, Store
from samebit.scheduler.runner.padding import padded_sizes
from samebit.scheduler.runner.pool_sizes import Windows, size_pools
from samebit.scheduler.runner.pools import Capacity
from samebit.scheduler.runner.rank_sync import Leader, Order
from samebit.scheduler.runner.self_check import check_exactness, run_blank_step
from samebit.scheduler.runner.shard import Shard
from samebit.scheduler.runner.state_sizes import room_beside, size_states
from samebit.weights.adapter import Adapter

_Query = TypeVar("_Query", Score, Draw)


class ModelRunner:
    """The Runner of a real model. It sizes the KV pool, checks the device, and then runs steps on its shards."""

    @in_default_float_mode
    def __init__(self, config: ModelConfig, settings: Settings, device: Device, ranks: Ranks | None = None) -> None:
        """Every rank makes one, and so they go through the self-check in step. After that only rank 0 uses its own."""
        ranks = ranks or Ranks()
        self.device = device
        self.vocab_size = config.vocab_size
        self.overlaps = device.queues and not settings.disable_overlap_schedule
        self.heartbeat: Callable[[], None] = lambda: None
        self.shard = Shard(config, settings, device, ranks, lambda: self.heartbeat())
        self.layout = self.shard.parameters.layout
        self.contents_bytes: Mapping[Store, int] = self.shard.contents.sizes
        kind = device_kind(device.kernels, device.card)
        self.fingerprinter = Fingerprinter(self.layout, kind, self.shard.parameters.hasher.hashes())
        check_ranks_agree(self.fingerprinter.fingerprint(), ranks)
        self._shards: Shard | Leader = self.shard
        self._kept_logits: dict[int, Array] = {}  # of the last forward pass, by each slice's first row

        most_rows = device.prefill_budget + settings.max_running_requests
        pages, sliding, states = self._size_pools(config, settings, ranks, most_rows)
        window_pages = sliding.pages if sliding else pages
        capacity = Capacity(pages, window_pages, states.slots if states else 1)
        recorded = device.queues and not settings.disable_cuda_graph
        self.shard.open_pool(capacity, padded_sizes(most_rows) if recorded else [])
        hardware = device.kernels.name, device.dtype, device.threads, device.name
        routes = self.shard.recorder.form if self.shard.recorder else None
        self.info = RunnerInfo(
            pages,
            PAGE_SIZE,
            *hardware,
            device.prefill_budget,
            ranks.size,
            device.card,
            sliding,
            routes,
            states,
            self.shard.max_lora_rank,
        )
        if device.queues:
            check_exactness(self, min(config.context_length, window_pages * PAGE_SIZE), most_rows)

    def lead(self, followers: Sequence[Callable[[list[Order]], None]]) -> None:
        self._shards = Leader(self.shard, followers)

    def write_weights(self, tensors: Mapping[str, Weights]) -> None:
        self._shards.write_weights(tensors)

    def load_adapter(self, slot: int, adapter: Adapter) -> None:
        self._shards.load_adapter(slot, adapter.factors)

    def read(self, store: Store, places: list[int]) -> Contents:
        if not (places and self.contents_bytes[store]):
            return np.empty((len(places), self.contents_bytes[store]), np.uint8)
        return self._shards.read(store, places)

    def write(self, store: Store, places: list[int], contents: Contents) -> None:
        if contents.size:
            self._shards.write(store, places, contents)

    def release_pool(self) -> None:
        self._kept_logits.clear()
        self._shards.release_pool()

    def restore_pool(self) -> None:
        self._shards.restore_pool()

    def move_weights(self, to_host: bool) -> None:
        self._shards.move_weights(to_host)

    @in_default_float_mode
    def submit(self, queries: LogitQueries, forward: Forward) -> Pending:
        shards, routes = self._shards, self.shard.routes
        if forward.copies:
            shards.copy_pages(forward.copies)
        # All inputs are made before any is used, so that they reach the device in one upload.
        slices = list(self._slices(queries)) if queries.scores or queries.draws else []
        prepared = shards.prepare(forward.spans, forward.wanted) if forward.spans else None
        results = [query(self._logits(rows, keep=queries.kept_rows > 0)) for rows, query in slices]
        if prepared:
            self._kept_logits.clear()
            prepared.batch.fill(results)
            shards.forward(prepared)
        return lambda: _joined(results, routes)

    def _logits(self, rows: slice, keep: bool) -> Array:
        if not keep:
            return self._shards.logits(rows.start, rows.stop)
        if rows.start not in self._kept_logits:
            self._kept_logits[rows.start] = self._shards.logits(rows.start, rows.stop)
        return self._kept_logits[rows.start]

    def _slices(self, queries: LogitQueries) -> Iterator[tuple[slice, Callable[[Array], QueryResults]]]:
        """Logits exist for only so many rows at once, however long a scored prompt is."""
        count = queries.kept_rows or 1 + max(kind[-1].row for kind in (queries.scores, queries.draws) if kind)
        for first in range(0, count, self.device.logit_rows):
            rows = slice(first, min(count, first + self.device.logit_rows))
            yield rows, self.device.kernels.query(_within(rows, queries.scores), _within(rows, queries.draws))

    def _run_extreme_steps(self, most_rows: int) -> None:
        """The logits get a term only if a row has an adapter, for which an empty slot will do."""
        run_blank_step(self, most_rows, self.device.logit_rows)
        if self.shard.max_lora_rank:
            run_blank_step(self, most_rows, self.device.logit_rows, adapter=0)
            run_blank_step(self, 1, 1, adapter=0)  # which spreads its sums, with other binaries

    def _size_pools(
        self, config: ModelConfig, settings: Settings, ranks: Ranks, most_rows: int
    ) -> tuple[int, SlidingPool | None, StatePool | None]:
        device, pools = self.device, self.shard.pools
        room = device.kv_bytes(lambda: self._run_extreme_steps(most_rows))
        in_flight = device.prefill_budget * (2 if self.overlaps else 1)
        windows = Windows(pools.window, config.context_length, settings.max_running_requests, in_flight)
        token_bytes = pools.token_bytes(device.dtype)
        states = None
        if size := pools.state_bytes:
            states = size_states(size, token_bytes.full, room, settings, self.overlaps, ranks.least)
            room = room_beside(states.slots * size, room)
        tokens = settings.max_total_tokens
        return *size_pools(token_bytes, windows if pools.window else None, room, tokens, ranks.least), states


def _within(rows: slice, queries: list[_Query]) -> list[_Query]:
    first, end = (bisect.bisect_left(queries, row, key=attrgetter("row")) for row in (rows.start, rows.stop))
    return [replace(query, row=query.row - rows.start) for query in queries[first:end]] if rows.start else queries[:end]


def _joined(results: list[QueryResults], routes: Callable[[], NDArray[Any]] | None) -> Results:
    joined = Results([], [], routes() if routes else None)
    for part in results:
        scores, draws = part.wait()
        joined.scores.extend(scores)
        joined.draws.extend(draws)
    return joined
