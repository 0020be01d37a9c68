"""The host's time for a GPU's step of many long decodes. It needs no GPU, since no kernel is launched."""

import json
import random
import statistics
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import torch
from scaling import NO_MODEL

from samebit.base.generation import GenerationParams, TokenResult
from samebit.config.model_config import ModelConfig
from samebit.config.settings import Settings
from samebit.kernels.gpu.batch import Batch
from samebit.kernels.gpu.sampling.queries import Queries
from samebit.kernels.gpu.transfer import Uploader
from samebit.models.config import read_model_config
from samebit.protocol.messages import Generate
from samebit.scheduler.devices.cpu import Cpu
from samebit.scheduler.runner.interface import Forward, LogitQueries, Pending, Results
from samebit.scheduler.runner.runner import ModelRunner
from samebit.scheduler.scheduler import Scheduler

STREAMS, POSITION, STEPS = 256, 8000, 160
CONTEXT = 8192


@dataclass
class Pool:
    """A KV pool, as a batch sees it."""

    pages: int
    sliding: bool = False
    tokens_per_job: int = 16


class HostOnlyRunner(ModelRunner):
    """A runner that builds and uploads all that a GPU would be sent, with tensors in host memory. Every draw is 0."""

    def __init__(self, config: ModelConfig, settings: Settings) -> None:
        super().__init__(config, settings, Cpu(settings, config))
        self.overlaps = True
        self._uploader = Uploader(torch.device("cpu"))

    def submit(self, queries: LogitQueries, forward: Forward) -> Pending:
        Queries(queries.scores, queries.draws, self.vocab_size, self._uploader)
        if forward.spans:
            Batch(forward.spans, forward.wanted, [Pool(self.info.kv_pages)], [], self._uploader).words()
        results = Results([], [TokenResult(0)] * len(queries.draws))
        return lambda: results


def decoding_scheduler(folder: Path) -> Scheduler:
    config = NO_MODEL | {"sliding_window": None, "max_position_embeddings": CONTEXT}
    (folder / "config.json").write_text(json.dumps(config))
    settings = Settings(
        model_path=str(folder),
        load_format="dummy",
        threads=1,
        max_total_tokens=STREAMS * CONTEXT,
        max_running_requests=STREAMS,
        chunked_prefill_size=1 << 18,
    )
    scheduler = Scheduler(HostOnlyRunner(read_model_config(folder, settings), settings), settings)
    params = GenerationParams(logprobs=5, max_tokens=CONTEXT - POSITION)
    # Their lengths differ, so that some of them end a page in every step.
    prompts = [tuple(random.choices(range(1024), k=POSITION - number % 16)) for number in range(STREAMS)]
    scheduler.step([Generate(number, (prompt,), params, seeds=(number,)) for number, prompt in enumerate(prompts)])
    while sum(sequence.decoding for sequence in scheduler.admitted) < STREAMS:
        scheduler.step([])
    return scheduler


def milliseconds_of_a_step(scheduler: Scheduler) -> float:
    start = time.thread_time()
    scheduler.step([])
    return 1e3 * (time.thread_time() - start)


if __name__ == "__main__":
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        scheduler = decoding_scheduler(Path(folder))
    times = [milliseconds_of_a_step(scheduler) for _ in range(STEPS)]
    assert len(scheduler.admitted) == STREAMS
    print(f"{STREAMS} decodes at position {POSITION:,}: {statistics.median(times):.2f} ms of CPU for a GPU's step")
