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

from samebit.base.errors import FatalError
from samebit.base.generation import TokenResult
from samebit.kernels.cpu.float_mode import in_default_float_mode
from samebit.kernels.interface import (
    Activation,
    Array,
    Attention,
    Batch,
    Draw,
    Linear,
    Norm,
    QueryResults,
    Score,
    Span,
    TokenResults,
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
    def __init__(self, native: Any, spans: list[Span], wanted: Sequence[int]) -> None:
        self.native = native
        self.tokens, self.positions, self.wanted = native.tokens.copy(), native.positions, np.array(wanted, np.intp)
        self._spans = spans

    def fill(self, results: list[QueryResults]) -> None:
        drawn, row = [token for part in results for token in part.tokens], 0
        for span in self._spans:
            if span.drawn is not None:
                self.tokens[row] = drawn[span.drawn]
            row += len(span.tokens)


class _Attention:
    def __init__(self, module: Any, native: Any) -> None:
        self._module = module
        self._native = native
        self.copy_page = native.copy_page

    def batch(self, spans: list[Span], wanted: Sequence[int] = ()) -> Batch:
        return _Batch(self._module.Batch(spans), spans, wanted)

    def __call__(
        self, layer: int, qkv: Array, batch: Batch, scale: float, rotations: Array = None, window: int | None = None
    ) -> Array:
        return self._native(layer, qkv, cast(_Batch, batch).native, scale, rotations, window)


class CpuKernels:
    """The kernel interface on one build of the C++.

    `dtype` is that of the matrices and the KV pages. All sums are float32. Every build gives the same bits.
    """

    def __init__(self, build: str, dtype: str, threads: int) -> None:
        self.name = choose_build(build)
        self._dtype = dtype
        self._native = importlib.import_module(_module_name(self.name))
        self._typed = getattr(self._native, dtype)
        self._context = self._native.Context(threads)

    def linear(
        self, weight: Weights, bias: Weights | None = None, activation: Activation = "none", whole: int | None = None
    ) -> Linear:
        offsets = None if bias is None else _floats(bias)
        packed = self._typed.Linear(self._context, self._matrix(weight), offsets, self._native.Activation[activation])
        return cast(Linear, packed)

    def rms_norm(self, weight: Weights, epsilon: float) -> Norm:
        return self._norm(weight, np.zeros(weight.shape), epsilon, centred=False)

    def layer_norm(self, weight: Weights, bias: Weights, epsilon: float) -> Norm:
        return self._norm(weight, bias, epsilon, centred=True)

    def write_weight(self, layer: Any, first: int, weight: Weights) -> None:
        layer.write_weight(first, _floats(weight) if isinstance(layer, self._native.Norm) else self._matrix(weight))

    def write_bias(self, layer: Any, first: int, bias: Weights) -> None:
        layer.write_bias(first, _floats(bias))

    def move_weight(self, layer: Any, to_host: bool) -> None:
        pass  # it is always in host memory

    @in_default_float_mode
    def rope(self, frequencies: Weights, scale: float) -> Callable[[Array], Array]:
        return in_default_float_mode(functools.partial(self._native.rotations, frequencies.tolist(), scale))

    def attention(self, layers: int, heads: int, kv_heads: int, head_size: int, pages: int) -> Attention:
        native = self._typed.Attention(self._context, layers, heads, kv_heads, head_size, pages)
        return _Attention(self._native, native)

    def query(self, scores: list[Score], draws: list[Draw]) -> Callable[[Array], QueryResults]:
        return lambda logits: _QueryResults(self.score(logits, scores), self.sample(logits, draws))

    def score(self, logits: Array, queries: list[Score]) -> TokenResults:
        return [fields and TokenResult(*fields) for fields in self._native.score(self._context, logits, queries)]

    def sample(self, logits: Array, draws: list[Draw]) -> TokenResults:
        return [fields and TokenResult(*fields) for fields in self._native.sample(self._context, logits, draws)]

    def limits(self, size: int) -> tuple[float, float, float]:
        """The most bytes per second from `size` bytes of memory, and operations per second for matmul and attention."""
        arithmetic = functools.partial(self._native.peak_arithmetic, self._context)
        return self._native.peak_reading(self._context, size), arithmetic(self._dtype == "bfloat16"), arithmetic(False)

    @in_default_float_mode
    def _matrix(self, weight: Weights) -> Weights:
        weight = np.asarray(weight)
        if self._dtype == "float32" or weight.dtype == np.float64:
            weight = np.ascontiguousarray(weight, np.float32)
        return weight if self._dtype == "float32" else np.ascontiguousarray(weight, ml_dtypes.bfloat16).view(np.uint16)

    @in_default_float_mode
    def _norm(self, weight: Weights, bias: Weights, epsilon: float, centred: bool) -> Norm:
        values = _floats(weight).tolist(), _floats(bias).tolist()
        return cast(Norm, self._native.Norm(self._context, *values, epsilon, centred, weight.shape[-1]))


@in_default_float_mode
def _floats(values: Weights) -> Weights:
    return np.asarray(values).astype(np.float32).ravel()
