"""An NVIDIA GPU with the Triton kernels, or Triton's interpreter in its place."""

import gc
from collections.abc import Callable

import torch
import triton

from samebit.base.errors import FatalError
from samebit.config.model_config import ModelConfig
from samebit.config.settings import Settings
from samebit.kernels.gpu.backend import TritonKernels
from samebit.kernels.gpu.graphs import record
from samebit.kernels.gpu.interpreter import INTERPRETED
from samebit.kernels.gpu.sampling.queries import DRAWS_AT_ONCE
from samebit.kernels.interface import Array, Batch
from samebit.scheduler.devices.host import free_memory

_HEADROOM = 1 << 30  # for the graphs, and for what the driver allocates by itself


class _Triton:
    threads = 1
    logit_rows = DRAWS_AT_ONCE
    queues = True
    _usual_prefill = 4096

    def __init__(self, name: str, settings: Settings, config: ModelConfig) -> None:
        self.name = name
        self.dtype: str = config.dtype
        self.kernels = TritonKernels(torch.device(name), config.dtype, config.vocab_size)
        # A step's memory is set aside, so it needs a limit even where none was asked for.
        usual = self._usual_prefill
        self.lora_rank = 16  # as in vLLM. Every slot has room for it
        self.prefill_budget = min(settings.chunked_prefill_size or usual, max(config.context_length, usual))
        self._context_length = config.context_length
        self._twins = not settings.enable_return_routed_experts  # which are kept for one graph of each size
        self._fraction = settings.mem_fraction_static
        torch.set_num_threads(self.threads)  # its idle workers would spin on the other processes' cores

    def give_back_memory(self) -> None:
        gc.collect()  # a cycle may be all that holds a graph
        torch.cuda.empty_cache()

    def record(self, forward: Callable[[Batch], Array], blanks: list[Batch]) -> list[Callable[[Batch], Array]]:
        return record(forward, blanks, self._context_length, self._twins)


class Interpreter(_Triton):
    """Triton's interpreter as a Device, for tests."""

    card = ""
    _usual_prefill = 128

    def kv_bytes(self, largest_step: Callable[[], None]) -> tuple[int, int]:
        free = free_memory()
        return min(free // 4, 1 << 28), free


class Cuda(_Triton):
    """A GPU as a Device."""

    @property
    def card(self) -> str:
        return torch.cuda.get_device_name()

    def kv_bytes(self, largest_step: Callable[[], None]) -> tuple[int, int]:
        torch.cuda.empty_cache()
        weights = torch.cuda.memory_reserved()
        torch.cuda.reset_peak_memory_stats()
        largest_step()
        torch.cuda.synchronize()
        step = torch.cuda.max_memory_reserved() - weights
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info()
        share, most = int(self._fraction * total) - weights, free - step - _HEADROOM
        if most <= 0:
            raise FatalError(
                f"the GPU has {free / 2**30:.1f} GiB left beside the weights, and a step needs "
                f"{(step + _HEADROOM) / 2**30:.1f}; free some, or lower --chunked-prefill-size"
            )
        if share <= 0:
            raise FatalError(
                f"--mem-fraction-static {self._fraction} leaves no KV pool: the weights take {weights / total:.2f}"
            )
        return min(share, most), most


def open_gpu(settings: Settings, config: ModelConfig, rank: int) -> Interpreter | Cuda:
    if INTERPRETED and settings.kernels == "triton" and settings.device != "cuda":
        return Interpreter("cpu", settings, config)
    if settings.device == "cpu":
        raise FatalError("--kernels triton runs on a CPU only under Triton's interpreter; set TRITON_INTERPRET=1")
    if torch.version.cuda is None:
        raise FatalError(f"torch {torch.__version__} is not a CUDA build")
    if not torch.cuda.is_available():
        driver = "; its CUDA 13 needs NVIDIA's driver 580 or later" if torch.version.cuda.startswith("13.") else ""
        raise FatalError(f"torch {torch.__version__} finds no GPU that it can use{driver}")
    if INTERPRETED:
        raise FatalError("TRITON_INTERPRET is set, and the interpreter does not run on a GPU")
    if settings.tp_size > 1:
        _take_own_gpu(rank, settings.tp_size)
    if torch.cuda.get_device_capability() < (8, 0):
        raise FatalError(f"the GPU kernels need compute capability 8.0, which the {torch.cuda.get_device_name()} lacks")
    try:
        torch.empty(1, device="cuda")
        triton.runtime.driver.active.get_current_target()  # which builds a small C module
    except Exception as error:  # of every kind: from the driver, the C compiler or the linker
        cause = str(error).strip().partition("\n")[0]
        raise FatalError(f"Triton cannot use the GPU; it needs a C compiler, Python.h and libcuda ({cause})") from None
    return Cuda("cuda", settings, config)


def _take_own_gpu(rank: int, ranks: int) -> None:
    if (count := torch.cuda.device_count()) < ranks:
        raise FatalError(f"--tp-size {ranks} needs as many GPUs, and torch finds {count}")
    if len(kinds := {torch.cuda.get_device_name(other) for other in range(ranks)}) > 1:
        raise FatalError(f"--tp-size needs GPUs of one kind, since the bits differ: {', '.join(sorted(kinds))}")
    torch.cuda.set_device(rank)
