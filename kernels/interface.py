"""What a back end provides. Models and the runner are written against this alone.

The rule for every kernel: an output's bits depend on its own row's inputs and absolute position, and never on the
other rows, the thread count, where a prompt was cut into chunks, or which other heads and outputs its rank has.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol, TypeAlias

import msgspec

from samebit.base.generation import GenerationParams, TokenResult

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

ARITHMETIC = 1
"""The number of docs/arithmetic.md. Once released, a change to any bit of a CPU's results needs a new one."""

PAGE_SIZE = 16
"""Tokens per page of keys and values."""

NO_ADAPTER = -1
"""In place of a slot."""

Array = Any
"""A back end's own array type. Callers may add two, and pick rows by a slice or by another. All else is a kernel."""

Weights: TypeAlias = "NDArray[Any]"
"""In host memory: float64, float32, float16, or ml_dtypes' bfloat16."""

Contents: TypeAlias = "NDArray[np.uint8]"
"""In host memory: a row of bytes for each of some pages or slots, laid out as `Stored` says."""

PerToken: TypeAlias = "tuple[NDArray[np.int32], NDArray[np.float32]]"
"""Some token ids, each at most once, and a value for each."""

TokenResults = list[TokenResult | None]
"""None stands for a row with NaN in it, or with no token left to draw."""

ELEMENT_BYTES = {"bfloat16": 2, "float16": 2, "float32": 4}

Activation = Literal["none", "gelu", "exact_gelu", "sigmoid", "silu", "gated_silu", "gated_gelu", "gated_clamped_silu"]
"""`gelu` is the tanh form. A gated one takes the gate's columns and then as many others, and gives half as many.

`gated_clamped_silu` is g * sigmoid(1.702 * g) * (u + 1), where g is at most 7 and u is within 7 of zero.
"""


class Span(msgspec.Struct, gc=False):
    """Consecutive tokens of one sequence, from position `start`."""

    tokens: Sequence[int]
    start: int
    pages: Sequence[int]
    stored: int = 0  # positions below this are already in `pages`, which others may share, and are not written again
    drawn: int | None = None  # the first token only stands in for the result of this draw, which is not known yet
    window_pages: Sequence[int] = ()  # like `pages`, for a sliding pool. Behind the window, any page will do
    state: int | None = None  # the slot of the recurrent state before `start`. None is zeros, as before position 0
    saves: Sequence[tuple[int, int]] = ()  # (position, slot), rising, in (start, end]: the states before those are kept
    adapter: int = NO_ADAPTER  # its slot


class Score(msgspec.Struct):
    """A query for the logprob of `token` under one row of logits."""

    row: int
    token: int
    alternatives: int
    temperature: float = 1.0
    listed: tuple[int, ...] = ()
    entropy: bool = False
    support: NDArray[np.int32] | None = None  # all other tokens are masked


class Draw(msgspec.Struct, gc=False):
    """Asks for a token from one row of logits. The result is a pure function of that row and these fields.

    The steps, in order: bias, mask, penalties, temperature, min_p, top_k, top_p.
    """

    row: int
    params: GenerationParams
    seed: int
    context_hash: int
    bias: PerToken | None = None
    history: PerToken | None = None  # the tokens to penalise, and how often each was generated
    allowed: NDArray[np.uint8] | None = None  # the mask: one bit per token id, lowest first


class Routing(msgspec.Struct, frozen=True):
    """How a router's logits choose a token's experts. Of two that tie, the lower expert or group is chosen."""

    top_k: int
    scores: Literal["softmax", "sigmoid"] = "softmax"
    normalised: bool = True  # the chosen scores are divided by their sum
    scale: float = 1.0
    groups: int = 1  # of consecutive experts. A group counts for the sum of its two best
    top_groups: int = 1  # only these may be chosen from


class DeltaShape(NamedTuple):
    """The sizes of a gated delta-net. Consecutive value heads share a key head."""

    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    taps: int  # of the convolution, which sees so many positions

    @property
    def channels(self) -> int:
        """Of the convolution: the queries, the keys and the values."""
        return 2 * self.key_heads * self.key_size + self.value_heads * self.value_size

    @property
    def state_bytes(self) -> int:
        """Of one sequence in one layer: each head's matrix and the convolution's last inputs, all in float32."""
        return 4 * (self.value_heads * self.key_size * self.value_size + (self.taps - 1) * self.channels)

    @property
    def head_bytes(self) -> int:
        """Of one value head in one layer of a slot's contents. Each repeats its key head's inputs."""
        return 4 * (self.key_size * self.value_size + (self.taps - 1) * (2 * self.key_size + self.value_size))


class Factors(NamedTuple):
    """An adapter's change to one matrix, which is scale * up @ down and is never formed. PEFT calls them A and B."""

    down: Weights  # [rank, inputs]
    up: Weights  # [outputs, rank]
    scale: float


class LowRankShape(msgspec.Struct, frozen=True):
    """A layer, as adapters see it."""

    kind: Literal["linear", "per_head", "experts", "embedding"]
    inputs: int  # of one matrix. For an embedding, the number of ids
    parts: tuple[int, ...]  # how many of a matrix's outputs each projection that is fused into it has. That may be 0
    count: int = 1  # of matrices: the heads, or the experts


AdapterRows = Any
"""A back end's own record of each row's adapter slot."""


class Routes(Protocol):
    """Each row's experts. A back end may also keep the rows grouped by expert in it."""

    @property
    def experts(self) -> Array:
        """[rows, top_k] in int32, rising. They are distinct and in range, even for logits that are NaN."""

    @property
    def weights(self) -> Array:
        """[rows, top_k] in float32."""


class QueryResults(Protocol):
    """The results of some scores and draws. The device may still be working on them."""

    @property
    def tokens(self) -> Array:
        """Of the draws. Even one that failed has a valid id here."""

    def wait(self) -> tuple[TokenResults, TokenResults]: ...


class Batch(Protocol):
    """The rows of one step: the spans' tokens, one after the other."""

    @property
    def tokens(self) -> Array: ...

    @property
    def positions(self) -> Array: ...

    @property
    def wanted(self) -> Array:
        """The rows whose logits will be asked for."""

    @property
    def adapters(self) -> AdapterRows | None:
        """None unless the batch was made `adapted`."""

    def fill(self, results: list[QueryResults]) -> None:
        """Gives each span with `drawn` its token, without waiting for it. Draws count on through the list."""


class Linear(Protocol):
    """A packed weight matrix, with its bias and activation."""

    def __call__(self, x: Array, residual: Array | None = None, added: Array | None = None) -> Array:
        """activation((x @ weight.T + bias) + added) + residual, for x of [rows, inputs].

        `added` is float32, and has a column for each row of the weight.
        """

    def look_up(self, ids: Array) -> Array:
        """Rows of the weight, as an embedding."""


class Experts(Protocol):
    """A packed matrix for each expert, with biases and an activation. A pair's bits depend on no other pair.

    What is `added` has a row for each pair, and is as for a Linear.
    """

    def expand(self, x: Array, routes: Routes, added: Array | None = None) -> Array:
        """[rows * top_k, outputs]: each row through each of its experts, in the order of `routes.experts`."""

    def combine(self, x: Array, routes: Routes, residual: Array | None = None, added: Array | None = None) -> Array:
        """[rows, outputs], for x of [rows * top_k, inputs]: a row's weighted results in rising order, plus residual."""


class PerHead(Protocol):
    """A packed matrix for each head. Together they are a block-diagonal one."""

    def __call__(self, x: Array, /) -> Array:
        """[rows, heads * outputs] in float32, for x of [rows, heads * inputs]."""


class LowRank(Protocol):
    """One layer's factors for each slot of adapters. A row's bits depend on neither its slot nor the highest rank."""

    def load(self, slot: int, factors: Sequence[Factors | None]) -> None:
        """In place of what the slot had: matrix by matrix, and part by part. They are rounded as a weight is."""

    def __call__(self, x: Array, rows: AdapterRows, routes: Routes | None = None) -> Array | None:
        """scale * ((x @ down.T) @ up.T) in float32, in the shape of the layer's sums, for the x that the layer gets.

        Where there are no factors it is -0.0, which changes no bit of a sum. If that is everywhere, it may be None.
        An embedding's x is the ids. Experts take their `routes`, and an x with a row for each row or for each pair.
        """


class Vector(Protocol):
    """Some float32 weights on the device."""

    def __call__(self) -> Array: ...


class Norm(Protocol):
    """An RMSNorm or a LayerNorm, with its weights."""

    def __call__(self, x: Array, /) -> Array: ...


class Stored(Protocol):
    """A pool whose pages or slots can be read and written whole, in a layout that is the same on every back end.

    Each kind of pool gives that layout. The heads are outermost in it, so a rank's part is one run of the bytes.
    """

    def read(self, places: Sequence[int], /) -> Array:
        """[places, bytes] in uint8. It is a copy."""

    def write(self, places: Sequence[int], contents: Contents, /) -> None:
        """The contents start at a multiple of four bytes."""


class Attention(Stored, Protocol):
    """Causal attention for some layers of one shape, together with the pool of pages for their keys and values.

    A page's contents are [kv_heads, layers, 2, PAGE_SIZE, head_size] in the model's dtype, keys before values.
    """

    def __call__(
        self,
        layer: int,
        qkv: Array,
        batch: Batch,
        scale: float,
        rotations: Array | None = None,
        window: int | None = None,
        soft_cap: float | None = None,
        sinks: Array | None = None,
    ) -> Array:
        """Rotates, stores and attends. Consumes qkv, which is [rows, (heads + 2 * kv_heads) * head_size].

        Rotations that are narrower than a head turn its first dimensions. With a `window`, a token sees only so many
        positions, its own included. `soft_cap` bounds the scores by tanh. A head's sink is a score with no value.
        """

    def copy_page(self, source: int, target: int, /) -> None: ...


class LatentAttention(Stored, Protocol):
    """Causal attention in which all heads share one key for each position, and the key's latent part is the value.

    A page's contents are [layers, PAGE_SIZE, rotary_size + rank] in the model's dtype.
    """

    def __call__(
        self, layer: int, rotary: Array, absorbed: Array, keys: Array, batch: Batch, scale: float, rotations: Array
    ) -> Array:
        """Rotates, stores and attends. The result is [rows, heads * rank], and the inputs stay as they are.

        A row of `keys` has `rotary_size` dimensions that turn, and then the latent's `rank`. A head's query has the
        same two parts, in `rotary` of [rows, heads * rotary_size] and `absorbed` of [rows, heads * rank].
        """

    def copy_page(self, source: int, target: int, /) -> None: ...


class DeltaNet(Stored, Protocol):
    """A short convolution and the gated delta rule for some layers of one shape, with the pool of their states.

    A span reads its `state` and writes only its `saves`, which no span of the batch reads. So it can be run again.

    A slot's contents are float32. Each of [value_heads, layers] has its matrix, as [key_size, value_size], and then
    the convolution's last `taps - 1` inputs, the oldest first: those of its query, its key and its value.
    """

    def __call__(
        self, layer: int, x: Array, batch: Batch, convolution: Array, log_rates: Array, step_biases: Array
    ) -> Array:
        """[rows, value_heads * value_size] in float32. The inputs stay as they are.

        A row of x has the channels, then each value head's logit of beta, and then each one's time step. The
        `convolution` is [taps * channels], the oldest tap first. The other two have a value for each value head.
        """


Layer: TypeAlias = Linear | Experts | PerHead | Vector | Norm
Pool: TypeAlias = Attention | LatentAttention | DeltaNet


class Kernels(Protocol):
    """A back end: it makes a model's layers, its KV pool and its sampler.

    A call may only queue its work. Batches and queries made before any is used reach the device together.
    """

    name: str

    def linear(
        self, weight: Weights, bias: Weights | None = None, activation: Activation = "none", whole: int | None = None
    ) -> Linear:
        """Packs a weight of [outputs, inputs]. With a gated activation it is the gate's rows, then the up projection's.

        It may be some rows of a matrix that has `whole` rows. Each output then has the bits that it would have there.
        """

    def experts(self, weight: Weights, bias: Weights | None, activation: Activation, whole: int, count: int) -> Experts:
        """Like `linear`, for `count` matrices, one under the other. `whole` is the number of rows of one."""

    def per_head(self, weight: Weights, heads: int) -> PerHead:
        """Packs a weight of [heads * outputs, inputs]. A head's bits do not depend on how many there are."""

    def low_rank(self, shape: LowRankShape, slots: int, max_rank: int) -> LowRank:
        """The slots are empty."""

    def adapter_rows(self, slots: Sequence[int]) -> AdapterRows:
        """For rows that are not a batch's, such as those of some logits."""

    def vector(self, weight: Weights) -> Vector: ...

    def rms_norm(self, weight: Weights, epsilon: float, first: int = 0, for_matmul: bool = True) -> Norm:
        """Normalises the columns from `first` on that the weight covers, and leaves the rest as they are.

        A weight of [parts, size] takes each part by itself. A back end may round a result that is only `for_matmul`.
        """

    def layer_norm(self, weight: Weights, bias: Weights, epsilon: float) -> Norm: ...

    def write_weight(self, layer: Layer, first: int, weight: Weights) -> None:
        """Replaces rows from `first` on, to the bits of a layer that was made with them. Its memory stays in place."""

    def write_bias(self, layer: Layer, first: int, bias: Weights) -> None:
        """The same, for a layer that was made with a bias."""

    def move_weight(self, layer: Layer, to_host: bool) -> None:
        """Off the device or back, unless it is there already. In host memory it can be written, but not used."""

    def rope(self, frequencies: Weights, scale: float) -> Callable[[Array], Array]:
        """A function from positions to the `rotations` that attention takes."""

    def attention(
        self, layers: int, heads: int, kv_heads: int, head_size: int, pages: int, sliding: bool = False
    ) -> Attention:
        """A `sliding` one finds its pages in the spans' `window_pages`."""

    def latent_attention(self, layers: int, heads: int, rotary_size: int, rank: int, pages: int) -> LatentAttention: ...

    def delta_net(self, layers: int, shape: DeltaShape, slots: int) -> DeltaNet: ...

    def batch(self, spans: list[Span], wanted: Sequence[int], pools: Sequence[Pool], adapted: bool = False) -> Batch:
        """For any of these pools, of which there is at least one. If none of them has pages, the spans need none."""

    def activate(self, x: Array, activation: Activation) -> Array:
        """To the bits that a Linear or Experts with this activation would have made of these sums."""

    def scale(self, x: Array, factor: float) -> Array:
        """By the factor, rounded to float32."""

    def multiply(self, x: Array, factors: Array) -> Array:
        """By factors of [rows, 1], or of x's shape."""

    def clip(self, x: Array, limit: float) -> Array: ...

    def soft_cap(self, x: Array, cap: float) -> Array:
        """cap * tanh(x / cap)."""

    def columns(self, x: Array, runs: Sequence[range]) -> Array:
        """These runs of consecutive columns, side by side."""

    def route(self, logits: Array, routing: Routing, bias: Array | None = None) -> Routes:
        """The bias is added to the scores for choosing, and is no part of the weights."""

    def download(self, arrays: Sequence[Array]) -> Callable[[], NDArray[Any]]:
        """Queues a copy of some arrays of one shape. The function waits for it, and has them stacked along axis 1."""

    def logprobs(self, logits: Array, tokens: Array, temperature: float) -> Array:
        """[rows] in float32: what a Score gives for each row's token, and NaN where it gives None. Tokens are int32."""

    def query(self, scores: list[Score], draws: list[Draw]) -> Callable[[Array], QueryResults]:
        """A function of the logits. The draws' arrays must stay as they are until it has been called."""
