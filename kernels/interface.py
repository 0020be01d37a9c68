"""What a back end provides. Models and the runner are written against this alone.

The rule for every kernel: an output's bits depend on its own row's inputs and absolute position, and never on the
other rows, the thread count, where a prompt was cut into chunks, or which other heads and outputs its rank has.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Literal, Protocol, TypeAlias

import msgspec

from samebit.base.generation import GenerationParams, TokenResult

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

ARITHMETIC = 1
"""The number of docs/arithmetic.md. Once released, a change to any bit of a CPU's results needs a new one."""

PAGE_SIZE = 16
"""Tokens per page of keys and values."""

Array = Any
"""A back end's own array type. Callers may add two, pick rows by a slice or by another, and do nothing else."""

Weights: TypeAlias = "NDArray[Any]"
"""In host memory: float64, float32, float16, or ml_dtypes' bfloat16."""

PerToken: TypeAlias = "tuple[NDArray[np.int32], NDArray[np.float32]]"
"""Some token ids, each at most once, and a value for each."""

TokenResults = list[TokenResult | None]
"""None stands for a row with NaN in it, or with no token left to draw."""

ELEMENT_BYTES = {"bfloat16": 2, "float16": 2, "float32": 4}

Activation = Literal["none", "gelu", "gated_silu"]


class Span(msgspec.Struct):
    """Consecutive tokens of one sequence, from position `start`."""

    tokens: Sequence[int]
    start: int
    pages: Sequence[int]
    stored: int = 0  # positions below this are already in `pages`, which others may share, and are not written again
    drawn: int | None = None  # the first token only stands in for the result of this draw, which is not known yet


class Score(msgspec.Struct):
    """A query for the logprob of `token` under one row of logits."""

    row: int
    token: int
    alternatives: int
    temperature: float = 1.0
    listed: tuple[int, ...] = ()


class Draw(msgspec.Struct):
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

    def fill(self, results: list[QueryResults]) -> None:
        """Gives each span with `drawn` its token, without waiting for it. Draws count on through the list."""


class Linear(Protocol):
    """A packed weight matrix, with its bias and activation."""

    def __call__(self, x: Array, residual: Array | None = None) -> Array:
        """activation(x @ weight.T + bias) + residual, for x of [rows, inputs]."""

    def look_up(self, ids: Array) -> Array:
        """Rows of the weight, as an embedding."""


class Norm(Protocol):
    """An RMSNorm or a LayerNorm, with its weights."""

    def __call__(self, x: Array, /) -> Array: ...


class Attention(Protocol):
    """Causal attention, together with the pages that hold every layer's keys and values."""

    def batch(self, spans: list[Span], wanted: Sequence[int] = ()) -> Batch: ...

    def __call__(
        self,
        layer: int,
        qkv: Array,
        batch: Batch,
        scale: float,
        rotations: Array | None = None,
        window: int | None = None,
    ) -> Array:
        """Rotates, stores and attends. Consumes qkv, which is [rows, (heads + 2 * kv_heads) * head_size].

        With a `window`, a token sees only so many positions, its own included.
        """

    def copy_page(self, source: int, target: int, /) -> None: ...


class Kernels(Protocol):
    """A back end: it makes a model's layers, its KV pool and its sampler.

    A call may only queue its work. Batches and queries made before any is used reach the device together.
    """

    name: str

    def linear(
        self, weight: Weights, bias: Weights | None = None, activation: Activation = "none", whole: int | None = None
    ) -> Linear:
        """Packs a weight of [outputs, inputs]. For gated_silu it is the gate's rows, then the up projection's.

        It may be some rows of a matrix that has `whole` rows. Each output then has the bits that it would have there.
        """

    def rms_norm(self, weight: Weights, epsilon: float) -> Norm:
        """A weight of [heads, size] normalises each of a row's first heads by itself, and leaves the rest as it is."""

    def layer_norm(self, weight: Weights, bias: Weights, epsilon: float) -> Norm: ...

    def write_weight(self, layer: Linear | Norm, first: int, weight: Weights) -> None:
        """Replaces rows from `first` on, to the bits of a layer that was made with them. Its memory stays in place."""

    def write_bias(self, layer: Linear | Norm, first: int, bias: Weights) -> None:
        """The same, for a layer that was made with a bias."""

    def move_weight(self, layer: Linear | Norm, to_host: bool) -> None:
        """Off the device or back, unless it is there already. In host memory it can be written, but not used."""

    def rope(self, frequencies: Weights, scale: float) -> Callable[[Array], Array]:
        """A function from positions to the `rotations` that attention takes."""

    def attention(self, layers: int, heads: int, kv_heads: int, head_size: int, pages: int) -> Attention: ...

    def query(self, scores: list[Score], draws: list[Draw]) -> Callable[[Array], QueryResults]:
        """A function of the logits. The draws' arrays must stay as they are until it has been called."""
