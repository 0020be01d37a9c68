"""What one rank holds of the model and of the KV pool. Without tensor parallelism, that is all of both."""

import contextlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from numpy.typing import NDArray

from samebit.config.model_config import ModelConfig
from samebit.config.settings import Settings
from samebit.kernels.interface import NO_ADAPTER, Array, Batch, Contents, Factors, Kernels, Span, Weights
from samebit.models import build_model, spellings_of
from samebit.models.interface import Model
from samebit.parallel.ranks import Ranks
from samebit.scheduler.devices import Device
from samebit.scheduler.devices.host import fits
from samebit.scheduler.runner.contents import PoolContents
from samebit.scheduler.runner.context import PagedContext
from samebit.scheduler.runner.interface import PageCopy, Store
from samebit.scheduler.runner.padding import blank, pad
from samebit.scheduler.runner.pools import Capacity, Pools
from samebit.scheduler.runner.route_recorder import RouteRecorder, route_format
from samebit.weights.adapter_slots import AdapterSlots
from samebit.weights.checkpoint import Checkpoint, DummyCheckpoint, FolderCheckpoint
from samebit.weights.quantization import Quantization
from samebit.weights.served import ServedParameters


class Pass(NamedTuple):
    """A forward pass that is ready to run."""

    spans: list[Span]
    wanted: list[int]
    batch: Batch
    compute: Callable[[Batch], Array]


class NoRoom(MemoryError):
    """A lack of memory on any rank. All of them raise it."""


class Shard:
    """One rank's layers and KV pool, and the forward pass over them."""

    def __init__(
        self, config: ModelConfig, settings: Settings, device: Device, ranks: Ranks, heartbeat: Callable[[], None]
    ):
        recording = settings.enable_return_routed_experts
        self.recorder = RouteRecorder(route_format(config), device.kernels) if recording else None
        self.routes: Callable[[], NDArray[Any]] | None = None  # waits for those of the last forward pass
        self.max_lora_rank = (settings.max_lora_rank or device.lora_rank) if settings.enable_lora else 0
        sizes = settings.max_loras, self.max_lora_rank, settings.lora_target_modules
        self._adapters = AdapterSlots(device.kernels, *sizes) if settings.enable_lora else None
        self._model, self.parameters = load_model(config, settings, device.dtype, device.kernels, ranks, self._adapters)
        self.heartbeat = heartbeat
        self.pools = Pools(self.parameters.mixers, config.context_length, device.kernels, ranks)
        self.contents = PoolContents(self.pools, device.dtype, device.kernels, ranks)
        self._device = device
        self._ranks = ranks
        self._hidden: Array = None  # the last forward pass's wanted rows
        self._hidden_slots: list[int] = []  # their adapters' slots
        self._replays: dict[int, Callable[[Batch], Array]] = {}  # by number of rows, ascending

    def open_pool(self, capacity: Capacity, recorded_sizes: list[int]) -> None:
        self._capacity, self._recorded_sizes = capacity, recorded_sizes
        self.restore_pool()

    def release_pool(self) -> None:
        self._replays, self._hidden = {}, None
        if self.recorder:
            self.recorder.clear()
        if self._adapters:
            self._adapters.rows = None  # they are a batch's, which holds the pools
        self._device.give_back_memory()  # or the least pools may be cut from a large free block, which would then stay
        self.pools.allocate(Capacity())
        self._device.give_back_memory()

    def restore_pool(self) -> None:
        """A recorded forward pass holds the pool's address, so a new pool needs new ones."""
        self._on_all_ranks(lambda: self.pools.allocate(self._capacity))
        if blanks := [self._batch(*blank(size)) for size in self._recorded_sizes]:
            self._replays = dict(zip(self._recorded_sizes, self._device.record(self._compute, blanks), strict=True))

    def move_weights(self, to_host: bool) -> None:
        try:
            self._on_all_ranks(lambda: self.parameters.move(to_host, self.heartbeat))
        finally:
            self._device.give_back_memory()

    def write_weights(self, tensors: Mapping[str, Weights]) -> None:
        for name, tensor in tensors.items():
            self.parameters.write(name, self.parameters.cut(name, tensor, self._ranks.rank), self.heartbeat)

    def load_adapter(self, slot: int, factors: Mapping[str, Factors]) -> None:
        assert self._adapters is not None
        self._adapters.load(slot, factors, self.heartbeat)

    def copy_pages(self, copies: list[PageCopy]) -> None:
        self.pools.copy_pages(copies)

    def read(self, store: Store, places: list[int]) -> Contents:
        return self.contents.download(self.contents.gather(store, places))

    def write(self, store: Store, places: list[int], contents: Contents) -> None:
        self.contents.write(store, places, self.contents.cut(store, contents, self._ranks.rank))

    def prepare(self, spans: list[Span], wanted: list[int]) -> Pass:
        rows = sum(len(span.tokens) for span in spans) if self._replays else 0
        for size, replay in self._replays.items():
            if rows <= size:
                return Pass(spans, wanted, self._batch(*pad(spans, wanted, size)), replay)
        return Pass(spans, wanted, self._batch(spans, wanted), self._compute)

    def forward(self, prepared: Pass) -> None:
        if self._ranks.size > 1 and any(span.drawn is not None for span in prepared.spans):
            self._ranks.broadcast(prepared.batch.tokens)  # rank 0 alone has drawn them
        self._hidden = prepared.compute(prepared.batch)
        if self._adapters:
            slots = [span.adapter for span in prepared.spans for _ in span.tokens]
            self._hidden_slots = [slots[row] for row in prepared.wanted]
        if self.recorder:
            rows = len(prepared.batch.tokens)
            self.routes = self.recorder.download(rows, replayed=rows in self._replays)

    def logits(self, first: int, end: int) -> Array:
        """Of these among the last pass's wanted rows."""
        self.heartbeat()
        if self._adapters:
            slots = self._hidden_slots[first:end]
            self._adapters.rows = self._device.kernels.adapter_rows(slots) if set(slots) - {NO_ADAPTER} else None
        return self._model.logits(self._hidden[first:end])

    def meet(self) -> None:
        """Waits for the other ranks."""
        self._ranks.least(0)

    def _on_all_ranks(self, allocate: Callable[[], None]) -> None:
        if not self._ranks.least(fits(allocate)):
            raise NoRoom

    def _compute(self, batch: Batch) -> Array:
        routes = self.recorder.begin(len(batch.tokens)) if self.recorder else None
        context = PagedContext(batch, self.pools, self._ranks, routes)
        adapted = batch.adapters
        if self._adapters:
            self._adapters.rows = adapted
        # Adapters know their rows by place, so with them the last layer cannot leave any out.
        x, wanted = self._model.embed(batch.tokens, batch.positions), batch.wanted if adapted is None else None
        for layer in self._model.layers:
            self.heartbeat()
            x = layer(x, context, wanted if layer is self._model.layers[-1] else None)
        return x if adapted is None else x[batch.wanted]

    def _batch(self, spans: list[Span], wanted: list[int]) -> Batch:
        """A GPU always runs the adapters' kernels, so that they are recorded, and count in a step's memory."""
        adapted = bool(self._adapters) and (self._device.queues or any(span.adapter != NO_ADAPTER for span in spans))
        return self._device.kernels.batch(spans, wanted, list(self.pools.of_kind.values()), adapted)


def load_model(
    config: ModelConfig,
    settings: Settings,
    dtype: str,
    kernels: Kernels,
    ranks: Ranks,
    adapters: AdapterSlots | None = None,
) -> tuple[Model, ServedParameters]:
    with contextlib.closing(_open_checkpoint(config, settings, dtype, ranks.rank)) as checkpoint:
        parameters = ServedParameters(config, dtype, checkpoint, kernels, ranks, spellings_of(config), adapters)
        model = build_model(config, parameters)
        checkpoint.finish()
    return model, parameters


def _open_checkpoint(config: ModelConfig, settings: Settings, dtype: str, rank: int) -> Checkpoint:
    if settings.load_format == "dummy":
        return DummyCheckpoint(dtype)
    progress = rank == 0 and settings.log_format == "text"
    return FolderCheckpoint(Path(config.folder), spellings_of(config), Quantization.of(config), progress, rank == 0)
