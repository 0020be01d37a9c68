"""One row of logits as a distribution, for use inside a kernel. Nothing here sorts. Equal values rank by lower id.

One program has the whole row. Order of each sum: lane i adds tokens i, i + BLOCK, ...; then one tree over the lanes.
"""

import triton
import triton.language as tl

LARGEST = tl.constexpr(3.4028234663852886e38)


@triton.jit
def highest(row_ptr: tl.tensor, SIZE: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    """Infinite if there is a NaN, or no token is left."""
    tops = tl.full((BLOCK,), -float("inf"), tl.float32)
    for first in range(0, SIZE, BLOCK):
        tokens = first + tl.arange(0, BLOCK)
        values = tl.load(row_ptr + tokens, mask=tokens < SIZE, other=-float("inf"))
        tops = tl.maximum(tops, tl.where(values < float("inf"), values, float("inf")))
    return tl.max(tops, 0)


@triton.jit
def tempered(
    row_ptr: tl.tensor, tokens: tl.tensor, top: tl.tensor, temperature: tl.tensor, SIZE: tl.constexpr
) -> tl.tensor:
    """At most 0. Subtracting first means that no temperature overflows."""
    values = tl.load(row_ptr + tokens, mask=tokens < SIZE, other=-float("inf")) - top
    if temperature != 1:
        values = tl.where(values == 0, 0.0, tl.div_rn(values, temperature))
    return values


@triton.jit
def weight_of(values: tl.tensor, BY_MASS: tl.constexpr) -> tl.tensor:
    return tl.exp(values) if BY_MASS else tl.full(values.shape, 1, tl.float32)


@triton.jit
def total_mass(row_ptr: tl.tensor, SIZE: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    """Of a row that is tempered already."""
    masses = tl.full((BLOCK,), 0, tl.float32)
    for first in range(0, SIZE, BLOCK):
        tokens = first + tl.arange(0, BLOCK)
        masses += tl.exp(tl.load(row_ptr + tokens, mask=tokens < SIZE, other=-float("inf")))
    return tl.sum(masses, 0)


@triton.jit
def find_cut(
    row_ptr: tl.tensor, top: tl.tensor, temperature: tl.tensor, target: tl.tensor,
    BY_MASS: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """For the fewest best tokens, at least one, whose weights reach `target`: their lowest value, and how many have it.

    It halves the range of values. Each bound then moves on to the nearest value that a token has, so a few passes do.
    """
    high = tl.full((), 0, tl.float32)
    low = tl.where(target > 1, -LARGEST, high)  # the best token weighs 1
    above = tl.full((), 0, tl.float32)  # the weight of the tokens above `high`
    while low < high:
        middle = low + (high - low) * 0.5
        middle = tl.where(middle < high, middle, low)
        weights = tl.full((BLOCK,), 0, tl.float32)
        next_up, next_down = tl.full((BLOCK,), 0, tl.float32), tl.full((BLOCK,), -LARGEST, tl.float32)
        for first in range(0, SIZE, BLOCK):
            values = tempered(row_ptr, first + tl.arange(0, BLOCK), top, temperature, SIZE)
            weights += tl.where(values > middle, weight_of(values, BY_MASS), 0.0)
            next_up = tl.minimum(next_up, tl.where(values > middle, values, 0.0))
            next_down = tl.maximum(next_down, tl.where(values > middle, -LARGEST, values))
        weight = tl.sum(weights, 0)
        low = tl.where(weight >= target, tl.min(next_up, 0), low)
        high = tl.where(weight >= target, high, tl.max(next_down, 0))
        above = tl.where(weight >= target, above, weight)
    ties = tl.ceil(tl.div_rn(target - above, weight_of(high, BY_MASS)))
    return high, tl.minimum(tl.maximum(ties, 1.0), SIZE).to(tl.int32)


@triton.jit
def make_the_cut(values: tl.tensor, cut: tl.tensor, ties: tl.tensor) -> tl.tuple:
    """For each block in turn: which tokens are kept, and how many more may have the cut's own value."""
    tied = tl.maximum(values, -LARGEST) == cut
    kept = values > cut
    count = tl.sum(tied.to(tl.int32), 0)
    if (count > 0) & (ties > 0):
        kept |= tied & (tl.cumsum(tied.to(tl.int32), 0) <= ties)
    return kept, ties - count
