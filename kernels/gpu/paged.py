"""What both kinds of attention share: a pool of pages, and the merging of segments, each one online softmax."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from samebit.kernels.gpu import UNFUSED
from samebit.kernels.gpu.batch import PARTS, Inputs, Job, Merge
from samebit.kernels.gpu.transfer import upload_contents, upload_places
from samebit.kernels.interface import PAGE_SIZE, Contents

_JOB, _MERGE = tl.constexpr(len(Job._fields)), tl.constexpr(len(Merge._fields))
LOG2_E = tl.constexpr(math.log2(math.e))
_UNSEEN = tl.constexpr(-1e30)  # the top score before there is one. It is finite, so that it cancels itself


class Tile(NamedTuple):
    """One program's queries, and the keys that it takes at a time."""

    lines: int
    keys: int
    warps: int
    stages: int  # reading the page table takes two, and with five the keys are loaded ahead


@triton.jit
def read_job(jobs_ptr: tl.tensor, number: tl.tensor) -> tl.tuple:
    """The fields of a Job."""
    job = jobs_ptr + number * _JOB
    row, tokens, position, table = tl.load(job), tl.load(job + 1), tl.load(job + 2), tl.load(job + 3)
    return row, tokens, position, table, tl.load(job + 4), tl.load(job + 5), tl.load(job + 6)


@triton.jit
def fresh(HEIGHT: tl.constexpr, WIDTH: tl.constexpr) -> tl.tuple:
    """For each line: its top score, and relative to that the total weight and the weighted sums of values."""
    zeros = tl.full((HEIGHT,), 0, tl.float32)
    return zeros + _UNSEEN, zeros, tl.full((HEIGHT, WIDTH), 0, tl.float32)


@triton.jit
def with_block(
    top: tl.tensor, weight: tl.tensor, sums: tl.tensor, scores: tl.tensor, scale: tl.tensor, values: tl.tensor
) -> tl.tuple:
    """One step of the online softmax, in base two."""
    new_top = tl.maximum(top, tl.max(scores, 1) * scale)
    shrink = tl.exp2(top - new_top)
    shares = tl.exp2(tl.fma(scores, scale, -new_top[:, None]))
    weight = weight * shrink + tl.sum(shares, 1)
    return new_top, weight, tl.dot(shares.to(values.dtype), values, sums * shrink[:, None], input_precision="ieee")


@triton.jit
def merged(
    top: tl.tensor, weight: tl.tensor, sums: tl.tensor,
    next_top: tl.tensor, next_weight: tl.tensor, next_sums: tl.tensor,
) -> tl.tuple:  # fmt: skip
    both = tl.maximum(top, next_top)
    earlier, later = tl.exp2(top - both), tl.exp2(next_top - both)
    return both, weight * earlier + next_weight * later, sums * earlier[:, None] + next_sums * later[:, None]


@triton.jit
def result(top: tl.tensor, weight: tl.tensor, sums: tl.tensor, sinks_ptr: tl.tensor, heads: tl.tensor) -> tl.tensor:
    if sinks_ptr is not None:  # if this overflows, the result is rightly zero
        weight += tl.exp2(tl.load(sinks_ptr + heads) * LOG2_E - top)
    return sums / weight[:, None]


@triton.jit
def _merge_parts(
    y_ptr: tl.tensor, counts_ptr: tl.tensor, merges_ptr: tl.tensor,
    part_sums_ptr: tl.tensor, part_scales_ptr: tl.tensor, sinks_ptr: tl.tensor,
    GROUP: tl.constexpr, KV_HEADS: tl.constexpr, SIZE: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    lines, columns = tl.arange(0, HEIGHT), tl.arange(0, WIDTH)[None, :]
    heads = tl.program_id(1) * GROUP + lines % GROUP
    inside = (lines < GROUP)[:, None] & (columns < SIZE)
    for number in range(tl.program_id(0), tl.load(counts_ptr + 1), tl.num_programs(0)):
        merge = merges_ptr + number * _MERGE
        top, weight, sums = fresh(HEIGHT, WIDTH)
        for part in tl.range(tl.load(merge + 1), tl.load(merge + 2), loop_unroll_factor=4):
            places = part * KV_HEADS * GROUP + heads
            part_top = tl.load(part_scales_ptr + 2 * places, mask=lines < GROUP, other=0.0)
            part_weight = tl.load(part_scales_ptr + 2 * places + 1, mask=lines < GROUP, other=0.0)
            part_sums = tl.load(part_sums_ptr + places[:, None] * SIZE + columns, mask=inside, other=0.0)
            top, weight, sums = merged(top, weight, sums, part_top, part_weight, part_sums)
        offsets = (tl.load(merge).to(tl.int64) * KV_HEADS * GROUP + heads)[:, None] * SIZE + columns
        tl.store(y_ptr + offsets, result(top, weight, sums, sinks_ptr, heads).to(y_ptr.dtype.element_ty), mask=inside)


@triton.jit(do_not_specialize=["source", "target", "pages"])
def _copy_page(
    pool_ptr: tl.tensor, source: tl.tensor, target: tl.tensor, pages: tl.tensor, SIZE: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    first_page = tl.program_id(0).to(tl.int64) * pages
    for first in range(0, SIZE, BLOCK):
        at = first + tl.arange(0, BLOCK)
        elements = tl.load(pool_ptr + (first_page + source) * SIZE + at, mask=at < SIZE)
        tl.store(pool_ptr + (first_page + target) * SIZE + at, elements, mask=at < SIZE)


class Paged:
    """A pool of pages, and room for the sums of segments that were spread over programs."""

    def __init__(self, pool: torch.Tensor, heads: int, value_size: int) -> None:
        """`pool` is [layers, kinds, pages, ...], and may hold anything to begin with."""
        self._pool, self.pages = pool, pool.shape[2]
        self._part_sums = pool.new_empty((PARTS, heads, value_size), dtype=torch.float32)
        self._part_scales = pool.new_empty((PARTS, heads, 2), dtype=torch.float32)

    def copy_page(self, source: int, target: int, /) -> None:
        """torch would cut a copy across so large a pool into dozens of launches."""
        if not (0 <= source < self.pages and 0 <= target < self.pages):
            raise ValueError("a page is outside the pool")
        layers, kinds, _, *page = self._pool.shape
        _copy_page[(layers * kinds,)](self._pool, source, target, self.pages, math.prod(page), 4096, **UNFUSED)

    def read(self, places: Sequence[int], /) -> torch.Tensor:
        pages = self._by_page()[upload_places(places, self.pages, self._pool.device)]
        return pages.contiguous().flatten(1).view(torch.uint8)

    def write(self, places: Sequence[int], contents: Contents, /) -> None:
        pool, pages = self._by_page(), upload_places(places, self.pages, self._pool.device)
        pool[pages] = upload_contents(contents, pool, (len(places), *pool.shape[1:]))

    def _by_page(self) -> torch.Tensor:
        """The pool, seen as [pages, heads, layers, kinds, PAGE_SIZE, size]. Latents count as one head."""
        layers, kinds, *_, size = self._pool.shape
        return self._pool.view(layers, kinds, self.pages, -1, PAGE_SIZE, size).permute(2, 3, 0, 1, 4, 5)

    def _merge(self, y: torch.Tensor, inputs: Inputs, sinks: torch.Tensor | None, group: int, programs: int) -> None:
        """Writes the rows that were spread. Each `group` of heads gets so many `programs`."""
        _, heads, size = self._part_sums.shape
        _merge_parts[programs, heads // group](
            y, inputs.counts, inputs.merges, self._part_sums, self._part_scales, sinks, group, heads // group, size,
            triton.next_power_of_2(group), dot_width(size), **UNFUSED,
        )  # fmt: skip


def dot_width(size: int) -> int:
    """Of a tile that holds so many dimensions and can be multiplied."""
    return max(16, int(triton.next_power_of_2(size)))
