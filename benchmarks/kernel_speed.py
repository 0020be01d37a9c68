"""Each instruction set's kernels, beside what this machine can do at best.

Matmul and attention have SmolLM2-135M's shapes, and the experts those of Granite 3.1 1B-A400M.
"""

import argparse
import functools
import time
from collections.abc import Callable

import ml_dtypes
import numpy as np

from samebit.base.integers import ceil_div
from samebit.kernels.cpu.backend import CpuKernels, runnable_builds
from samebit.kernels.interface import ELEMENT_BYTES, PAGE_SIZE, Activation, Routing, Span
from samebit.scheduler.devices.host import usable_cores

LAYERS, HIDDEN, INNER, VOCABULARY, HEADS, KV_HEADS, HEAD_SIZE = 30, 576, 1536, 49152, 9, 3, 64
QKV = (HEADS + 2 * KV_HEADS) * HEAD_SIZE
LAYER: list[tuple[int, int, Activation]] = [
    (QKV, HIDDEN, "none"),
    (HIDDEN, HIDDEN, "none"),
    (2 * INNER, HIDDEN, "gated_silu"),
    (HIDDEN, INNER, "none"),
]
MATRICES = [*LAYER * LAYERS, (VOCABULARY, HIDDEN, "none")]
WEIGHTS = sum(outputs * inputs for outputs, inputs, _ in MATRICES)
EXPERT_LAYERS, EXPERTS, TOP_K, EXPERT_HIDDEN, EXPERT_INNER = 24, 32, 8, 1024, 512


def noise(rows: int, columns: int) -> np.ndarray:
    return np.random.default_rng(0).standard_normal((rows, columns), np.float32)


def report(
    name: str, calls: list[Callable[[], object]], read: int, operations: int, limits: tuple[float, float]
) -> None:
    """The fastest of several passes, as the limits are."""
    times: list[float] = []
    while sum(times) < (5 if len(times) < 4 else 1):
        start = time.perf_counter()
        for call in calls:
            call()
        times.append(time.perf_counter() - start)
    reading, arithmetic = read / min(times), operations / min(times)
    print(
        f"  {name:<30}{1000 * min(times):8.1f} ms{reading / 1e9:8.1f} GB/s ({reading / limits[0]:4.0%})"
        f"{arithmetic / 1e9:8.0f} GFLOP/s ({arithmetic / limits[1]:4.0%})",
        flush=True,
    )


def matmul(kernels: CpuKernels, width: int, limits: tuple[float, float]) -> None:
    linears = [kernels.linear(0.02 * noise(n, k), activation=activation) for n, k, activation in MATRICES]
    for rows in 1, 4, 8, 16, 32, 64, 256:
        x = {size: noise(rows, size) for size in (HIDDEN, INNER)}
        calls = [functools.partial(linear, x[k]) for linear, (_, k, _) in zip(linears, MATRICES, strict=True)]
        report(f"matmul, {rows} rows", [*calls], width * WEIGHTS, 2 * rows * WEIGHTS, limits)


def packing(kernels: CpuKernels, width: int, limits: tuple[float, float]) -> None:
    """What a weight update does. The bytes are those read and those written."""
    for dtype in np.float32, ml_dtypes.bfloat16:
        weights = [noise(n, k).astype(dtype) for n, k, _ in MATRICES]
        calls = [functools.partial(kernels.write_weight, kernels.linear(weight), 0, weight) for weight in weights]
        report(f"packing {dtype.__name__}", [*calls], (width + weights[0].itemsize) * WEIGHTS, 0, limits)


def experts(kernels: CpuKernels, width: int, limits: tuple[float, float]) -> None:
    """Routing and both products. Only the experts that have rows count as read."""
    hidden, inner, routing = EXPERT_HIDDEN, EXPERT_INNER, Routing(TOP_K)
    gate_up, down = 0.02 * noise(EXPERTS * 2 * inner, hidden), 0.02 * noise(EXPERTS * hidden, inner)
    layers = [
        (
            kernels.experts(gate_up, None, "gated_silu", 2 * inner, EXPERTS),
            kernels.experts(down, None, "none", hidden, EXPERTS),
        )
        for _ in range(EXPERT_LAYERS)
    ]

    def run(layer: int, x: np.ndarray, logits: np.ndarray) -> None:
        routes, (first, second) = kernels.route(logits, routing), layers[layer]
        second.combine(first.expand(x, routes), routes, x)

    for rows in 1, 4, 16, 64, 256:
        x, by_layer = noise(rows, hidden), np.split(noise(EXPERT_LAYERS * rows, EXPERTS), EXPERT_LAYERS)
        active = sum(len(np.unique(kernels.route(logits, routing).experts)) for logits in by_layer)
        calls = [functools.partial(run, layer, x, logits) for layer, logits in enumerate(by_layer)]
        each, pairs = 3 * hidden * inner, EXPERT_LAYERS * rows * TOP_K
        report(f"experts, {rows} rows", [*calls], width * each * active, 2 * each * pairs, limits)


def attention(kernels: CpuKernels, width: int, limits: tuple[float, float]) -> None:
    pool = kernels.attention(LAYERS, HEADS, KV_HEADS, HEAD_SIZE, 1024)
    table = np.random.default_rng(0).permutation(1024).tolist()  # as on a server that has run for a while

    def step(sequences: int, start: int, end: int, shared: int = 0) -> list[Callable[[], object]]:
        own = np.reshape(table[shared:][: sequences * (ceil_div(end, PAGE_SIZE) - shared)], (sequences, -1))
        spans = [Span([0] * (end - start), start, table[:shared] + pages) for pages in own.tolist()]
        batch = kernels.batch(spans, (), [pool])
        qkv = noise(sequences * (end - start), QKV)
        return [functools.partial(pool, layer, qkv, batch, HEAD_SIZE**-0.5) for layer in range(LAYERS)]

    for fill in step(1024, 0, PAGE_SIZE):  # memory that was never written would all be one page of zeros
        fill()
    cases = (1, 3999, 4000, 0), (32, 319, 320, 0), (8, 3199, 3200, 3072), (1, 0, 512, 0), (1, 3488, 4000, 0)
    for sequences, start, end, shared in cases:
        read = 2 * LAYERS * KV_HEADS * HEAD_SIZE * width * (shared + sequences * (end - shared))
        operations = 4 * LAYERS * HEADS * HEAD_SIZE * sequences * sum(range(start + 1, end + 1))
        name = f"{'siblings' if shared else 'attention'}, {sequences} x {end - start} of {end}"
        report(name, step(sequences, start, end, shared // PAGE_SIZE), read, operations, limits)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    builds, parts = runnable_builds(), {part.__name__: part for part in (matmul, packing, experts, attention)}
    parser.add_argument("--part", choices=parts, action="append", help="default: all")
    parser.add_argument("--kernels", choices=builds, action="append", help="default: all that this CPU runs")
    parser.add_argument("--dtype", choices=["bfloat16", "float32"], default="bfloat16")
    parser.add_argument("--threads", type=int, default=usable_cores())
    arguments = parser.parse_args()
    width = ELEMENT_BYTES[arguments.dtype]
    for build in arguments.kernels or builds:
        kernels = CpuKernels(build, arguments.dtype, arguments.threads)
        reading, for_matmul, for_attention = kernels.limits(width * WEIGHTS)
        print(
            f"{build}, {arguments.threads} threads: at best {reading / 1e9:.1f} GB/s and {for_matmul / 1e9:.0f} GFLOP/s"
        )
        for part in arguments.part or parts:
            parts[part](kernels, width, (reading, for_attention if part == "attention" else for_matmul))


if __name__ == "__main__":
    main()
