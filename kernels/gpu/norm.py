"""RMSNorm and LayerNorm. A whole row is in one tile, and is added up by the one tree that was compiled for it."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from samebit.base.integers import ceil_div
from samebit.kernels.gpu import UNFUSED

_ELEMENTS = 2048  # in a tile, unless one row has more


@triton.jit(do_not_specialize=["count"])
def _normalise(
    x_ptr: tl.tensor, weight_ptr: tl.tensor, bias_ptr: tl.tensor, y_ptr: tl.tensor, count: tl.tensor, epsilon: float,
    SIZE: tl.constexpr, PARTS: tl.constexpr, WEIGHTED: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    """x is `count` vectors, PARTS to a row. The first WEIGHTED of a row are normalised, and the others copied."""
    vectors = tl.program_id(0) * HEIGHT + tl.arange(0, HEIGHT)[:, None]
    columns = tl.arange(0, WIDTH)[None, :]
    offsets = vectors.to(tl.int64) * SIZE + columns
    inside = (vectors < count) & (columns < SIZE)
    weighted = vectors % PARTS < WEIGHTED
    x = tl.load(x_ptr + offsets, mask=inside, other=0.0)
    weights = tl.load(weight_ptr + vectors % PARTS * SIZE + columns, mask=inside & weighted, other=0.0)
    deviations = x
    if bias_ptr is not None:
        deviations = tl.where(inside, x - tl.sum(x, 1)[:, None] / SIZE, 0.0)
    y = deviations * tl.rsqrt(tl.sum(deviations * deviations, 1) / SIZE + epsilon)[:, None] * weights
    if bias_ptr is not None:
        y += tl.load(bias_ptr + columns, mask=columns < SIZE, other=0.0)
    tl.store(y_ptr + offsets, tl.where(weighted, y, x).to(y_ptr.dtype.element_ty), mask=inside)


@dataclass(frozen=True)
class Norm:
    """An RMSNorm, or with a bias a LayerNorm."""

    weight: torch.Tensor  # [parts, size]
    bias: torch.Tensor | None
    epsilon: float
    dtype: torch.dtype  # of the result

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        weighted, size = self.weight.shape
        if x.shape[1] % size or x.shape[1] < self.weight.numel():
            raise ValueError("x does not match the weight")
        y, count, width = torch.empty_like(x, dtype=self.dtype), x.numel() // size, triton.next_power_of_2(size)
        height = max(1, _ELEMENTS // width)
        _normalise[(ceil_div(count, height),)](
            x, self.weight, self.bias, y, count, self.epsilon, size, x.shape[1] // size, weighted, height, width,
            num_warps=8, **UNFUSED,
        )  # fmt: skip
        return y

    def write_weight(self, first: int, weight: torch.Tensor) -> None:
        parts = weight.view(-1, self.weight.shape[1])
        self.weight[first : first + len(parts)] = parts

    def write_bias(self, first: int, bias: torch.Tensor) -> None:
        assert self.bias is not None and first == 0
        self.bias.copy_(bias)
