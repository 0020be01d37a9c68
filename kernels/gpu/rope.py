"""Rotary position embedding, and the store of keys and values that goes with it. Neither has a sum."""

import torch
import triton
import triton.language as tl

from samebit.base.integers import ceil_div
from samebit.kernels.gpu import UNFUSED
from samebit.kernels.interface import PAGE_SIZE

_PAGE_SIZE = tl.constexpr(PAGE_SIZE)
_ANGLES, _PAIRS = 256, 2048  # per program


@triton.jit(do_not_specialize=["count"])
def _rotations(
    positions_ptr: tl.tensor, frequencies_ptr: tl.tensor, y_ptr: tl.tensor, count: tl.tensor, scale: float,
    HALF: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    angles = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    rows, pairs = angles // HALF, angles % HALF
    positions = tl.load(positions_ptr + rows, mask=rows < count, other=0)
    # The angle is a float32 product, as it was in training.
    radians = (positions.to(tl.float32) * tl.load(frequencies_ptr + pairs)).to(tl.float64)
    tl.store(y_ptr + rows * 2 * HALF + pairs, tl.cos(radians).to(tl.float32) * scale, mask=rows < count)
    tl.store(y_ptr + rows * 2 * HALF + HALF + pairs, tl.sin(radians).to(tl.float32) * scale, mask=rows < count)


def rotations(positions: torch.Tensor, frequencies: torch.Tensor, scale: float) -> torch.Tensor:
    """For each position, the cosines and then the sines."""
    count, half = len(positions), len(frequencies)
    y = frequencies.new_empty((count, 2 * half))
    _rotations[(ceil_div(count * half, _ANGLES),)](positions, frequencies, y, count, scale, half, _ANGLES, **UNFUSED)
    return y


@triton.jit(do_not_specialize=["count"])
def _rotate_and_store(
    qkv_ptr: tl.tensor, rotations_ptr: tl.tensor, slots_ptr: tl.tensor,
    queries_ptr: tl.tensor, keys_ptr: tl.tensor, values_ptr: tl.tensor, count: tl.tensor,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, SIZE: tl.constexpr, FIRST: tl.constexpr, HALF: tl.constexpr,
    HEIGHT: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    """Each line of a tile is one query, or one key with its value: two runs of HALF dimensions, from FIRST on."""
    dtype: tl.constexpr = queries_ptr.dtype.element_ty
    lines = tl.program_id(0).to(tl.int64) * HEIGHT + tl.arange(0, HEIGHT)[:, None]
    rows, heads = lines // (HEADS + KV_HEADS), lines % (HEADS + KV_HEADS)
    pairs = tl.arange(0, WIDTH)[None, :]
    inside = (rows < count) & (pairs < HALF)
    sources = qkv_ptr + (rows * (HEADS + 2 * KV_HEADS) + heads) * SIZE + FIRST + pairs
    a, b = tl.load(sources, mask=inside, other=0.0), tl.load(sources + HALF, mask=inside, other=0.0)
    if rotations_ptr is not None:
        cosines = tl.load(rotations_ptr + rows * 2 * HALF + pairs, mask=inside, other=0.0)
        sines = tl.load(rotations_ptr + rows * 2 * HALF + HALF + pairs, mask=inside, other=0.0)
        a, b = a * cosines - b * sines, b * cosines + a * sines
    queries = queries_ptr + (rows * HEADS + heads) * SIZE + FIRST + pairs
    tl.store(queries, a.to(dtype), mask=inside & (heads < HEADS))
    tl.store(queries + HALF, b.to(dtype), mask=inside & (heads < HEADS))

    slots = tl.load(slots_ptr + rows, mask=rows < count, other=-1).to(tl.int64)
    kept = inside & (heads >= HEADS) & (slots >= 0)
    targets = (
        ((slots // _PAGE_SIZE * KV_HEADS + heads - HEADS) * _PAGE_SIZE + slots % _PAGE_SIZE) * SIZE + FIRST + pairs
    )
    _store(a, sources + KV_HEADS * SIZE, keys_ptr + targets, values_ptr + targets, kept)
    _store(b, sources + KV_HEADS * SIZE + HALF, keys_ptr + targets + HALF, values_ptr + targets + HALF, kept)


@triton.jit
def _store(keys: tl.tensor, sources: tl.tensor, key_ptrs: tl.tensor, value_ptrs: tl.tensor, kept: tl.tensor) -> None:
    """Earlier positions multiply a value by zero, so it must be finite. If it is not, its key carries the NaN."""
    dtype: tl.constexpr = key_ptrs.dtype.element_ty
    values = tl.load(sources, mask=kept, other=0.0).to(dtype).to(tl.float32)
    finite = tl.abs(values) < float("inf")
    tl.store(key_ptrs, tl.where(finite, keys, float("nan")).to(dtype), mask=kept)
    tl.store(value_ptrs, tl.where(finite, values, 0.0).to(dtype), mask=kept)


def rotate_and_store(
    qkv: torch.Tensor, rotations: torch.Tensor | None, slots: torch.Tensor, keys: torch.Tensor, values: torch.Tensor
) -> torch.Tensor:
    """Returns the queries. The pools are [pages, kv_heads, PAGE_SIZE, head_size], and a slot of -1 is not written."""
    count, (_, kv_heads, _, head_size) = len(qkv), keys.shape
    heads = qkv.shape[1] // head_size - 2 * kv_heads
    queries = keys.new_empty((count, heads * head_size))
    turned = 0 if rotations is None else rotations.shape[1]
    for first, half, angles in (0, turned // 2, rotations), (turned, (head_size - turned) // 2, None):
        if half:
            width = triton.next_power_of_2(half)
            _rotate_and_store[(ceil_div(count * (heads + kv_heads), _PAIRS // width),)](
                qkv, angles, slots, queries, keys, values, count, heads, kv_heads, head_size, first, half,
                _PAIRS // width, width, num_warps=8, **UNFUSED,
            )  # fmt: skip
    return queries
