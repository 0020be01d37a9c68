"""One row of logits as a distribution, for use inside a kernel. Nothing here sorts.

A token's `order` is an integer that rises as its value falls, and among equal values with its id. So top-k, top-p and
min-p each keep the tokens whose order is at most some `cut`.

One program has the whole row. Order of each sum: lane i adds tokens i, i + BLOCK, ...; then one tree over the lanes.
"""

import triton
import triton.language as tl

STAGES = tl.constexpr(3)  # a pass over a row loads its blocks ahead
_WAYS = tl.constexpr(8)  # the parts that one pass of a search cuts its range into
_QUARTER, _DOUBLING, _INFINITY = map(tl.constexpr, (0x3E800000, 0x00800000, 0x7F800000))  # as a float's bits


@triton.jit
def highest(row_ptr: tl.tensor, SIZE: tl.constexpr, BLOCK: tl.constexpr) -> tl.tuple:
    """The top logit, and the first token that has it. The logit is infinite if there is a NaN, or no token is left."""
    tops, firsts = tl.full((BLOCK,), -float("inf"), tl.float32), tl.full((BLOCK,), 0, tl.int32)
    for first in tl.range(0, SIZE, BLOCK, num_stages=STAGES):
        tokens = first + tl.arange(0, BLOCK)
        values = tl.load(row_ptr + tokens, mask=tokens < SIZE, other=-float("inf"))
        firsts = tl.where(values > tops, tokens, firsts)
        tops = tl.maximum(tops, tl.where(values < float("inf"), values, float("inf")))
    top = tl.max(tops, 0)
    return top, tl.min(tl.where(tops == top, firsts, SIZE), 0)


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
def _magnitude(values: tl.tensor) -> tl.tensor:
    """Floats of one sign are ordered like their bits."""
    return values.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def order(values: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    return _magnitude(values).to(tl.int64) << 32 | tokens


@triton.jit
def _weight(values: tl.tensor, BY_MASS: tl.constexpr) -> tl.tensor:
    return tl.exp(values) if BY_MASS else tl.full(values.shape, 1, tl.float32)


@triton.jit
def mass_up_to(
    cut: tl.tensor, row_ptr: tl.tensor, top: tl.tensor, temperature: tl.tensor, SIZE: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    masses = tl.full((BLOCK,), 0, tl.float32)
    for first in tl.range(0, SIZE, BLOCK, num_stages=STAGES):
        tokens = first + tl.arange(0, BLOCK)
        values = tempered(row_ptr, tokens, top, temperature, SIZE)
        masses += tl.where(order(values, tokens) <= cut, tl.exp(values), 0.0)
    return tl.sum(masses, 0)


@triton.jit
def find_cut(
    row_ptr: tl.tensor, top: tl.tensor, best: tl.tensor, temperature: tl.tensor, target: tl.tensor,
    BY_MASS: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The cut that keeps the fewest tokens, at least one, whose weights reach `target`."""
    cut = best.to(tl.int64)
    # The best token weighs 1. A temperature above 1 may round an earlier token's value to the same.
    if (target > 1) | (temperature > 1):
        target = tl.maximum(target, 1.0)
        # The cut's magnitude is from `low` to `high`. The tokens before `low` weigh `ahead`.
        low, high, ahead = tl.full((), 0, tl.int32), tl.full((), _INFINITY, tl.int32), tl.full((), 0, tl.float32)
        bounds, spare = _QUARTER + _DOUBLING * tl.arange(0, _WAYS), tl.full((), 1, tl.int1)
        while spare & (low < high):
            bounds = tl.where(tl.arange(0, _WAYS) < _WAYS - 1, tl.minimum(bounds, high), high)
            weights = _weights_up_to(bounds, row_ptr, top, temperature, BY_MASS, SIZE, BLOCK)
            enough = (weights >= target) | (bounds == high)
            low, high = tl.max(tl.where(enough, low, bounds + 1), 0), tl.min(tl.where(enough, bounds, high), 0)
            ahead = tl.max(tl.where(enough, ahead, weights), 0)
            # Unless the target is reached without the lightest token that there could be, all up to `high` are needed.
            lightest = _weight(-high.to(tl.float32, bitcast=True), BY_MASS)
            spare = tl.min(tl.where(enough, weights, float("inf")), 0) - lightest >= target
            bounds = low + ((high - low) // _WAYS + 1) * tl.arange(1, _WAYS + 1) - 1
        cut = high.to(tl.int64) << 32 | SIZE
        if spare:
            ties = tl.ceil(tl.div_rn(target - ahead, _weight(-high.to(tl.float32, bitcast=True), BY_MASS)))
            cut = _cut_among_ties(high, tl.minimum(ties, SIZE).to(tl.int32), row_ptr, top, temperature, SIZE, BLOCK)
    return cut


@triton.jit
def _weights_up_to(
    bounds: tl.tensor, row_ptr: tl.tensor, top: tl.tensor, temperature: tl.tensor,
    BY_MASS: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """For each bound, the weight of the tokens whose magnitude is at most that."""
    weights = tl.full((_WAYS, BLOCK), 0, tl.float32)
    for first in tl.range(0, SIZE, BLOCK, num_stages=STAGES):
        values = tempered(row_ptr, first + tl.arange(0, BLOCK)[None, :], top, temperature, SIZE)
        weights = tl.where(_magnitude(values) <= bounds[:, None], weights + _weight(values, BY_MASS), weights)
    return tl.sum(weights, 1)


@triton.jit
def _cut_among_ties(
    magnitude: tl.tensor, count: tl.tensor, row_ptr: tl.tensor, top: tl.tensor, temperature: tl.tensor,
    SIZE: tl.constexpr, BLOCK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The cut that keeps the first so many tokens of this magnitude."""
    last = tl.full((), 0, tl.int32)
    for first in range(0, SIZE, BLOCK):
        tokens = first + tl.arange(0, BLOCK)
        tied = (_magnitude(tempered(row_ptr, tokens, top, temperature, SIZE)) == magnitude).to(tl.int32)
        last = tl.max(tl.where((tied == 1) & (tl.cumsum(tied, 0) <= count), tokens, last), 0)
        count -= tl.sum(tied, 0)
    return magnitude.to(tl.int64) << 32 | last
