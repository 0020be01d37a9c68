"""The serving kernels of one device, for torch's tensors."""

import functools
import threading
from collections.abc import Callable, Hashable
from typing import Any

import ml_dtypes
import numpy as np
import torch
from torch import Tensor

from samebit.kernels.cpu.backend import CpuKernels
from samebit.kernels.cpu.golden import checked_build
from samebit.kernels.interface import Array, Kernels


class Device:
    """A GPU with the Triton kernels, which take tensors as they are."""

    def __init__(self, place: torch.device, kernels: Kernels, backward_dtype: torch.dtype) -> None:
        self.place = place
        self.kernels = kernels
        self.backward_dtype = backward_dtype  # of the backward pass's matmuls
        self._buffers: dict[Hashable, Any] = {}
        self._contents: dict[Hashable, object] = {}
        self._lock = threading.Lock()

    def weights(self, tensor: Tensor) -> Any:
        return tensor.detach()

    def array(self, tensor: Tensor | None, copy: bool = False) -> Array:
        if tensor is None:
            return None
        return tensor.detach().clone(memory_format=torch.contiguous_format) if copy else tensor.detach().contiguous()

    def packed(
        self,
        shape: Hashable,
        content: object,
        make: Callable[[], Any],
        fill: Callable[[Any], None],
        use: Callable[[Any], Array],
    ) -> Tensor:
        """Runs `use` on the one packed layer that is kept for each `shape`, after `fill` unless it holds `content`.

        Weights are packed anew in each pass, since torch cannot say whether they have changed: a write through `.data`,
        a fused optimizer's or FSDP's leaves no trace. So the model has no second copy either.
        """
        with self._lock, torch.inference_mode(False):  # a buffer outlives the caller's mode
            if shape not in self._buffers:
                self._buffers[shape] = make()
            if self._contents.pop(shape, None) is not content:
                fill(self._buffers[shape])
            self._contents[shape] = content
            return torch.as_tensor(use(self._buffers[shape]))


class _Cpu(Device):
    """The C++ kernels, which take NumPy's views of the tensors."""

    def weights(self, tensor: Tensor) -> Any:
        # Not by `.numpy()`, after which FSDP could no longer free the tensor's storage.
        if tensor.dtype == torch.bfloat16:
            return np.from_dlpack(tensor.detach().view(torch.int16)).view(ml_dtypes.bfloat16)
        return np.from_dlpack(tensor.detach())

    def array(self, tensor: Tensor | None, copy: bool = False) -> Array:
        if tensor is None:
            return None
        # NumPy's copy, since torch's would leave its threads spinning on the cores that the kernel needs.
        return self.weights(tensor).copy() if copy else np.ascontiguousarray(self.weights(tensor))


def open_device(device: torch.device, dtype: str) -> Device:
    if device.type not in ("cpu", "cuda"):
        raise ValueError(f"samebit has kernels for cpu and cuda, but the tensors are on {device}")
    return _open_triton(device, dtype) if device.type == "cuda" else _open_cpu(dtype, torch.get_num_threads())


@functools.cache
def _open_cpu(dtype: str, threads: int) -> Device:
    if dtype == "float16":
        raise ValueError("dtype float16 needs a GPU; on a CPU, choose bfloat16 or float32")
    kernels = CpuKernels(checked_build("auto", dtype), dtype, threads, compressed=False)  # it packs at every step
    return _Cpu(torch.device("cpu"), kernels, torch.float32)


@functools.cache
def _open_triton(device: torch.device, dtype: str) -> Device:
    from samebit.kernels.gpu.backend import TritonKernels  # here, since a CPU build of torch comes without Triton

    return Device(device, TritonKernels(device, dtype), getattr(torch, dtype))
