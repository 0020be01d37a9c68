"""The low-rank terms that adapters add to one layer, in two launches for all slots: shrink, and then expand.

Order of each sum: shrinking cuts the inputs into segments by their number alone, as a Linear does, and the segments are
added in order, by one program or as expanding reads them. That is rounded to the dtype. Expanding adds up the rank in
order, from zero, and multiplies by the scale. Both stop at the factors' own rank, and read nothing beyond it.

A line is a row, one head of a row, or a pair of a row and an expert. A tile's lines have one matrix. They also have one
slot, unless they are pairs, which routing has grouped by expert alone. A program takes its tile's slots in turn.
"""

import itertools
import math
from collections.abc import Sequence

import numpy as np
import torch
import triton
import triton.language as tl

from samebit.base.integers import ceil_div
from samebit.kernels import interface
from samebit.kernels.gpu import UNFUSED
from samebit.kernels.gpu.adapter_rows import TILE_ROWS, AdapterRows
from samebit.kernels.gpu.routing import Routes, find_tile, most_tiles
from samebit.kernels.gpu.transfer import dense, upload
from samebit.kernels.interface import Factors, LowRankShape

_HEIGHT = tl.constexpr(TILE_ROWS)
_SHRUNK_AT_ONCE, _EXPANDED_AT_ONCE = tl.constexpr(32), tl.constexpr(16)  # of the rank
_WIDTH = tl.constexpr(128)  # outputs of a tile
_HALF_STEP, _FLOAT_STEP = 128, 32  # inputs per multiplication
_SHORTEST_SEGMENT, _MOST_SEGMENTS = 512, 8  # the first is in inputs
_MOST_SPREAD_TILES = 64  # half of a large GPU


@triton.jit
def _tile(
    rows_ptr: tl.tensor, pairs_ptr: tl.tensor, bounds_ptr: tl.tensor,
    MATRICES: tl.constexpr, LINES_OF_A_ROW: tl.constexpr, SLOTS: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """This program's matrix, its lines and their slots. Where the tile has no line, the slot is SLOTS."""
    if pairs_ptr is None:
        tile, matrix = tl.program_id(0) // MATRICES, tl.program_id(0) % MATRICES
        places = tl.load(rows_ptr + 3 * tile + 2) + tl.arange(0, _HEIGHT)
        inside = places < tl.load(rows_ptr + 3 * tile + 5)
        lines = tl.load(rows_ptr + 3 * places + 1, mask=inside, other=0) * MATRICES + matrix
    else:
        matrix, start, end = find_tile(tl.program_id(0), bounds_ptr, MATRICES, _HEIGHT)
        places = start + tl.arange(0, _HEIGHT)
        inside = places < end
        lines = tl.load(pairs_ptr + places, mask=inside, other=0)
    slots = tl.load(rows_ptr + 3 * (lines // LINES_OF_A_ROW), mask=inside, other=SLOTS)
    return matrix, lines.to(tl.int64), slots


@triton.jit
def _next_slot(slots: tl.tensor, last: tl.tensor, SLOTS: tl.constexpr) -> tl.tensor:
    return tl.min(tl.where(slots > last, slots, SLOTS), 0)


@triton.jit(do_not_specialize=["count"])
def _shrink(
    x_ptr: tl.tensor, down_ptr: tl.tensor, sizes_ptr: tl.tensor, thin_ptr: tl.tensor,
    rows_ptr: tl.tensor, pairs_ptr: tl.tensor, bounds_ptr: tl.tensor, count: tl.tensor,
    MATRICES: tl.constexpr, LINES_OF_A_ROW: tl.constexpr, SLOTS: tl.constexpr, PARTS: tl.constexpr,
    MAX_RANK: tl.constexpr, BLOCKS: tl.constexpr, INPUTS: tl.constexpr,
    LINES_OF_AN_X: tl.constexpr, STEP: tl.constexpr, SEGMENT: tl.constexpr, SPREAD: tl.constexpr,
) -> None:  # fmt: skip
    """`thin` is [segments, count, PARTS, BLOCKS * _SHRUNK_AT_ONCE]. Unless SPREAD, it has one segment: their sum."""
    STEPS: tl.constexpr = (INPUTS + STEP - 1) // STEP
    matrix, lines, slots = _tile(rows_ptr, pairs_ptr, bounds_ptr, MATRICES, LINES_OF_A_ROW, SLOTS)
    part, first_rank = tl.program_id(1) // BLOCKS, tl.program_id(1) % BLOCKS * _SHRUNK_AT_ONCE
    ranks = first_rank + tl.arange(0, _SHRUNK_AT_ONCE)
    inputs = tl.program_id(2) * SEGMENT * STEP + tl.arange(0, STEP)
    x_ptrs = x_ptr + (lines // LINES_OF_AN_X)[:, None] * INPUTS + inputs[None, :]
    thin_ptrs = thin_ptr + (((tl.program_id(2) * count + lines) * PARTS + part) * BLOCKS * _SHRUNK_AT_ONCE)[:, None]

    slot = _next_slot(slots, -1, SLOTS)
    while slot < SLOTS:
        own, factors = (slots == slot)[:, None], ((slot * MATRICES + matrix) * PARTS + part).to(tl.int64)
        rank = tl.load(sizes_ptr + 2 * factors).to(tl.int32)
        if first_rank < rank:
            down_ptrs = down_ptr + (factors * MAX_RANK + ranks)[None, :] * INPUTS + inputs[:, None]
            total = tl.full((_HEIGHT, _SHRUNK_AT_ONCE), 0, tl.float32)
            for first in range(0, SEGMENT if SPREAD else STEPS, SEGMENT):
                sums = tl.full((_HEIGHT, _SHRUNK_AT_ONCE), 0, tl.float32)
                for step in range(first, first + SEGMENT):
                    inside = (inputs + step * STEP < INPUTS) | (INPUTS % (SEGMENT * STEP) == 0)
                    x = tl.load(x_ptrs + step * STEP, mask=own & inside[None, :], other=0.0)
                    down = tl.load(down_ptrs + step * STEP, mask=inside[:, None] & (ranks < rank)[None, :], other=0.0)
                    sums = tl.dot(x, down, sums, input_precision="ieee")
                total += sums
            tl.store(thin_ptrs + ranks[None, :], tl.where((ranks < rank)[None, :], total, 0.0), mask=own)
        slot = _next_slot(slots, slot, SLOTS)


@triton.jit(do_not_specialize=["count"])
def _expand(
    thin_ptr: tl.tensor, ids_ptr: tl.tensor, down_ptr: tl.tensor, up_ptr: tl.tensor, sizes_ptr: tl.tensor,
    columns_ptr: tl.tensor, y_ptr: tl.tensor,
    rows_ptr: tl.tensor, pairs_ptr: tl.tensor, bounds_ptr: tl.tensor, count: tl.tensor,
    MATRICES: tl.constexpr, LINES_OF_A_ROW: tl.constexpr, SLOTS: tl.constexpr, PARTS: tl.constexpr,
    MAX_RANK: tl.constexpr, BLOCKS: tl.constexpr, INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr, UNIT: tl.constexpr, SEGMENTS: tl.constexpr,
) -> None:  # fmt: skip
    """With ids, columns of `down` stand in for `thin`. A tile's bounds are in UNITs, so that they are seen to align."""
    matrix, lines, slots = _tile(rows_ptr, pairs_ptr, bounds_ptr, MATRICES, LINES_OF_A_ROW, SLOTS)
    columns_ptr += 3 * tl.program_id(1)
    part, columns = tl.load(columns_ptr), tl.load(columns_ptr + 1) * UNIT + tl.arange(0, _WIDTH)[None, :]
    inside = columns < tl.load(columns_ptr + 2) * UNIT

    slot = _next_slot(slots, -2, SLOTS)
    while slot < SLOTS:
        own, own_matrix = (slots == slot)[:, None], (slot * MATRICES + matrix).to(tl.int64)
        factors = own_matrix * PARTS + part
        rank = tl.load(sizes_ptr + 2 * factors, mask=slot >= 0, other=0.0).to(tl.int32)
        # Without factors the sums stay 0.0, and the product is -0.0.
        scale = tl.where(rank > 0, tl.load(sizes_ptr + 2 * factors + 1, mask=slot >= 0, other=0.0), -1.0)
        sums = tl.full((_HEIGHT, _WIDTH), 0, tl.float32)
        for first in range(0, rank, _EXPANDED_AT_ONCE):
            ranks = first + tl.arange(0, _EXPANDED_AT_ONCE)
            if ids_ptr is None:
                total = tl.full((_HEIGHT, _EXPANDED_AT_ONCE), 0, tl.float32)
                for segment in tl.range(SEGMENTS, loop_unroll_factor=4):  # eight at once spill on sm_100
                    starts = ((segment * count + lines) * PARTS + part) * BLOCKS * _SHRUNK_AT_ONCE
                    total += tl.load(thin_ptr + starts[:, None] + ranks[None, :], mask=own, other=0.0)
                thin = total.to(up_ptr.dtype.element_ty)
            else:
                places = (factors * MAX_RANK + ranks)[None, :] * INPUTS + tl.load(ids_ptr + lines)[:, None]
                thin = tl.load(down_ptr + places, mask=own & (ranks < rank)[None, :], other=0.0)
            up_ptrs = up_ptr + (own_matrix * MAX_RANK + ranks)[:, None] * OUTPUTS + columns
            up = tl.load(up_ptrs, mask=(ranks < rank)[:, None] & inside, other=0.0)
            sums = tl.dot(thin, up, sums, input_precision="ieee")
        tl.store(y_ptr + lines[:, None] * OUTPUTS + columns, sums * scale, mask=own & inside)
        slot = _next_slot(slots, slot, SLOTS)


class LowRank:
    """One layer's factors for each slot. Their memory is set aside for the highest rank, and stays in place."""

    def __init__(
        self, shape: LowRankShape, slots: int, max_rank: int, device: torch.device, dtype: torch.dtype
    ) -> None:
        self._shape, self._slots, self._max_rank, self._outputs = shape, slots, max_rank, sum(shape.parts)
        self._runs = [slice(*ends) for ends in itertools.pairwise([0, *itertools.accumulate(shape.parts)])]
        each = slots, shape.count, len(shape.parts)
        self._down = torch.empty((*each, max_rank, shape.inputs), dtype=dtype, device=device)
        self._up = self._down.new_empty((slots, shape.count, max_rank, self._outputs))  # transposed
        self._sizes = self._down.new_zeros((*each, 2), dtype=torch.float32)  # the rank and the scale

        self._unit = unit = math.gcd(16, *shape.parts)
        tiles = [
            (part, first // unit, run.stop // unit)
            for part, run in enumerate(self._runs)
            for first in range(run.start, run.stop, _WIDTH.value)
        ]
        self._columns = upload(np.array(tiles, np.int32), device, torch.int32, copy=False)
        self._step = _FLOAT_STEP if dtype == torch.float32 else _HALF_STEP
        steps = ceil_div(shape.inputs, self._step)
        self._segment = ceil_div(steps, max(1, min(shape.inputs // _SHORTEST_SEGMENT, _MOST_SEGMENTS)))
        self._segments = ceil_div(steps, self._segment)

    def load(self, slot: int, factors: Sequence[Factors | None]) -> None:
        """It only queues copies, so passes that were queued before still see what the slot had."""
        self._check(slot, factors)
        parts, device = self._shape.parts, self._down.device
        given = {divmod(at, len(parts)): one for at, one in enumerate(factors) if one and parts[at % len(parts)]}
        highest = max((len(one.down) for one in given.values()), default=0)
        down, up = targets = self._down[slot, :, :, :highest], self._up[slot, :, :highest]
        # A server's are gathered on the host, so that hundreds of experts take two copies.
        if staged := any(isinstance(one.down, np.ndarray) for one in given.values()):
            down, up = (torch.empty(own.shape, dtype=own.dtype, pin_memory=own.is_cuda) for own in targets)
        sizes = np.zeros(self._sizes.shape[1:], np.float32)
        for (matrix, part), one in given.items():
            rank = len(one.down)
            down[matrix, part, :rank] = upload(one.down, down.device, down.dtype, copy=False)
            up[matrix, :rank, self._runs[part]] = upload(one.up, up.device, up.dtype, copy=False).T
            sizes[matrix, part] = rank, one.scale
        if staged:
            for target, source in zip(targets, (down, up), strict=True):
                target.copy_(source.to(device, non_blocking=True))
        self._sizes[slot] = upload(sizes, device, torch.float32, copy=False)

    def __call__(self, x: torch.Tensor, rows: AdapterRows, routes: interface.Routes | None = None) -> torch.Tensor:
        """Never None, since a recorded pass has to serve the adapters that are loaded later."""
        assert routes is None or isinstance(routes, Routes)
        shape, of_a_row = self._shape, self._shape.count if routes is None else routes.experts.shape[1]
        self._check_inputs(x, rows, routes)
        count, parts, blocks = rows.rows * of_a_row, len(shape.parts), ceil_div(self._max_rank, _SHRUNK_AT_ONCE.value)
        if routes is None:
            tiles = shape.count * most_tiles(rows.rows, self._slots + 1, TILE_ROWS)
        else:
            tiles = most_tiles(count, shape.count, TILE_ROWS)
        groups = (None, None) if routes is None else (routes.pairs, routes.bounds)
        layout = rows.words(), *groups, count, shape.count, of_a_row, self._slots, parts, self._max_rank, blocks

        spread = self._segments > 1 and ceil_div(count, TILE_ROWS) * parts <= _MOST_SPREAD_TILES
        ids, thin, segments = None, None, 1
        if shape.kind == "embedding":
            ids = dense(x, torch.int32)
        else:
            segments = self._segments if spread else 1
            thin = x.new_empty((segments, count, parts, blocks * _SHRUNK_AT_ONCE.value), dtype=torch.float32)
            of_an_x = of_a_row if routes is not None and len(x) == rows.rows else 1
            _shrink[tiles, parts * blocks, segments](
                dense(x, self._down.dtype), self._down, self._sizes, thin, *layout, shape.inputs,
                of_an_x, self._step, self._segment, spread, num_stages=4, **UNFUSED,
            )  # fmt: skip
        size = (rows.rows, shape.count * self._outputs) if routes is None else (count, self._outputs)
        y = x.new_empty(size, dtype=torch.float32)
        _expand[tiles, len(self._columns)](
            thin, ids, self._down, self._up, self._sizes, self._columns, y, *layout, shape.inputs,
            self._outputs, self._unit, segments, num_warps=8, num_stages=1, **UNFUSED,
        )  # fmt: skip
        return y

    def _check(self, slot: int, factors: Sequence[Factors | None]) -> None:
        shape = self._shape
        if not 0 <= slot < self._slots:
            raise ValueError("no such slot")
        if len(factors) != shape.count * len(shape.parts):
            raise ValueError("the factors do not match the layer's parts")
        for one, outputs in zip(factors, shape.parts * shape.count, strict=True):
            if one and (one.down.shape[1:], one.up.shape) != ((shape.inputs,), (outputs, len(one.down))):
                raise ValueError("the factors do not fit the layer")
            if one and len(one.down) > self._max_rank:
                raise ValueError(f"the factors have rank {len(one.down)}, and a slot has room for {self._max_rank}")

    def _check_inputs(self, x: torch.Tensor, rows: AdapterRows, routes: Routes | None) -> None:
        shape = self._shape
        if rows.highest >= self._slots:
            raise ValueError("no such slot")
        if (routes is not None) != (shape.kind == "experts"):
            raise ValueError("experts take routes, and no other layer does")
        if routes is None:
            fits = x.shape == ((rows.rows,) if shape.kind == "embedding" else (rows.rows, shape.count * shape.inputs))
        else:
            fits = x.shape in ((rows.rows, shape.inputs), (len(routes.pairs), shape.inputs))
            fits &= (len(routes.experts), len(routes.bounds)) == (rows.rows, shape.count + 1)
        if not fits:
            raise ValueError("x does not match the layer, its rows or its routes")
