"""The experts of a mixture, or a matrix for each head, as one grouped matmul.

A tile's lines are some pairs of one expert. Order of each sum: the inputs in order, from zero. The experts in use give
the card enough programs, so there are no segments, and a rank's share needs nothing of the whole's shape. A second
kernel adds a row's weighted results, from its lowest expert up. Heads are experts that every row chooses.
"""

import torch
import triton
import triton.language as tl

from samebit.base.integers import ceil_div
from samebit.kernels import interface
from samebit.kernels.gpu import UNFUSED
from samebit.kernels.gpu.activation import result_dtype
from samebit.kernels.gpu.matrices import Matrices, Tile, finish
from samebit.kernels.gpu.routing import Routes, find_tile, most_tiles
from samebit.kernels.gpu.transfer import dense

# Most experts have few rows, and Hopper's tensor cores take no fewer than 64.
_HALF_TILE = Tile(rows=64, columns=128, step=64, stages=4, warps=4)
_FLOAT_TILE = Tile(rows=32, columns=128, step=16, stages=3, warps=4)
_COMBINED_AT_ONCE = 1024


@triton.jit(do_not_specialize=["count"])
def _multiply_pairs(
    x_ptr: tl.tensor, weight_ptr: tl.tensor, bias_ptr: tl.tensor, added_ptr: tl.tensor, y_ptr: tl.tensor,
    pairs_ptr: tl.tensor, bounds_ptr: tl.tensor, count: tl.tensor, PAIRS_OF_A_ROW: tl.constexpr, EXPERTS: tl.constexpr,
    INPUTS: tl.constexpr, COLUMNS: tl.constexpr, OUTPUTS: tl.constexpr, ACTIVATION: tl.constexpr,
    HEIGHT: tl.constexpr, WIDTH: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    """An expert's tiles run side by side, so that they find each other's weights in the L2 cache."""
    ACROSS: tl.constexpr = (COLUMNS + WIDTH - 1) // WIDTH
    if pairs_ptr is None:  # every row has every expert
        end = count // EXPERTS
        tile, tiles = tl.program_id(0) // ACROSS, (end + HEIGHT - 1) // HEIGHT
        expert, lines = tile // tiles, tile % tiles * HEIGHT + tl.arange(0, HEIGHT)
        pairs = lines * EXPERTS + expert
    else:
        expert, start, end = find_tile(tl.program_id(0) // ACROSS, bounds_ptr, EXPERTS, HEIGHT)
        if start >= end:
            return
        lines = start + tl.arange(0, HEIGHT)
        pairs = tl.load(pairs_ptr + lines, mask=lines < end, other=count)
    first_column = tl.program_id(0) % ACROSS * WIDTH
    columns = expert * COLUMNS + tl.minimum(first_column + tl.arange(0, WIDTH), COLUMNS - 1)

    inputs = tl.arange(0, STEP)
    x_ptrs = x_ptr + (pairs // PAIRS_OF_A_ROW).to(tl.int64)[:, None] * INPUTS + inputs[None, :]
    weight_ptrs = weight_ptr + columns.to(tl.int64)[None, :] * INPUTS + inputs[:, None]
    sums = tl.full((HEIGHT, WIDTH), 0, tl.float32)
    for first in range(0, INPUTS, STEP):
        inside = (inputs + first < INPUTS) | (INPUTS % STEP == 0)
        x = tl.load(x_ptrs + first, mask=(lines < end)[:, None] & inside[None, :], other=0.0)
        weights = tl.load(weight_ptrs + first, mask=inside[:, None], other=0.0)
        sums = tl.dot(x, weights, sums, input_precision="ieee")
    if bias_ptr is not None:
        bias_ptr += expert * COLUMNS
    finish(sums, pairs, first_column, count, bias_ptr, added_ptr, None, y_ptr, COLUMNS, OUTPUTS, ACTIVATION)


@triton.jit(do_not_specialize=["count"])
def _combine(
    results_ptr: tl.tensor, weights_ptr: tl.tensor, residual_ptr: tl.tensor, y_ptr: tl.tensor, count: tl.tensor,
    OUTPUTS: tl.constexpr, TOP_K: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    rows, columns = at // OUTPUTS, at % OUTPUTS
    total = tl.full((BLOCK,), 0, tl.float32)
    for choice in tl.static_range(TOP_K):
        pairs = rows * TOP_K + choice
        results = tl.load(results_ptr + pairs * OUTPUTS + columns, mask=rows < count)
        total += results * tl.load(weights_ptr + pairs, mask=rows < count)
    if residual_ptr is not None:
        total += tl.load(residual_ptr + at, mask=rows < count)
    tl.store(y_ptr + at, total, mask=rows < count)


class _Grouped(Matrices):
    @property
    def _count(self) -> int:
        return len(self.weight) // self._columns

    @property
    def _tile(self) -> Tile:
        return _FLOAT_TILE if self.weight.dtype == torch.float32 else _HALF_TILE

    def _launch(
        self,
        x: torch.Tensor,
        y: torch.Tensor,
        routes: Routes | None,
        per_row: int,
        tiles: int,
        added: torch.Tensor | None = None,
    ) -> None:
        """y has a row for each pair, and they fill at most so many tiles."""
        tile, groups = self._tile, (None, None) if routes is None else (routes.pairs, routes.bounds)
        _multiply_pairs[(tiles * ceil_div(self._columns, tile.columns),)](
            dense(x, self.weight.dtype), self.weight, self._bias, added, y, *groups, len(y), per_row, self._count,
            self._inputs, self._columns, self._outputs, self._activation, tile.rows, tile.columns, tile.step,
            num_warps=tile.warps, num_stages=tile.stages, **UNFUSED,
        )  # fmt: skip


class PerHead(_Grouped):
    """A matrix for each head."""

    def __call__(self, x: torch.Tensor, /) -> torch.Tensor:
        rows, heads = len(x), self._count
        if x.shape != (rows, heads * self._inputs):
            raise ValueError("x does not match the weight")
        y = x.new_empty((rows * heads, self._outputs), dtype=torch.float32)
        self._launch(x, y, None, 1, heads * ceil_div(rows, self._tile.rows))
        return y.view(rows, heads * self._outputs)


class Experts(_Grouped):
    """A matrix for each expert."""

    def expand(self, x: torch.Tensor, routes: interface.Routes, added: torch.Tensor | None = None) -> torch.Tensor:
        dtype = result_dtype(self._activation, self.weight.dtype)
        return self._multiply(x, routes, added, routes.experts.shape[1], dtype)

    def combine(
        self,
        x: torch.Tensor,
        routes: interface.Routes,
        residual: torch.Tensor | None = None,
        added: torch.Tensor | None = None,
    ) -> torch.Tensor:
        count, top_k = routes.experts.shape
        if residual is not None and residual.shape != (count, self._outputs):
            raise ValueError("the residual does not match the weight")
        results = self._multiply(x, routes, added, 1, torch.float32)
        y, residual = results.new_empty((count, self._outputs)), None if residual is None else dense(residual)
        _combine[(ceil_div(y.numel(), _COMBINED_AT_ONCE),)](
            results, routes.weights, residual, y, count, self._outputs, top_k, _COMBINED_AT_ONCE, **UNFUSED
        )
        return y

    def _multiply(
        self, x: torch.Tensor, routes: interface.Routes, added: torch.Tensor | None, per_row: int, dtype: torch.dtype
    ) -> torch.Tensor:
        assert isinstance(routes, Routes)
        count, experts, height = len(routes.pairs), self._count, self._tile.rows
        if x.shape != (count // per_row, self._inputs) or len(routes.bounds) != experts + 1:
            raise ValueError("x or the routes do not match the weight")
        y = x.new_empty((count, self._outputs), dtype=dtype)
        self._launch(x, y, routes, per_row, most_tiles(count, experts, height), self._checked(added, count))
        return y
