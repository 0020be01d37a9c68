"""Matmul with its bias, activation and residual.

Order of each sum: the inputs are cut into segments, by the weight's shape alone. Each segment is added up from zero, in
order, and then the segments are added in order. With many rows one program does all that. With few, each segment gets a
program, so that the whole GPU reads the weights, and a second kernel adds them. The additions are the same ones.
"""

import copy
from typing import Self

import torch
import triton
import triton.language as tl

from samebit.base.integers import ceil_div
from samebit.kernels.gpu import UNFUSED
from samebit.kernels.gpu.activation import result_dtype
from samebit.kernels.gpu.matrices import Matrices, Tile, finish
from samebit.kernels.gpu.transfer import dense
from samebit.kernels.interface import Activation

_PROGRAMS = 128  # about as many as a large GPU runs at once
_SHORTEST_SEGMENT = 8  # in steps
_ROW_TILES_TOGETHER = tl.constexpr(8)  # these run side by side, so that they find each other's weights in the L2 cache
_FINISHED_AT_ONCE = 1024
_HALF_TILE = Tile(rows=128, columns=128, step=64, stages=4, warps=8)
_FLOAT_TILE = Tile(rows=64, columns=128, step=16, stages=3, warps=8)


@triton.jit(do_not_specialize=["count"])
def _multiply(
    x_ptr: tl.tensor, weight_ptr: tl.tensor, bias_ptr: tl.tensor, added_ptr: tl.tensor, residual_ptr: tl.tensor,
    y_ptr: tl.tensor, count: tl.tensor,
    INPUTS: tl.constexpr, COLUMNS: tl.constexpr, OUTPUTS: tl.constexpr, ACTIVATION: tl.constexpr,
    HEIGHT: tl.constexpr, WIDTH: tl.constexpr, STEP: tl.constexpr, SEGMENT: tl.constexpr, SPREAD: tl.constexpr,
) -> None:  # fmt: skip
    """If SPREAD, y gets each segment's sums, as [segments, count, COLUMNS]."""
    STEPS: tl.constexpr = (INPUTS + STEP - 1) // STEP
    TILES_TOGETHER: tl.constexpr = _ROW_TILES_TOGETHER * ((COLUMNS + WIDTH - 1) // WIDTH)
    first_tile = tl.program_id(0) // TILES_TOGETHER * _ROW_TILES_TOGETHER
    together = tl.minimum((count + HEIGHT - 1) // HEIGHT - first_tile, _ROW_TILES_TOGETHER)
    place = tl.program_id(0) % TILES_TOGETHER
    rows = (first_tile + place % together) * HEIGHT + tl.arange(0, HEIGHT)
    first_column = place // together * WIDTH
    columns = first_column + tl.arange(0, WIDTH)

    inputs = tl.program_id(1) * SEGMENT * STEP + tl.arange(0, STEP)
    x_ptrs = x_ptr + rows.to(tl.int64)[:, None] * INPUTS + inputs[None, :]
    weight_ptrs = weight_ptr + tl.minimum(columns, COLUMNS - 1).to(tl.int64)[None, :] * INPUTS + inputs[:, None]
    total = tl.full((HEIGHT, WIDTH), 0, tl.float32)
    # Two loops: with one, and the addition in a branch, Triton reads the sums on sm_90 before they are ready.
    for first in range(0, SEGMENT if SPREAD else STEPS, SEGMENT):
        sums = tl.full((HEIGHT, WIDTH), 0, tl.float32)
        for step in range(first, first + SEGMENT):
            inside = (inputs + step * STEP < INPUTS) | (INPUTS % (SEGMENT * STEP) == 0)
            x = tl.load(x_ptrs + step * STEP, mask=(rows < count)[:, None] & inside[None, :], other=0.0)
            weights = tl.load(weight_ptrs + step * STEP, mask=inside[:, None], other=0.0)
            sums = tl.dot(x, weights, sums, input_precision="ieee")
        total += sums

    if SPREAD:
        offsets = (tl.program_id(1) * count + rows).to(tl.int64)[:, None] * COLUMNS + columns[None, :]
        tl.store(y_ptr + offsets, total, mask=(rows < count)[:, None] & (columns < COLUMNS)[None, :])
    else:
        finish(total, rows, first_column, count, bias_ptr, added_ptr, residual_ptr, y_ptr, COLUMNS, OUTPUTS, ACTIVATION)


@triton.jit(do_not_specialize=["count"])
def _add_segments(
    sums_ptr: tl.tensor, bias_ptr: tl.tensor, added_ptr: tl.tensor, residual_ptr: tl.tensor, y_ptr: tl.tensor,
    count: tl.tensor, COLUMNS: tl.constexpr, OUTPUTS: tl.constexpr, ACTIVATION: tl.constexpr, SEGMENTS: tl.constexpr,
    HEIGHT: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    rows = tl.program_id(0) * HEIGHT + tl.arange(0, HEIGHT)
    first_column = tl.program_id(1) * WIDTH
    columns = first_column + tl.arange(0, WIDTH)
    inside = (rows < count)[:, None] & (columns < COLUMNS)[None, :]
    total = tl.full((HEIGHT, WIDTH), 0, tl.float32)
    for segment in tl.static_range(SEGMENTS):
        offsets = (segment * count + rows).to(tl.int64)[:, None] * COLUMNS + columns[None, :]
        total += tl.load(sums_ptr + offsets, mask=inside, other=0.0)
    finish(total, rows, first_column, count, bias_ptr, added_ptr, residual_ptr, y_ptr, COLUMNS, OUTPUTS, ACTIVATION)


class Linear(Matrices):
    """A weight matrix on the device, with its bias and activation. With a residual, the result is float32."""

    def __init__(
        self, weight: torch.Tensor, bias: torch.Tensor | None, activation: Activation, whole: int | None = None
    ) -> None:
        super().__init__(weight, bias, activation)
        self._tile = tile = _FLOAT_TILE if weight.dtype == torch.float32 else _HALF_TILE
        # By the whole matrix, so that a rank's part of it is added up in the same order.
        steps, whole_tiles = ceil_div(self._inputs, tile.step), ceil_div(whole or self._columns, tile.columns)
        self._segment = ceil_div(steps, max(1, min(_PROGRAMS // whole_tiles, steps // _SHORTEST_SEGMENT, 16)))
        self._segments = ceil_div(steps, self._segment)

    def __call__(
        self, x: torch.Tensor, residual: torch.Tensor | None = None, added: torch.Tensor | None = None
    ) -> torch.Tensor:
        count, tile = len(x), self._tile
        if x.shape[1] != self._inputs or not (residual is None or residual.shape == (count, self._outputs)):
            raise ValueError("x or the residual does not match the weight")
        x, residual = dense(x, self.weight.dtype), None if residual is None else dense(residual)
        added = self._checked(added, count)
        dtype = result_dtype(self._activation, x.dtype) if residual is None else torch.float32
        y, outputs = x.new_empty((count, self._outputs), dtype=dtype), (self._columns, self._outputs, self._activation)
        column_tiles = ceil_div(self._columns, tile.columns)
        tiles = ceil_div(count, tile.rows) * column_tiles
        spread = self._segments > 1 and 2 * tiles <= _PROGRAMS
        sums = x.new_empty((self._segments, count, self._columns), dtype=torch.float32) if spread else y
        _multiply[tiles, self._segments if spread else 1](
            x, self.weight, self._bias, None if spread else added, residual, sums, count, self._inputs, *outputs,
            tile.rows, tile.columns, tile.step, self._segment, spread,
            num_warps=tile.warps, num_stages=tile.stages, **UNFUSED,
        )  # fmt: skip
        if spread:
            height = _FINISHED_AT_ONCE // tile.columns
            _add_segments[ceil_div(count, height), column_tiles](
                sums, self._bias, added, residual, y, count, *outputs, self._segments, height, tile.columns, **UNFUSED
            )
        return y

    def with_tile(self, tile: Tile) -> Self:
        """The same weights and segments, to measure a tile of the same step that does not serve."""
        assert tile.step == self._tile.step
        other = copy.copy(self)
        other._tile = tile
        return other

    def look_up(self, ids: torch.Tensor) -> torch.Tensor:
        return self.weight.index_select(0, ids).float()
