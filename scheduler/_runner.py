"""Runs a step on a real model."""

from pathlib import Path

from msgspec.structs import replace

from samebit._errors import StartupError
from samebit._messages import Pick
from samebit._model_config import ModelConfig
from samebit._settings import Settings
from samebit.kernels._cpu import CpuKernels
from samebit.kernels._interface import PAGE_SIZE, Kernels
from samebit.scheduler._checkpoint import Checkpoint, DummyCheckpoint, SafetensorsCheckpoint
from samebit.scheduler._host import free_memory, usable_cores
from samebit.scheduler._models import MODELS
from samebit.scheduler._step import Step

_LOGITS_BYTES = 24 << 20  # the most that is held at once, however long a scored prompt is


class ModelRunner:
    def __init__(self, config: ModelConfig, settings: Settings) -> None:
        self.threads = settings.threads or usable_cores()
        self.kernels: Kernels = CpuKernels(settings.kernels, config.dtype, self.threads)
        self.vocab_size = config.vocab_size
        self._rows_per_slice = max(1, _LOGITS_BYTES // (4 * config.vocab_size))

        dummy = settings.load_format == "dummy"
        checkpoint: Checkpoint = DummyCheckpoint() if dummy else SafetensorsCheckpoint(Path(config.folder))
        self._model = MODELS[config.architecture](config, checkpoint, self.kernels)
        checkpoint.finish()

        self.kv_pages = _pool_pages(config, settings)
        self._attention = self.kernels.attention(
            config.layers, config.heads, config.kv_heads, config.head_size, self.kv_pages
        )

    def run(self, step: Step) -> tuple[list[Pick | None], list[Pick | None]]:
        for source, target in step.copies:
            self._attention.copy_page(source, target)
        needed = sorted({query.row for query in step.scores} | {query.row for query in step.draws})
        hidden = self._model.forward(self.kernels.batch(step.spans), self._attention, needed)

        scores: list[Pick | None] = []
        draws: list[Pick | None] = []
        for first in range(0, len(needed), self._rows_per_slice):
            rows = needed[first : first + self._rows_per_slice]
            place = {row: index for index, row in enumerate(rows)}
            logits = self._model.logits(hidden[first : first + len(rows)])
            scores += self.kernels.score(logits, [replace(q, row=place[q.row]) for q in step.scores if q.row in place])
            draws += self.kernels.sample(logits, [replace(q, row=place[q.row]) for q in step.draws if q.row in place])
            del logits  # before the next slice is made
        return scores, draws


def _pool_pages(config: ModelConfig, settings: Settings) -> int:
    token_bytes = 2 * config.layers * config.kv_heads * config.head_size * (2 if config.dtype == "bfloat16" else 4)
    fitting: int = free_memory() // token_bytes
    tokens = settings.max_total_tokens or max(PAGE_SIZE, fitting // 4)
    if tokens > fitting:
        raise StartupError(f"--max-total-tokens {tokens} needs more memory than is free; {fitting} tokens would fit")
    return -(-tokens // PAGE_SIZE)
