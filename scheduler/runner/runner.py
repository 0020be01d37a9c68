"""Runs steps on a real model, on any device."""

import bisect
from collections.abc import Callable, Iterator, Mapping, Sequence
from operator import attrgetter
from typing import TypeVar

from msgspec.structs import replace

from samebit.base.errors import FatalError
from samebit.base.integers import ceil_div
from samebit.config.model_config import ModelConfig
from samebit.config.settings import Settings
from samebit.kernels.interface import PAGE_SIZE, Array, Draw, QueryResults, Score, TokenResults, Weights
from samebit.protocol.messages import RunnerInfo
from samebit.scheduler.devices import Device
from samebit.scheduler.parallel.ranks import Ranks
from samebit.scheduler.runner.interface import Forward, LogitQueries, Pending
from samebit.scheduler.runner.padding import padded_sizes
from samebit.scheduler.runner.rank_sync import Leader, Order
from samebit.scheduler.runner.self_check import check_exactness, run_blank_step
from samebit.scheduler.runner.shard import Shard

_Query = TypeVar("_Query", Score, Draw)


class ModelRunner:
    def __init__(self, config: ModelConfig, settings: Settings, device: Device, ranks: Ranks | None = None) -> None:
        """Every rank makes one, and so they go through its trials in step. After that only rank 0 uses its own."""
        ranks = ranks or Ranks()
        self.device = device
        self.vocab_size = config.vocab_size
        self.overlaps = device.queues and not settings.disable_overlap_schedule
        self.heartbeat: Callable[[], None] = lambda: None
        self.shard = Shard(config, settings, device, ranks, lambda: self.heartbeat())
        self.layout = self.shard.parameters.layout
        self._shards: Shard | Leader = self.shard

        most_rows = device.prefill_budget + settings.max_running_requests
        pages = self._pool_pages(settings, ranks, most_rows)
        recorded = device.queues and not settings.disable_cuda_graph
        self.shard.open_pool(pages, padded_sizes(most_rows) if recorded else [])
        hardware = device.kernels.name, device.dtype, device.threads, device.name
        self.info = RunnerInfo(pages, PAGE_SIZE, *hardware, device.prefill_budget, ranks.size, device.card)
        if device.queues:
            check_exactness(self, min(config.context_length, pages * PAGE_SIZE), most_rows)

    def lead(self, followers: Sequence[Callable[[list[Order]], None]]) -> None:
        self._shards = Leader(self.shard, followers)

    def write_weights(self, tensors: Mapping[str, Weights]) -> None:
        self._shards.write_weights(tensors)

    def release_pool(self) -> None:
        self._shards.release_pool()

    def restore_pool(self) -> None:
        self._shards.restore_pool()

    def move_weights(self, to_host: bool) -> None:
        self._shards.move_weights(to_host)

    def submit(self, questions: LogitQueries, forward: Forward) -> Pending:
        shards = self._shards
        if forward.copies:
            shards.copy_pages(forward.copies)
        # All inputs are made before any is used, so that they reach the device in one upload.
        asks = list(self._slices(questions)) if questions.scores or questions.draws else []
        prepared = shards.prepare(forward.spans, forward.wanted) if forward.spans else None
        answers = [ask(shards.logits(rows.start, rows.stop)) for rows, ask in asks]
        if prepared:
            prepared.batch.fill(answers)
            shards.forward(prepared)
        return lambda: _joined(answers)

    def _slices(self, questions: LogitQueries) -> Iterator[tuple[slice, Callable[[Array], QueryResults]]]:
        """Logits exist for only so many rows at once, however long a scored prompt is."""
        count = 1 + max(queries[-1].row for queries in (questions.scores, questions.draws) if queries)
        for first in range(0, count, self.device.logit_rows):
            rows = slice(first, min(count, first + self.device.logit_rows))
            yield rows, self.device.kernels.query(_within(rows, questions.scores), _within(rows, questions.draws))

    def _pool_pages(self, settings: Settings, ranks: Ranks, most_rows: int) -> int:
        """A page is the same tokens on every rank, so the one with the least room decides."""
        room = self.device.kv_bytes(lambda: run_blank_step(self, most_rows, self.device.logit_rows))
        usual, fitting = (ranks.least(size // self.shard.token_bytes) for size in room)
        tokens = settings.max_total_tokens or max(PAGE_SIZE, usual)
        if tokens > fitting:
            raise FatalError(f"--max-total-tokens {tokens} needs more memory than is free; {fitting} tokens would fit")
        return ceil_div(tokens, PAGE_SIZE)


def _within(rows: slice, queries: list[_Query]) -> list[_Query]:
    first, end = (bisect.bisect_left(queries, row, key=attrgetter("row")) for row in (rows.start, rows.stop))
    return [replace(query, row=query.row - rows.start) for query in queries[first:end]] if rows.start else queries[:end]


def _joined(answers: list[QueryResults]) -> tuple[TokenResults, TokenResults]:
    parts = [part.wait() for part in answers]
    return [result for scores, _ in parts for result in scores], [result for _, draws in parts for result in draws]
