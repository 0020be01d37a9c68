"""What a Linear and Experts share: how their weights lie on the device, and what follows their sums."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from samebit.kernels.gpu.activation import activated, is_gated
from samebit.kernels.gpu.transfer import dense
from samebit.kernels.interface import Activation


class Tile(NamedTuple):
    """One program's part of a matmul. To serve, it must fit the 99 KB of shared memory that the smallest GPUs have."""

    rows: int
    columns: int
    step: int  # inputs per multiplication
    stages: int
    warps: int


@triton.jit
def _added(
    added_ptr: tl.tensor, rows: tl.tensor, outputs: tl.tensor, count: tl.tensor,
    COLUMNS: tl.constexpr, OUTPUTS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    inside = (rows < count)[:, None] & (outputs < OUTPUTS)[None, :]
    return tl.load(added_ptr + rows.to(tl.int64)[:, None] * COLUMNS + outputs[None, :], mask=inside, other=0.0)


@triton.jit
def finish(
    sums: tl.tensor, rows: tl.tensor, first_column: tl.tensor, count: tl.tensor,
    bias_ptr: tl.tensor, added_ptr: tl.tensor, residual_ptr: tl.tensor, y_ptr: tl.tensor,
    COLUMNS: tl.constexpr, OUTPUTS: tl.constexpr, ACTIVATION: tl.constexpr,
) -> None:  # fmt: skip
    """Stores a tile of sums, with their bias, what is added, activation and residual, for the rows below `count`."""
    height: tl.constexpr = sums.shape[0]
    width: tl.constexpr = sums.shape[1]
    if bias_ptr is not None:
        columns = first_column + tl.arange(0, width)
        sums += tl.load(bias_ptr + columns, mask=columns < COLUMNS, other=0.0)[None, :]
    if OUTPUTS < COLUMNS:
        gate, up = tl.split(tl.reshape(sums, (height, width // 2, 2)))
        outputs = first_column // 2 + tl.arange(0, width // 2)
        outputs = tl.max_contiguous(tl.multiple_of(outputs, width // 2), width // 2)
        if added_ptr is not None:  # whose gates all come first
            gate += _added(added_ptr, rows, outputs, count, COLUMNS, OUTPUTS)
            up += _added(added_ptr + OUTPUTS, rows, outputs, count, COLUMNS, OUTPUTS)
        y = activated(gate, up, ACTIVATION)
    else:
        outputs = first_column + tl.arange(0, width)
        if added_ptr is not None:
            sums += _added(added_ptr, rows, outputs, count, COLUMNS, OUTPUTS)
        y = activated(sums, None, ACTIVATION)
    offsets = rows.to(tl.int64)[:, None] * OUTPUTS + outputs[None, :]
    inside = (rows < count)[:, None] & (outputs < OUTPUTS)[None, :]
    if residual_ptr is not None:
        y += tl.load(residual_ptr + offsets, mask=inside, other=0.0)
    tl.store(y_ptr + offsets, y.to(y_ptr.dtype.element_ty), mask=inside)


class Matrices:
    """`count` matrices, one under the other, with their biases and activation.

    Each gate lies beside its up projection, where one thread gets both.
    """

    def __init__(self, weight: torch.Tensor, bias: torch.Tensor | None, activation: Activation, count: int = 1) -> None:
        self._activation, self._halves = activation, 2 if is_gated(activation) else 1
        if count < 1 or len(weight) % (count * self._halves) or not (bias is None or bias.shape == weight.shape[:1]):
            raise ValueError("the weight's rows do not match its bias, its activation or the number of experts")
        self._columns, self._inputs = len(weight) // count, weight.shape[1]
        self._outputs = self._columns // self._halves
        self.weight, self._bias = self._interleaved(weight), None if bias is None else self._interleaved(bias)

    def write_weight(self, first: int, weight: torch.Tensor) -> None:
        self.weight[self._places(first, len(weight))] = weight

    def write_bias(self, first: int, bias: torch.Tensor) -> None:
        assert self._bias is not None
        self._bias[self._places(first, len(bias))] = bias

    def _checked(self, added: torch.Tensor | None, rows: int) -> torch.Tensor | None:
        if added is not None and added.shape != (rows, self._columns):
            raise ValueError("what is added does not match the weight")
        return None if added is None else dense(added)

    def _interleaved(self, rows: torch.Tensor) -> torch.Tensor:
        halves = rows.reshape(-1, self._halves, self._outputs, *rows.shape[1:])
        return halves.transpose(1, 2).flatten(0, 2).contiguous()

    def _places(self, first: int, count: int) -> torch.Tensor | slice:
        """Where these rows lie."""
        if not 0 <= first <= len(self.weight) - count:
            raise ValueError("the values do not fit the layer")
        if self._halves == 1:
            return slice(first, first + count)
        rows = torch.arange(first, first + count, device=self.weight.device)
        within = rows % self._columns
        return rows - within + within % self._outputs * 2 + within // self._outputs
