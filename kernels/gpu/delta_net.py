"""The gated delta-net: a short convolution over all rows at once, and then the recurrence, a row at a time.

Order of each sum: the taps from the oldest, and a head's keys by the one tree that was compiled for its size. Prefill
and decode run the same loop, and a state is float32 in registers and in the pool alike, so a cut changes no bit.
The values of a head do not mix, so each few get a warp of their own, and one long prompt has the whole GPU.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from samebit.base.integers import ceil_div
from samebit.kernels import interface
from samebit.kernels.gpu import UNFUSED
from samebit.kernels.gpu.activation import activated
from samebit.kernels.gpu.batch import StateRow, batch_for
from samebit.kernels.gpu.card import Card
from samebit.kernels.gpu.transfer import dense, upload_contents, upload_places
from samebit.kernels.interface import Contents, DeltaShape

_STATE_ROW = tl.constexpr(len(StateRow._fields))
_CONVOLVED_AT_ONCE = 1024  # elements
_WARPS_STATE = 1024  # elements, so 32 registers of each thread
_KEYS_ACROSS = 32  # eight threads' worth. The others lie within a thread, where adding them takes no shuffle
_STAGES = 6  # rows on their way from memory, since a row's arithmetic takes less time than its loads
_PROGRAMS_PER_PROCESSOR = 128  # a few times what it runs at once


@triton.jit
def _softplus(x: tl.tensor) -> tl.tensor:
    """The last term gives back what was rounded away in adding one."""
    small = tl.exp(-tl.abs(x))
    more = 1 + small
    return tl.maximum(x, 0.0) + (tl.log(more) + (small - (more - 1)) / more)


@triton.jit(do_not_specialize=["count", "first_slot", "key_heads", "value_heads"])
def _convolve(
    x_ptr: tl.tensor, taps_ptr: tl.tensor, log_rates_ptr: tl.tensor, step_biases_ptr: tl.tensor,
    history_ptr: tl.tensor, rows_ptr: tl.tensor, vectors_ptr: tl.tensor, gates_ptr: tl.tensor,
    count: tl.tensor, first_slot: tl.tensor, key_heads: tl.tensor, value_heads: tl.tensor,
    KEY_SIZE: tl.constexpr, VALUE_SIZE: tl.constexpr, TAPS: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    """Each line is one query, key or value, and comes out padded to WIDTH. A value also has its beta and its decay.

    The numbers of heads are no constants, since a row's alignment could change the tree that adds up its squares.
    """
    channels = 2 * key_heads * KEY_SIZE + value_heads * VALUE_SIZE
    stride, vectors = channels + 2 * value_heads, 2 * key_heads + value_heads
    lines, columns = tl.program_id(0) * HEIGHT + tl.arange(0, HEIGHT)[:, None], tl.arange(0, WIDTH)[None, :]
    rows, vector = lines // vectors, lines % vectors
    head = vector - 2 * key_heads  # among the values
    channel = tl.where(head < 0, vector * KEY_SIZE, 2 * key_heads * KEY_SIZE + head * VALUE_SIZE) + columns
    inside = (rows < count) & (columns < tl.where(head < 0, KEY_SIZE, VALUE_SIZE))
    earlier = tl.load(rows_ptr + rows * _STATE_ROW, mask=rows < count, other=0)
    state = tl.load(rows_ptr + rows * _STATE_ROW + 1, mask=rows < count, other=-1)
    save = tl.load(rows_ptr + rows * _STATE_ROW + 2, mask=rows < count, other=-1)
    own = x_ptr + rows.to(tl.int64) * stride
    before = history_ptr + ((first_slot + state).to(tl.int64) * (TAPS - 1) + earlier) * channels
    after = history_ptr + (first_slot + save).to(tl.int64) * (TAPS - 1) * channels

    sums = tl.full((HEIGHT, WIDTH), 0, tl.float32)
    for tap in tl.static_range(TAPS):
        in_span = earlier >= TAPS - 1 - tap
        sources = tl.where(in_span, own + (tap + 1 - TAPS) * stride, before + tap * channels)
        inputs = tl.load(sources + channel, mask=inside & (in_span | (state >= 0)), other=0.0)
        sums += inputs * tl.load(taps_ptr + tap * channels + channel, mask=inside, other=0.0)
        if tap > 0:
            tl.store(after + (tap - 1) * channels + channel, inputs, mask=inside & (save >= 0))
    y = activated(sums, None, "silu")
    factors = tl.rsqrt(tl.sum(y * y, 1) + 1e-6)[:, None] * tl.where(vector < key_heads, KEY_SIZE**-0.5, 1.0)
    tl.store(vectors_ptr + lines.to(tl.int64) * WIDTH + columns, tl.where(head < 0, y * factors, y), mask=rows < count)

    gated = (rows < count) & (head >= 0)
    steps = tl.load(own + channels + value_heads + head, mask=gated) + tl.load(step_biases_ptr + head, mask=gated)
    gates = gates_ptr + 2 * (rows * value_heads + head)
    tl.store(gates, activated(tl.load(own + channels + head, mask=gated), None, "sigmoid"), mask=gated)
    tl.store(gates + 1, tl.exp(-tl.exp(tl.load(log_rates_ptr + head, mask=gated)) * _softplus(steps)), mask=gated)


@triton.jit
def _over_keys(products: tl.tensor) -> tl.tensor:
    return tl.sum(tl.sum(products, 0, keep_dims=True), 2, keep_dims=True)


@triton.jit(do_not_specialize=["first_slot", "key_heads", "value_heads"])
def _recur(
    vectors_ptr: tl.tensor, gates_ptr: tl.tensor, matrices_ptr: tl.tensor, y_ptr: tl.tensor,
    rows_ptr: tl.tensor, spans_ptr: tl.tensor, first_slot: tl.tensor, key_heads: tl.tensor, value_heads: tl.tensor,
    KEY_SIZE: tl.constexpr, VALUE_SIZE: tl.constexpr, WIDTH: tl.constexpr,
    DEPTH: tl.constexpr, HEIGHT: tl.constexpr, ACROSS: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    """A tile is HEIGHT values of one head's matrix, which the pool has as [values, keys]. Its keys are folded."""
    TILES: tl.constexpr = (VALUE_SIZE + HEIGHT - 1) // HEIGHT
    head = tl.program_id(0) // TILES
    key_head = head // (value_heads // key_heads)
    values = tl.program_id(0) % TILES * HEIGHT + tl.arange(0, HEIGHT)[None, :, None]
    keys = tl.arange(0, DEPTH)[:, None, None] * ACROSS + tl.arange(0, ACROSS)[None, None, :]
    matrix = matrices_ptr + head * (VALUE_SIZE * KEY_SIZE) + values * KEY_SIZE + keys
    inside = (values < VALUE_SIZE) & (keys < KEY_SIZE)
    slot_size = value_heads.to(tl.int64) * (VALUE_SIZE * KEY_SIZE)
    for span in range(tl.program_id(1), tl.load(spans_ptr), tl.num_programs(1)):
        first, end = tl.load(spans_ptr + 2 * span + 1), tl.load(spans_ptr + 2 * span + 2)
        slot = tl.load(rows_ptr + first * _STATE_ROW + 1)
        state = tl.load(matrix + (first_slot + slot) * slot_size, mask=inside & (slot >= 0), other=0.0)
        for row in tl.range(first, end, num_stages=STAGES):
            vectors = vectors_ptr + tl.cast(row, tl.int64) * (2 * key_heads + value_heads) * WIDTH
            query = tl.load(vectors + key_head * WIDTH + keys)
            key = tl.load(vectors + (key_heads + key_head) * WIDTH + keys)
            value = tl.load(vectors + (2 * key_heads + head) * WIDTH + values)
            place = row * value_heads + head
            beta, decay = tl.load(gates_ptr + 2 * place), tl.load(gates_ptr + 2 * place + 1)
            save = tl.load(rows_ptr + row * _STATE_ROW + 2)

            delta = beta * (value - decay * _over_keys(key * state))
            state = tl.fma(key, delta, state * decay)
            y = _over_keys(query * state)
            tl.store(y_ptr + place.to(tl.int64) * VALUE_SIZE + values, y, mask=values < VALUE_SIZE)
            if save >= 0:
                tl.store(matrix + (first_slot + save) * slot_size, state, mask=inside)


class DeltaNet:
    """The pool of states, and the delta-net over it. The pool may hold anything to begin with."""

    def __init__(self, layers: int, shape: DeltaShape, slots: int, device: torch.device, card: Card) -> None:
        if min(layers, slots, *shape) < 1 or shape.value_heads % shape.key_heads:
            raise ValueError("sizes must be positive, and heads must form whole groups")
        self._layers, self._shape, self.slots = range(layers), shape, slots
        sizes = shape.value_heads, shape.value_size, shape.key_size
        self._matrices = torch.empty((layers, slots, *sizes), dtype=torch.float32, device=device)
        self._history = self._matrices.new_empty((layers, slots, shape.taps - 1, shape.channels))
        keys, values = triton.next_power_of_2(shape.key_size), triton.next_power_of_2(shape.value_size)
        self._width = max(keys, values)
        across, height = min(keys, _KEYS_ACROSS), min(values, ceil_div(_WARPS_STATE, keys))
        self._tile = keys // across, height, across
        self._tiles = shape.value_heads * ceil_div(shape.value_size, height)
        self._spans_at_once = ceil_div(_PROGRAMS_PER_PROCESSOR * card.processors, self._tiles)

    def __call__(
        self,
        layer: int,
        x: torch.Tensor,
        batch: interface.Batch,
        convolution: torch.Tensor,
        log_rates: torch.Tensor,
        step_biases: torch.Tensor,
    ) -> torch.Tensor:
        batch, shape = batch_for(self, batch), self._shape
        rows, heads, inputs = batch.rows, shape.value_heads, batch.inputs
        if x.shape != (rows, shape.channels + 2 * heads):
            raise ValueError("x does not match")
        if convolution.shape != (shape.taps * shape.channels,):
            raise ValueError("the convolution does not match")
        if not log_rates.shape == step_biases.shape == (heads,):
            raise ValueError("the weights do not match the heads")
        x, weights = dense(x), map(dense, (convolution, log_rates, step_biases))
        vectors, gates = x.new_empty((rows * (2 * shape.key_heads + heads), self._width)), x.new_empty((rows, heads, 2))
        y, height = x.new_empty((rows, heads * shape.value_size)), ceil_div(_CONVOLVED_AT_ONCE, self._width)
        # A layer's own part of the pool might not be aligned, and would then get another binary.
        sizes = self._layers[layer] * self.slots, shape.key_heads, heads, shape.key_size, shape.value_size
        _convolve[(ceil_div(len(vectors), height),)](
            x, *weights, self._history, inputs.state_rows, vectors, gates, rows, *sizes, shape.taps,
            height, self._width, **UNFUSED,
        )  # fmt: skip
        # Programs take spans in turn, so a grid that was recorded for one batch does for any other.
        _recur[self._tiles, min(batch.spans, self._spans_at_once)](
            vectors, gates, self._matrices, y, inputs.state_rows, inputs.state_spans, *sizes, self._width,
            *self._tile, _STAGES, num_warps=1, **UNFUSED,
        )  # fmt: skip
        return y

    def read(self, places: Sequence[int], /) -> torch.Tensor:
        slots = upload_places(places, self.slots, self._matrices.device)
        matrices = self._matrices[:, slots].permute(1, 2, 0, 4, 3)
        history = self._history[:, slots][..., self._channels_by_head()].permute(1, 3, 0, 2, 4)
        return torch.cat([matrices.flatten(3), history.flatten(3)], 3).contiguous().flatten(1).view(torch.uint8)

    def write(self, places: Sequence[int], contents: Contents, /) -> None:
        slots, shape = upload_places(places, self.slots, self._matrices.device), self._shape
        sizes, channels = (len(places), shape.value_heads, len(self._layers)), self._channels_by_head()
        heads = upload_contents(contents, self._matrices, (*sizes, shape.head_bytes // 4))
        matrices, inputs = heads.tensor_split([shape.key_size * shape.value_size], 3)
        self._matrices[:, slots] = matrices.view(*sizes, shape.key_size, shape.value_size).permute(2, 0, 1, 4, 3)
        history = self._history[:, slots]
        history[..., channels] = inputs.view(*sizes, shape.taps - 1, channels.shape[1]).permute(2, 0, 3, 1, 4)
        self._history[:, slots] = history

    def _channels_by_head(self) -> torch.Tensor:
        """For each value head, the convolution's channels of its query, its key and its value."""
        shape = self._shape
        channels, keys = torch.arange(shape.channels, device=self._history.device), shape.key_heads * shape.key_size
        group = shape.value_heads // shape.key_heads
        shared = channels[: 2 * keys].view(2, shape.key_heads, -1).repeat_interleave(group, 1)
        return torch.cat([*shared, channels[2 * keys :].view(shape.value_heads, -1)], 1)
