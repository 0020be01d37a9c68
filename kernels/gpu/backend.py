"""The Triton kernels behind the kernel interface."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from samebit.kernels.gpu.attention import Attention
from samebit.kernels.gpu.card import card_of
from samebit.kernels.gpu.interpreter import INTERPRETED, correct_interpreter
from samebit.kernels.gpu.linear import Linear
from samebit.kernels.gpu.norm import Norm
from samebit.kernels.gpu.rope import rotations
from samebit.kernels.gpu.sampling.queries import Queries
from samebit.kernels.gpu.transfer import Uploader, pinned, upload
from samebit.kernels.interface import PAGE_SIZE, Activation, Array, Draw, QueryResults, Score, Weights

if INTERPRETED:
    correct_interpreter()


class TritonKernels:
    """The kernel interface on Triton.

    `dtype` is that of the matrices, the KV pages and whatever is multiplied with them.

    The residual stream, all sums and the logits are float32.
    """

    name = "triton"

    def __init__(self, device: torch.device, dtype: str, vocab_size: int) -> None:
        self._device = device
        self._dtype: torch.dtype = getattr(torch, dtype)
        self._vocab_size = vocab_size
        self._uploader = Uploader(device)

    def linear(
        self, weight: Weights, bias: Weights | None = None, activation: Activation = "none", whole: int | None = None
    ) -> Linear:
        offsets = None if bias is None else self._tensor(bias)
        return Linear(self._tensor(weight, self._dtype), offsets, activation, whole)

    def rms_norm(self, weight: Weights, epsilon: float) -> Norm:
        dtype = self._dtype if weight.ndim == 1 else torch.float32  # normalised heads have yet to be rotated
        return Norm(self._tensor(weight).view(-1, weight.shape[-1]), None, epsilon, dtype)

    def layer_norm(self, weight: Weights, bias: Weights, epsilon: float) -> Norm:
        return Norm(self._tensor(weight)[None], self._tensor(bias), epsilon, self._dtype)

    def write_weight(self, layer: Any, first: int, weight: Weights) -> None:
        layer.write_weight(first, upload(weight, layer.weight.device, layer.weight.dtype))

    def write_bias(self, layer: Any, first: int, bias: Weights) -> None:
        layer.write_bias(first, self._tensor(bias))

    def move_weight(self, layer: Any, to_host: bool) -> None:
        if isinstance(layer, Linear):  # the rest is too small to matter
            layer.weight = pinned(layer.weight) if to_host else layer.weight.to(self._device, non_blocking=True)

    def rope(self, frequencies: Weights, scale: float) -> Callable[[Array], Array]:
        return functools.partial(rotations, frequencies=self._tensor(frequencies), scale=float(scale))

    def attention(self, layers: int, heads: int, kv_heads: int, head_size: int, pages: int) -> Attention:
        pool = torch.empty((layers, 2, pages, kv_heads, PAGE_SIZE, head_size), dtype=self._dtype, device=self._device)
        return Attention(pool, heads, self._uploader, card_of(self._device))

    def query(self, scores: list[Score], draws: list[Draw]) -> Callable[[Array], QueryResults]:
        return Queries(scores, draws, self._vocab_size, self._uploader)

    def _tensor(self, weights: Weights, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        return upload(weights, self._device, dtype)
