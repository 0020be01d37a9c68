"""What one rank holds of the model and of the KV pool. Without tensor parallelism, that is all of both."""

import contextlib
import functools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

from samebit.config.model_config import ModelConfig
from samebit.config.settings import Settings
from samebit.kernels.interface import ELEMENT_BYTES, Array, Attention, Batch, Kernels, Routes, Span, Weights
from samebit.models import MODELS
from samebit.models.interface import Model
from samebit.parallel.ranks import Ranks
from samebit.parallel.shares import scaled
from samebit.scheduler.devices import Device
from samebit.scheduler.devices.host import fits
from samebit.scheduler.runner.padding import blank, pad
from samebit.weights.checkpoint import Checkpoint, DummyCheckpoint, FolderCheckpoint
from samebit.weights.parameters import AttentionLayer
from samebit.weights.served import ServedParameters


class Pass(NamedTuple):
    """A forward pass that is ready to run."""

    spans: list[Span]
    wanted: list[int]
    batch: Batch
    compute: Callable[[Batch], Array]


class _Context:
    """One forward pass over the pool."""

    def __init__(self, batch: Batch, attention: Attention, gather: Callable[[Array], Array]) -> None:
        self._batch, self._attention, self._gather = batch, attention, gather
        self._rotations = functools.cache(lambda rope: rope and rope(batch.positions))

    def attend(self, layer: AttentionLayer, qkv: Array) -> Array:
        rotations = self._rotations(layer.rope)
        return self._gather(self._attention(layer.number, qkv, self._batch, layer.scale, rotations, layer.window))

    def record(self, number: int, routes: Routes) -> None:
        pass


class NoRoom(MemoryError):
    """A lack of memory on any rank. All of them raise it."""


class Shard:
    """One rank's layers and KV pool, and the forward pass over them."""

    def __init__(
        self, config: ModelConfig, settings: Settings, device: Device, ranks: Ranks, heartbeat: Callable[[], None]
    ):
        """It starts with a pool of one page, which is enough to measure a step."""
        self._model, self.parameters = load_model(config, settings, device.dtype, device.kernels, ranks)
        self.heartbeat = heartbeat
        self._config = config
        self._device = device
        self._ranks = ranks
        self._heads = self.parameters.heads[ranks.rank]
        self._attended = [scaled(heads.queries, config.head_size) for heads in self.parameters.heads]
        self.token_bytes = 2 * config.layers * len(self._heads.kv) * config.head_size * ELEMENT_BYTES[device.dtype]
        self._attention = self._make_pool(pages=1)
        self._hidden: Array = None  # the last forward pass's wanted rows
        self._replays: dict[int, Callable[[Batch], Array]] = {}  # by number of rows, ascending

    def open_pool(self, pages: int, recorded_sizes: list[int]) -> None:
        self._pages, self._recorded_sizes = pages, recorded_sizes
        self.restore_pool()

    def release_pool(self) -> None:
        self._replays, self._hidden, self._attention = {}, None, self._make_pool(pages=1)
        self._device.give_back_memory()

    def restore_pool(self) -> None:
        """A recorded forward pass holds the pool's address, so a new pool needs new ones."""

        def allocate() -> None:
            self._attention = self._make_pool(self._pages)

        self._on_all_ranks(allocate)
        if blanks := [self._attention.batch(*blank(size)) for size in self._recorded_sizes]:
            self._replays = dict(zip(self._recorded_sizes, self._device.record(self._compute, blanks), strict=True))

    def move_weights(self, to_host: bool) -> None:
        try:
            self._on_all_ranks(lambda: self.parameters.move(to_host, self.heartbeat))
        finally:
            self._device.give_back_memory()

    def write_weights(self, tensors: Mapping[str, Weights]) -> None:
        for name, tensor in tensors.items():
            self.parameters.write(name, self.parameters.cut(name, tensor, self._ranks.rank), self.heartbeat)

    def copy_pages(self, copies: list[tuple[int, int]]) -> None:
        for source, target in copies:
            self._attention.copy_page(source, target)

    def prepare(self, spans: list[Span], wanted: list[int]) -> Pass:
        rows = sum(len(span.tokens) for span in spans)
        for size, replay in self._replays.items():
            if rows <= size:
                return Pass(spans, wanted, self._attention.batch(*pad(spans, wanted, size)), replay)
        return Pass(spans, wanted, self._attention.batch(spans, wanted), self._compute)

    def forward(self, prepared: Pass) -> None:
        if self._ranks.size > 1 and any(span.drawn is not None for span in prepared.spans):
            self._ranks.broadcast(prepared.batch.tokens)  # rank 0 alone has drawn them
        self._hidden = prepared.compute(prepared.batch)

    def logits(self, first: int, end: int) -> Array:
        """Of these among the last pass's wanted rows."""
        self.heartbeat()
        return self._model.logits(self._hidden[first:end])

    def meet(self) -> None:
        """Waits for the other ranks."""
        self._ranks.least(0)

    def _on_all_ranks(self, allocate: Callable[[], None]) -> None:
        if not self._ranks.least(fits(allocate)):
            raise NoRoom

    def _compute(self, batch: Batch) -> Array:
        context = _Context(batch, self._attention, functools.partial(self._ranks.gather, shares=self._attended))
        x = self._model.embed(batch.tokens, batch.positions)
        for layer in self._model.layers:
            self.heartbeat()
            x = layer(x, context, batch.wanted if layer is self._model.layers[-1] else None)
        return x

    def _make_pool(self, pages: int) -> Attention:
        config, heads = self._config, self._heads
        return self._device.kernels.attention(config.layers, len(heads.queries), len(heads.kv), config.head_size, pages)


def load_model(
    config: ModelConfig, settings: Settings, dtype: str, kernels: Kernels, ranks: Ranks
) -> tuple[Model, ServedParameters]:
    with contextlib.closing(_open_checkpoint(config, settings, dtype, ranks.rank)) as checkpoint:
        parameters = ServedParameters(config, dtype, checkpoint, kernels, ranks)
        model = MODELS[config.architecture](config, parameters)
        checkpoint.finish()
    return model, parameters


def _open_checkpoint(config: ModelConfig, settings: Settings, dtype: str, rank: int) -> Checkpoint:
    if settings.load_format == "dummy":
        return DummyCheckpoint(dtype)
    return FolderCheckpoint(Path(config.folder), progress=rank == 0 and settings.log_format == "text", warns=rank == 0)
