"""Moves weights and a step's inputs to the device, and results back, through pinned memory."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import ml_dtypes
import numpy as np
import torch
from numpy.typing import NDArray

from samebit.base.integers import ceil_div

Words = NDArray[np.int32]
ALIGNMENT = 4  # in words. Triton would compile a kernel anew for a pointer that is not a multiple of 16 bytes
_PIECE = 1 << 22  # of a weight, in elements


def aligned(words: int) -> int:
    return ceil_div(words, ALIGNMENT) * ALIGNMENT


class _Parcel:
    def __init__(self, device: torch.device) -> None:
        self.parts: list[tuple[int, Words]] = []
        self.size = 0
        self.sent: torch.Tensor | None = None
        self._device = device

    def send(self) -> torch.Tensor:
        if self.sent is None:
            # torch keeps pinned blocks for reuse, and hands none out again until the copy from it has ended.
            host = torch.empty(self.size, dtype=torch.int32, pin_memory=self._device.type == "cuda")
            buffer = host.numpy()
            for offset, words in self.parts:
                buffer[offset : offset + len(words)] = words
            self.sent = host.to(self._device, non_blocking=True)
        return self.sent


class Uploader:
    """Gathers arrays until one of them is needed on the device, and then sends them all in one copy."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._parcel = _Parcel(device)

    def add(self, words: Words) -> Callable[[], torch.Tensor]:
        if self._parcel.sent is not None:
            self._parcel = _Parcel(self.device)
        parcel, offset = self._parcel, self._parcel.size
        parcel.parts.append((offset, words))
        parcel.size += aligned(len(words))
        return lambda: parcel.send()[offset : offset + len(words)]


def dense(x: torch.Tensor, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    """As the kernels read it: with no gaps, and from an aligned address."""
    x = x.to(dtype).contiguous()
    return x.clone() if x.data_ptr() % (4 * ALIGNMENT) else x


def upload(weights: NDArray[Any] | torch.Tensor, device: torch.device, dtype: torch.dtype, copy: bool) -> torch.Tensor:
    """Without `copy`, the result may be the very memory that was given."""
    if isinstance(weights, torch.Tensor):
        return weights.detach().to(device, dtype, copy=copy, memory_format=torch.contiguous_format)
    array = np.require(weights, requirements=["C_CONTIGUOUS", "WRITEABLE", "ENSUREARRAY"])
    is_bfloat16 = array.dtype == ml_dtypes.bfloat16
    host = torch.from_numpy(array.view(np.int16)).view(torch.bfloat16) if is_bfloat16 else torch.from_numpy(array)
    if device.type != "cuda":
        return host.to(dtype, copy=copy)
    sent = torch.empty(host.shape, dtype=dtype, device=device)
    for target, piece in zip(torch.split(sent.view(-1), _PIECE), torch.split(host.view(-1), _PIECE), strict=True):
        target.copy_(piece.pin_memory().to(device, non_blocking=True))  # the next is pinned while this one travels
    return sent


def upload_places(places: Sequence[int], size: int, device: torch.device) -> torch.Tensor:
    """An index into a pool of so many pages or slots. One that is outside would be a fault on the device."""
    if not all(0 <= place < size for place in places):
        raise ValueError("a page or a slot is outside the pool")
    return upload(np.array(places, np.int64), device, torch.int64, copy=False)


def upload_contents(contents: NDArray[np.uint8], pool: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """The bytes as elements of this pool."""
    if contents.shape != (shape[0], math.prod(shape[1:]) * pool.element_size()):
        raise ValueError("the contents do not match")
    return upload(contents, pool.device, torch.uint8, copy=False).view(pool.dtype).view(*shape)


def pinned(tensor: torch.Tensor) -> torch.Tensor:
    """A GPU's tensor, copied to page-locked host memory. Any other is returned as it is."""
    return torch.empty_like(tensor, device="cpu", pin_memory=True).copy_(tensor) if tensor.is_cuda else tensor


def download_into(target: torch.Tensor, tensor: torch.Tensor) -> None:
    """Copies a flat tensor to ordinary host memory, and pins only a piece at a time."""
    for part, piece in zip(torch.split(target, _PIECE), torch.split(tensor, _PIECE), strict=True):
        part.copy_(pinned(piece))


def download(tensor: torch.Tensor) -> Callable[[], NDArray[Any]]:
    """Queues the copy. The function waits for just that, and not for what was queued after it."""
    if not tensor.is_cuda:
        return tensor.numpy
    host = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True)
    host.copy_(tensor, non_blocking=True)
    copied = torch.cuda.current_stream().record_event()

    def wait() -> NDArray[Any]:
        copied.synchronize()
        return host.numpy()

    return wait
