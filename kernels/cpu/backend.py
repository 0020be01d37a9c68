"""The CPU back end: the C++ in cpu/, behind the kernel interface. Activations are float32 NumPy arrays."""

from __future__ import annotations

import functools
import importlib
import importlib.util
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, cast

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from samebit.base.errors import FatalError
from samebit.base.generation import Support, TokenResult
from samebit.kernels.cpu.float_mode import in_default_float_mode
from samebit.kernels.cpu.low_rank import LowRank
from samebit.kernels.interface import (
    Activation,
    AdapterRows,
    Array,
    Attention,
    Batch,
    Contents,
    DeltaNet,
    DeltaShape,
    Draw,
    Experts,
    LatentAttention,
    Linear,
    LowRankShape,
    Norm,
    PerHead,
    Pool,
    QueryResults,
    Routes,
    Routing,
    Score,
    Span,
    TokenResults,
    Vector,
    Weights,
)


def _module_name(build: str) -> str:
    return f"samebit.kernels._{build.replace('-', '_')}"


def runnable_builds() -> list[str]:
    """The builds that are installed and that this CPU can run, fastest first."""
    builds = [*importlib.import_module(_module_name("portable")).cpu_features(), "portable"]
    return [build for build in builds if importlib.util.find_spec(_module_name(build))]


def choose_build(wanted: str) -> str:
    runnable = runnable_builds()
    if wanted != "auto" and wanted not in runnable:
        raise FatalError(f"this CPU cannot run --kernels {wanted}; choose from auto, {', '.join(runnable)}")
    return runnable[0] if wanted == "auto" else wanted


@dataclass(slots=True)
class _QueryResults:
    scores: TokenResults
    draws: TokenResults

    @property
    def tokens(self) -> list[int]:
        return [result.token if result else 0 for result in self.draws]

    def wait(self) -> tuple[TokenResults, TokenResults]:
        return self.scores, self.draws


class _Batch:
    def __init__(self, module: Any, spans: list[Span], wanted: Sequence[int], tables: set[str | None]) -> None:
        self.by_table = {table: module.Batch(spans, table) for table in tables}
        native = next(iter(self.by_table.values()))
        self.tokens, self.positions, self.wanted = native.tokens.copy(), native.positions, np.array(wanted, np.intp)
        self.adapters: AdapterRows | None = None
        self._spans = spans

    def fill(self, results: list[QueryResults]) -> None:
        if not results:
            return
        drawn, row = [token for part in results for token in part.tokens], 0
        for span in self._spans:
            if span.drawn is not None:
                self.tokens[row] = drawn[span.drawn]
            row += len(span.tokens)


class _Pool:
    def __init__(self, native: Any, table: str | None) -> None:
        self._native = native
        self.table = table  # the field of a span that has this pool's pages. None for a pool of states

    def read(self, places: Sequence[int], /) -> Array:
        return self._native.read(places)

    def write(self, places: Sequence[int], contents: Contents, /) -> None:
        self._native.write(places, contents)

    def _rows(self, batch: Batch) -> Any:
        return cast(_Batch, batch).by_table[self.table]


class _Paged(_Pool):
    def copy_page(self, source: int, target: int, /) -> None:
        self._native.copy_page(source, target)


class _Attention(_Paged):
    def __call__(
        self,
        layer: int,
        qkv: Array,
        batch: Batch,
        scale: float,
        rotations: Array = None,
        window: int | None = None,
        soft_cap: float | None = None,
        sinks: Array = None,
    ) -> Array:
        return self._native(layer, qkv, self._rows(batch), scale, rotations, window, soft_cap, sinks)


class _LatentAttention(_Paged):
    def __call__(
        self, layer: int, rotary: Array, absorbed: Array, keys: Array, batch: Batch, scale: float, rotations: Array
    ) -> Array:
        return self._native(layer, rotary, absorbed, keys, self._rows(batch), scale, rotations)


class _DeltaNet(_Pool):
    def __call__(
        self, layer: int, x: Array, batch: Batch, convolution: Array, log_rates: Array, step_biases: Array
    ) -> Array:
        return self._native(layer, x, self._rows(batch), convolution, log_rates, step_biases)


class _Vector:
    def __init__(self, values: Weights) -> None:
        self._values = values

    def __call__(self) -> Array:
        return self._values

    def write_weight(self, first: int, values: Weights) -> None:
        if not 0 <= first <= len(self._values) - len(values):
            raise ValueError("the values do not fit the layer")
        self._values[first : first + len(values)] = values


class CpuKernels:
    """The kernel interface on one build of the C++.

    `dtype` is that of the matrices and the KV pages. All sums are float32. Every build gives the same bits.
    `compressed` matrices are faster for a few rows, and slower to write.
    """

    def __init__(self, build: str, dtype: str, threads: int, compressed: bool = True) -> None:
        self.name = choose_build(build)
        self._dtype = dtype
        self._native = importlib.import_module(_module_name(self.name))
        self._typed = getattr(self._native, dtype)
        self._context = self._native.Context(threads, compressed)

    def linear(
        self, weight: Weights, bias: Weights | None = None, activation: Activation = "none", whole: int | None = None
    ) -> Linear:
        return cast(Linear, self._packed(self._typed.Linear, 1, weight, bias, activation))

    def experts(self, weight: Weights, bias: Weights | None, activation: Activation, whole: int, count: int) -> Experts:
        return cast(Experts, self._packed(self._typed.Experts, count, weight, bias, activation))

    def per_head(self, weight: Weights, heads: int) -> PerHead:
        return cast(PerHead, self._packed(self._typed.PerHead, heads, weight, None, "none"))

    def low_rank(self, shape: LowRankShape, slots: int, max_rank: int) -> LowRank:
        native = self._typed.LowRank(self._context, shape.inputs, shape.parts, shape.count, slots)
        return LowRank(native, shape, self._dtype)

    def adapter_rows(self, slots: Sequence[int]) -> AdapterRows:
        return np.array(slots, np.int32)

    def vector(self, weight: Weights) -> Vector:
        return _Vector(_floats(weight))

    def rms_norm(self, weight: Weights, epsilon: float, first: int = 0, for_matmul: bool = True) -> Norm:
        return self._norm(weight, np.zeros(weight.shape), epsilon, centred=False, first=first)

    def layer_norm(self, weight: Weights, bias: Weights, epsilon: float) -> Norm:
        return self._norm(weight, bias, epsilon, centred=True, first=0)

    def write_weight(self, layer: Any, first: int, weight: Weights) -> None:
        layer.write_weight(
            first, _floats(weight) if isinstance(layer, self._native.Norm | _Vector) else _matrix(weight)
        )

    def write_bias(self, layer: Any, first: int, bias: Weights) -> None:
        layer.write_bias(first, _floats(bias))

    def move_weight(self, layer: Any, to_host: bool) -> None:
        pass  # it is always in host memory

    @in_default_float_mode
    def rope(self, frequencies: Weights, scale: float) -> Callable[[Array], Array]:
        return in_default_float_mode(functools.partial(self._native.rotations, frequencies.tolist(), scale))

    def attention(
        self, layers: int, heads: int, kv_heads: int, head_size: int, pages: int, sliding: bool = False
    ) -> Attention:
        native = self._typed.Attention(self._context, layers, heads, kv_heads, head_size, pages)
        return _Attention(native, "window_pages" if sliding else "pages")

    def latent_attention(self, layers: int, heads: int, rotary_size: int, rank: int, pages: int) -> LatentAttention:
        native = self._typed.LatentAttention(self._context, layers, heads, rotary_size, rank, pages)
        return _LatentAttention(native, "pages")

    def delta_net(self, layers: int, shape: DeltaShape, slots: int) -> DeltaNet:
        return _DeltaNet(self._native.DeltaNet(self._context, layers, *shape, slots), None)

    def batch(self, spans: list[Span], wanted: Sequence[int], pools: Sequence[Pool], adapted: bool = False) -> Batch:
        batch = _Batch(self._native, spans, wanted, {cast(_Pool, pool).table for pool in pools})
        if adapted:
            batch.adapters = self.adapter_rows([span.adapter for span in spans for _ in span.tokens])
        return batch

    def activate(self, x: Array, activation: Activation) -> Array:
        return self._native.activate(self._context, x, self._native.Activation[activation])

    @in_default_float_mode  # also for rounding the factor
    def scale(self, x: Array, factor: float) -> Array:
        return self._native.scale(self._context, x, factor)

    @in_default_float_mode
    @np.errstate(all="ignore")
    def multiply(self, x: Array, factors: Array) -> Array:
        if factors.shape not in (x.shape, (len(x), 1)):
            raise ValueError("the factors do not match x")
        return x * factors

    @in_default_float_mode
    @np.errstate(all="ignore")
    def clip(self, x: Array, limit: float) -> Array:
        if not np.float32(limit) > 0:
            raise ValueError("the limit must be positive")
        return np.clip(x, -np.float32(limit), np.float32(limit))

    @in_default_float_mode
    def soft_cap(self, x: Array, cap: float) -> Array:
        return self._native.soft_cap(self._context, x, cap)

    def columns(self, x: Array, runs: Sequence[range]) -> Array:
        if not all(run.step == 1 and 0 <= run.start <= run.stop <= x.shape[1] for run in runs):
            raise ValueError("a run of columns is outside x")
        return np.concatenate([x[:, run.start : run.stop] for run in runs], axis=1)

    def route(self, logits: Array, routing: Routing, bias: Array = None) -> Routes:
        return cast(Routes, self._native.Routes(self._context, logits, routing, bias))

    def download(self, arrays: Sequence[Array]) -> Callable[[], NDArray[Any]]:
        stacked = np.stack(arrays, axis=1)
        return lambda: stacked

    @in_default_float_mode
    def logprobs(self, logits: Array, tokens: Array, temperature: float) -> Array:
        return self._native.logprobs(self._context, logits, tokens, temperature)

    def query(self, scores: list[Score], draws: list[Draw]) -> Callable[[Array], QueryResults]:
        return lambda logits: _QueryResults(self.score(logits, scores), self.sample(logits, draws))

    def score(self, logits: Array, queries: list[Score]) -> TokenResults:
        return cast(TokenResults, self._native.score(self._context, logits, queries, TokenResult, Support))

    def sample(self, logits: Array, draws: list[Draw]) -> TokenResults:
        return cast(TokenResults, self._native.sample(self._context, logits, draws, TokenResult, Support))

    def limits(self, size: int) -> tuple[float, float, float]:
        """The most bytes per second from `size` bytes of memory, and operations per second for matmul and attention."""
        arithmetic = functools.partial(self._native.peak_arithmetic, self._context)
        return self._native.peak_reading(self._context, size), arithmetic(self._dtype == "bfloat16"), arithmetic(False)

    def _packed(self, kind: Any, count: int, weight: Weights, bias: Weights | None, activation: Activation) -> Any:
        layer = kind(self._context, count, *weight.shape, self._native.Activation[activation])
        self.write_weight(layer, 0, weight)
        if bias is not None:
            if len(bias) != len(weight):
                raise ValueError("the bias needs one value per row of the weight")
            self.write_bias(layer, 0, bias)
        return layer

    @in_default_float_mode
    def _norm(self, weight: Weights, bias: Weights, epsilon: float, centred: bool, first: int) -> Norm:
        values = _floats(weight).tolist(), _floats(bias).tolist()
        return cast(Norm, self._native.Norm(self._context, *values, epsilon, centred, weight.shape[-1], first))


@in_default_float_mode
def _matrix(weight: Weights) -> Weights:
    """As float32, or as the bits of bfloat16. The kernels round it while they pack."""
    weight = np.ascontiguousarray(weight)
    return weight.view(np.uint16) if weight.dtype == ml_dtypes.bfloat16 else weight.astype(np.float32, copy=False)


@in_default_float_mode
def _floats(values: Weights) -> Weights:
    return np.asarray(values).astype(np.float32).ravel()
