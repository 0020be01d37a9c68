"""The CPU, with the C++ kernels."""

from collections.abc import Callable

from samebit.base.errors import FatalError
from samebit.config.model_config import ModelConfig
from samebit.config.settings import Settings
from samebit.kernels.cpu.backend import CpuKernels
from samebit.kernels.cpu.golden import checked_build
from samebit.kernels.interface import Array, Batch
from samebit.scheduler.devices.host import free_memory, usable_cores

_LOGITS_BYTES = 24 << 20


class Cpu:
    """The CPU as a Device."""

    name = "cpu"
    card = ""
    queues = False
    lora_rank = 256  # an adapter takes only the memory of its own

    def __init__(self, settings: Settings, config: ModelConfig) -> None:
        if settings.dtype == "float16":
            raise FatalError("--dtype float16 needs a GPU; on a CPU, choose bfloat16 or float32")
        # float16 weights would lose three bits in bfloat16, so they are served as float32.
        self.dtype: str = "float32" if config.dtype == "float16" else config.dtype
        self.threads = settings.threads or max(1, usable_cores() // settings.ranks_on_host)
        self.kernels = CpuKernels(checked_build(settings.kernels, self.dtype), self.dtype, self.threads)
        self.prefill_budget = settings.chunked_prefill_size or 512
        self.logit_rows = max(1, _LOGITS_BYTES // (4 * config.vocab_size))
        self._ranks = settings.ranks_on_host

    def kv_bytes(self, largest_step: Callable[[], None]) -> tuple[int, int]:
        free = free_memory() // self._ranks
        return free // 4, free

    def give_back_memory(self) -> None:
        pass  # a pool is unmapped when it is freed

    def record(self, forward: Callable[[Batch], Array], blanks: list[Batch]) -> list[Callable[[Batch], Array]]:
        return [forward] * len(blanks)
