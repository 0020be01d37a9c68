"""Runs steps on a real model, on any device."""

import bisect
from collections.abc import Callable, Iterator, Mapping
from operator import attrgetter
from pathlib import Path
from typing import Any, TypeVar

from msgspec.structs import replace

from samebit._errors import StartupError
from samebit._model_config import ModelConfig
from samebit._settings import Settings
from samebit.kernels._interface import (
    ELEMENT_BYTES,
    PAGE_SIZE,
    Answers,
    Array,
    Attention,
    Batch,
    Draw,
    Picks,
    Score,
    Weights,
)
from samebit.scheduler._checkpoint import Checkpoint, DummyCheckpoint, SafetensorsCheckpoint
from samebit.scheduler._devices import Device, open_device
from samebit.scheduler._models import MODELS
from samebit.scheduler._padding import pad, padded_sizes
from samebit.scheduler._parameters import Parameters
from samebit.scheduler._step import Forward, Pending, Questions
from samebit.scheduler._trials import check_exactness, run_blank_step

_Query = TypeVar("_Query", Score, Draw)


class ModelRunner:
    def __init__(self, config: ModelConfig, settings: Settings, device: Device | None = None) -> None:
        self.device = device = device or open_device(settings, config)
        self.vocab_size = config.vocab_size
        self.prefill_budget = device.prefill_budget
        self.overlaps = device.queues and not settings.disable_overlap_schedule
        self.pulse: Callable[[], None] = lambda: None
        self._config = config
        self._most_rows = self.prefill_budget + settings.max_running_requests
        self._hidden: Array = None  # the last forward pass's wanted rows
        self._replays: dict[int, Callable[[Batch], Array]] = {}  # by number of rows, ascending

        dummy = settings.load_format == "dummy"
        checkpoint: Checkpoint = DummyCheckpoint() if dummy else SafetensorsCheckpoint(Path(config.folder))
        self._parameters = Parameters(config, device.dtype, checkpoint, device.kernels)
        self._model = MODELS[config.architecture](config, self._parameters)
        self.layout = self._parameters.layout
        checkpoint.finish()

        self._attention = self._make_pool(pages=1)
        self.kv_pages = self._pool_pages(settings)
        recorded = device.queues and not settings.disable_cuda_graph
        self._padded_sizes = padded_sizes(settings.max_running_requests) if recorded else []
        self.restore_pool()
        if device.queues:
            check_exactness(self, min(config.context_length, self.kv_pages * PAGE_SIZE), self._most_rows)

    def write_weights(self, tensors: Mapping[str, Weights]) -> None:
        self._parameters.write(tensors, self.pulse)

    def release_pool(self) -> None:
        self._replays, self._hidden, self._attention = {}, None, self._make_pool(pages=1)
        self.device.give_back_memory()

    def restore_pool(self) -> None:
        """A recorded forward pass holds the pool's address, so a new pool needs new ones."""
        self._attention = self._make_pool(self.kv_pages)
        if blanks := [self._attention.batch(*pad([], [], size)) for size in self._padded_sizes]:
            self._replays = dict(zip(self._padded_sizes, self.device.record(self._compute, blanks), strict=True))

    def submit(self, questions: Questions, forward: Forward) -> Pending:
        for source, target in forward.copies:
            self._attention.copy_page(source, target)
        # All inputs are made before any is used, so that they reach the device in one upload.
        asks = list(self._slices(questions)) if questions.scores or questions.draws else []
        prepared = self._prepare(forward) if forward.spans else None
        answers = [ask(self._logits(rows)) for rows, ask in asks]
        if prepared:
            batch, compute = prepared
            batch.fill(answers)
            self._hidden = compute(batch)
        return lambda: _joined(answers)

    def _slices(self, questions: Questions) -> Iterator[tuple[slice, Callable[[Array], Answers]]]:
        """Logits exist for only so many rows at once, however long a scored prompt is."""
        count = 1 + max(queries[-1].row for queries in (questions.scores, questions.draws) if queries)
        for first in range(0, count, self.device.logit_rows):
            rows = slice(first, min(count, first + self.device.logit_rows))
            yield rows, self.device.kernels.ask(_within(rows, questions.scores), _within(rows, questions.draws))

    def _prepare(self, forward: Forward) -> tuple[Batch, Callable[[Batch], Array]]:
        rows = sum(len(span.tokens) for span in forward.spans)
        for size, replay in self._replays.items():
            if rows <= size:
                return self._attention.batch(*pad(forward.spans, forward.wanted, size)), replay
        return self._attention.batch(forward.spans, forward.wanted), self._compute

    def _compute(self, batch: Batch) -> Array:
        def attend(*arguments: Any) -> Array:
            self.pulse()
            return self._attention(*arguments)

        return self._model.forward(batch, attend)

    def _logits(self, rows: slice) -> Array:
        self.pulse()
        return self._model.logits(self._hidden[rows])

    def _make_pool(self, pages: int) -> Attention:
        config = self._config
        return self.device.kernels.attention(config.layers, config.heads, config.kv_heads, config.head_size, pages)

    def _pool_pages(self, settings: Settings) -> int:
        config, rows = self._config, self._most_rows
        token_bytes = 2 * config.layers * config.kv_heads * config.head_size * ELEMENT_BYTES[self.device.dtype]
        usual, most = self.device.kv_bytes(lambda: run_blank_step(self, rows, self.device.logit_rows))
        tokens, fitting = settings.max_total_tokens or max(PAGE_SIZE, usual // token_bytes), most // token_bytes
        if tokens > fitting:
            raise StartupError(
                f"--max-total-tokens {tokens} needs more memory than is free; {fitting} tokens would fit"
            )
        return -(-tokens // PAGE_SIZE)


def _within(rows: slice, queries: list[_Query]) -> list[_Query]:
    first, end = (bisect.bisect_left(queries, row, key=attrgetter("row")) for row in (rows.start, rows.stop))
    return [replace(query, row=query.row - rows.start) for query in queries[first:end]] if rows.start else queries[:end]


def _joined(answers: list[Answers]) -> tuple[Picks, Picks]:
    parts = [part.wait() for part in answers]
    return [pick for scores, _ in parts for pick in scores], [pick for _, draws in parts for pick in draws]
