"""RMSNorm and LayerNorm. A whole row is in one tile, and is added up by the one tree that was compiled for it."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from samebit.base.integers import ceil_div
from samebit.kernels.gpu import UNFUSED
from samebit.kernels.gpu.transfer import dense

_ELEMENTS = 2048  # in a tile, unless one row has more


@triton.jit(do_not_specialize=["count"])
def _normalise(
    x_ptr: tl.tensor, weight_ptr: tl.tensor, bias_ptr: tl.tensor, y_ptr: tl.tensor, count: tl.tensor, epsilon: float,
    ROW: tl.constexpr, FIRST: tl.constexpr, SIZE: tl.constexpr, PARTS: tl.constexpr, WEIGHTED: tl.constexpr,
    HEIGHT: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    """A row is cut into PARTS vectors, so that one begins at FIRST. WEIGHTED are normalised, and the others copied."""
    vectors = tl.program_id(0) * HEIGHT + tl.arange(0, HEIGHT)[:, None]
    rows, parts = vectors // PARTS, vectors % PARTS - (FIRST + SIZE - 1) // SIZE
    columns = tl.arange(0, WIDTH)[None, :]
    in_row = FIRST + parts * SIZE + columns
    offsets = rows.to(tl.int64) * ROW + in_row
    inside = (rows < count) & (columns < SIZE) & (in_row >= 0) & (in_row < ROW)
    weighted = (parts >= 0) & (parts < WEIGHTED)
    x = tl.load(x_ptr + offsets, mask=inside, other=0.0)
    weights = tl.load(weight_ptr + parts * SIZE + columns, mask=inside & weighted, other=0.0)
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
    dtype: torch.dtype  # of the result, if the weight covers all of it. Normalised heads have yet to be rotated
    first: int = 0

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        (count, row), (weighted, size) = x.shape, self.weight.shape
        if not 0 <= self.first <= row - self.weight.numel():
            raise ValueError("x does not match the weight")
        y = x.new_empty(x.shape, dtype=self.dtype if row == self.weight.numel() else torch.float32)
        parts, width = ceil_div(self.first, size) + ceil_div(row - self.first, size), triton.next_power_of_2(size)
        height = max(1, _ELEMENTS // width)
        _normalise[(ceil_div(count * parts, height),)](
            dense(x), self.weight, self.bias, y, count, self.epsilon, row, self.first, size, parts, weighted,
            height, width, num_warps=8, **UNFUSED,
        )  # fmt: skip
        return y

    def write_weight(self, first: int, weight: torch.Tensor) -> None:
        parts = weight.reshape(-1, self.weight.shape[1])
        self.weight[first : first + len(parts)] = parts

    def write_bias(self, first: int, bias: torch.Tensor) -> None:
        assert self.bias is not None and first == 0
        self.bias.copy_(bias)
