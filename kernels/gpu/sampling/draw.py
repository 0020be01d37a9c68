"""Draws a token: bias, mask, penalties, temperature, min_p, top_k, top_p, and Gumbel-argmax on the CPU's noise."""

from typing import NamedTuple

import triton
import triton.language as tl

from samebit.kernels.gpu.sampling.distribution import STAGES, find_cut, highest, mass_up_to, order, tempered

_LARGEST = tl.constexpr(3.4028234663852886e38)


class DrawRecord(NamedTuple):
    """One draw, as the kernel reads it: a word for each field. A list is its tokens and then as many values."""

    row: int
    key_low: int
    key_high: int
    top_k: int
    mask: int  # where it begins; -1 for none
    bias: int
    bias_length: int
    history: int
    history_length: int
    reported: int  # whether to leave the distribution that it drew from in its row of `processed`
    temperature: float
    lowest: float  # the logarithm of min_p
    top_p: float
    repetition_penalty: float
    frequency_penalty: float
    presence_penalty: float


_RECORD = tl.constexpr(len(DrawRecord._fields))
_ROW, _KEY_LOW, _KEY_HIGH, _TOP_K, _MASK, _BIAS, _BIAS_LENGTH, _HISTORY, _HISTORY_LENGTH = map(tl.constexpr, range(9))
_REPORTED, _TEMPERATURE, _LOWEST, _TOP_P, _REPETITION, _FREQUENCY, _PRESENCE = map(tl.constexpr, range(9, 16))


@triton.jit
def load_float(ptr: tl.tensor) -> tl.tensor:
    return tl.load(ptr).to(tl.float32, bitcast=True)


@triton.jit
def _copy_masked(
    source_ptr: tl.tensor, row_ptr: tl.tensor, lists_ptr: tl.tensor, mask: tl.tensor,
    SIZE: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """A logit that is NaN or plus infinity becomes NaN, masked or not."""
    for first in range(0, SIZE, BLOCK):
        tokens = first + tl.arange(0, BLOCK)
        logits = tl.load(source_ptr + tokens, mask=tokens < SIZE, other=0.0)
        words = tl.load(lists_ptr + mask + tokens // 32, mask=(tokens < SIZE) & (mask >= 0), other=-1)
        masked = tl.where((words >> tokens % 32 & 1) == 1, logits, -float("inf"))
        tl.store(row_ptr + tokens, tl.where(logits < float("inf"), masked, float("nan")), mask=tokens < SIZE)


@triton.jit
def _listed(row_ptr: tl.tensor, list_ptr: tl.tensor, places: tl.tensor, length: tl.tensor) -> tl.tuple:
    """Where these entries' logits are, the logits, and the entries' values."""
    ptrs = row_ptr + tl.load(list_ptr + places, mask=places < length, other=0)
    values = tl.load(list_ptr + length + places, mask=places < length, other=0).to(tl.float32, bitcast=True)
    return ptrs, tl.load(ptrs, mask=places < length, other=0.0), values


@triton.jit
def _bias_and_penalise(row_ptr: tl.tensor, record: tl.tensor, lists_ptr: tl.tensor, BLOCK: tl.constexpr) -> None:
    length = tl.load(record + _BIAS_LENGTH)
    for first in range(0, length, BLOCK):
        places = first + tl.arange(0, BLOCK)
        ptrs, logits, bias = _listed(row_ptr, lists_ptr + tl.load(record + _BIAS), places, length)
        tl.store(ptrs, logits + bias, mask=places < length)
    tl.debug_barrier()
    length = tl.load(record + _HISTORY_LENGTH)
    for first in range(0, length, BLOCK):
        places = first + tl.arange(0, BLOCK)
        ptrs, logits, counts = _listed(row_ptr, lists_ptr + tl.load(record + _HISTORY), places, length)
        repetition = load_float(record + _REPETITION)
        lowered = tl.where(logits > 0, tl.div_rn(logits, repetition), logits * repetition)
        lowered -= tl.where(counts > 0, load_float(record + _FREQUENCY) * counts + load_float(record + _PRESENCE), 0.0)
        finite = tl.abs(logits) < float("inf")
        tl.store(ptrs, tl.minimum(tl.maximum(lowered, -_LARGEST), _LARGEST), mask=(places < length) & finite)


@triton.jit
def _truncation(
    row_ptr: tl.tensor, record: tl.tensor, top: tl.tensor, best: tl.tensor, SIZE: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    """The cut that min_p, top_k and top_p come to."""
    temperature, top_k, top_p = load_float(record + _TEMPERATURE), tl.load(record + _TOP_K), load_float(record + _TOP_P)
    cut = order(load_float(record + _LOWEST), SIZE)
    if (top_k > 0) & (top_k < SIZE):
        cut = tl.minimum(cut, find_cut(row_ptr, top, best, temperature, top_k.to(tl.float32), False, SIZE, BLOCK))
    if top_p < 1:
        mass = top_p * mass_up_to(cut, row_ptr, top, temperature, SIZE, BLOCK)
        cut = tl.minimum(cut, find_cut(row_ptr, top, best, temperature, mass, True, SIZE, BLOCK))
    return cut


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    """MurmurHash3's finaliser."""
    x = (x ^ (x >> 16)) * tl.full((), 0x85EBCA6B, tl.uint32)
    x = (x ^ (x >> 13)) * tl.full((), 0xC2B2AE35, tl.uint32)
    return x ^ (x >> 16)


@triton.jit
def _gumbel_argmax(
    row_ptr: tl.tensor, record: tl.tensor, top: tl.tensor, cut: tl.tensor, SIZE: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    key_low = tl.load(record + _KEY_LOW).to(tl.uint32, bitcast=True)
    key_high = tl.load(record + _KEY_HIGH).to(tl.uint32, bitcast=True)
    temperature = load_float(record + _TEMPERATURE)
    best, winners = tl.full((BLOCK,), -float("inf"), tl.float32), tl.full((BLOCK,), 0, tl.int32)
    for first in tl.range(0, SIZE, BLOCK, num_stages=STAGES):
        tokens = first + tl.arange(0, BLOCK)
        bits = _mix(_mix(tokens.to(tl.uint32) ^ key_low) + key_high)
        u, rest = (bits.to(tl.float32) + 0.5) * 2.0**-32, ((~bits).to(tl.float32) + 0.5) * 2.0**-32
        # Winners have a small u, for which 1 - u would lose most digits. So -ln(1 - u) comes from its series there.
        wait = tl.where(u < 1 / 32, u * (1 + u * (1 / 2 + u * (1 / 3 + u * (1 / 4)))), -tl.log(rest))
        noisy = _processed(row_ptr, tokens, top, temperature, cut, SIZE) - tl.log(wait)
        winners = tl.where(noisy > best, tokens, winners)
        best = tl.maximum(best, noisy)
    return tl.min(tl.where(best == tl.max(best, 0), winners, SIZE), 0)


@triton.jit
def _processed(
    row_ptr: tl.tensor, tokens: tl.tensor, top: tl.tensor, temperature: tl.tensor, cut: tl.tensor, SIZE: tl.constexpr
) -> tl.tensor:
    values = tempered(row_ptr, tokens, top, temperature, SIZE)
    return tl.where(order(values, tokens) <= cut, values, -float("inf"))


@triton.jit(do_not_specialize=["first_draw"])
def draw_tokens(
    logits_ptr: tl.tensor, processed_ptr: tl.tensor, records_ptr: tl.tensor, lists_ptr: tl.tensor,
    tokens_ptr: tl.tensor, first_draw: tl.tensor, SIZE: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """The token is -1 if there is none. A draw that edits its logits does so in its row of `processed`."""
    record = records_ptr + (first_draw + tl.program_id(0)) * _RECORD
    own_ptr = processed_ptr + tl.program_id(0).to(tl.int64) * SIZE
    row_ptr = logits_ptr + tl.load(record + _ROW).to(tl.int64) * SIZE
    mask = tl.load(record + _MASK)
    if (mask >= 0) | (tl.load(record + _BIAS_LENGTH) + tl.load(record + _HISTORY_LENGTH) > 0):
        # One thread reads what another wrote, so a barrier follows each pass that writes.
        _copy_masked(row_ptr, own_ptr, lists_ptr, mask, SIZE, BLOCK)
        tl.debug_barrier()
        _bias_and_penalise(own_ptr, record, lists_ptr, BLOCK)
        tl.debug_barrier()
        row_ptr = own_ptr
    top, token = highest(row_ptr, SIZE, BLOCK)
    if tl.abs(top) < float("inf"):
        cut = _truncation(row_ptr, record, top, token, SIZE, BLOCK)
        if cut != token:  # which would keep the best token alone
            token = _gumbel_argmax(row_ptr, record, top, cut, SIZE, BLOCK)
        if tl.load(record + _REPORTED):
            temperature = load_float(record + _TEMPERATURE)
            for first in range(0, SIZE, BLOCK):
                tokens = first + tl.arange(0, BLOCK)
                tl.store(own_ptr + tokens, _processed(row_ptr, tokens, top, temperature, cut, SIZE), mask=tokens < SIZE)
    else:
        token = -1
    tl.store(tokens_ptr + first_draw + tl.program_id(0), token)
