"""Each instruction set's matmul and attention in SmolLM2-135M's shapes, beside what this machine can do at best."""

import argparse
import functools
import time
from collections.abc import Callable

import numpy as np

from samebit.base.integers import ceil_div
from samebit.kernels.cpu.backend import CpuKernels, runnable_builds
from samebit.kernels.interface import ELEMENT_BYTES, PAGE_SIZE, Activation, Span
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


def attention(kernels: CpuKernels, width: int, limits: tuple[float, float]) -> None:
    pool = kernels.attention(LAYERS, HEADS, KV_HEADS, HEAD_SIZE, 1024)
    table = np.random.default_rng(0).permutation(1024).tolist()  # as on a server that has run for a while

    def step(sequences: int, start: int, end: int) -> list[Callable[[], object]]:
        pages = ceil_div(end, PAGE_SIZE)
        batch = pool.batch(
            [Span([0] * (end - start), start, table[i * pages : (i + 1) * pages]) for i in range(sequences)]
        )
        qkv = noise(sequences * (end - start), QKV)
        return [functools.partial(pool, layer, qkv, batch, HEAD_SIZE**-0.5) for layer in range(LAYERS)]

    for fill in step(1024, 0, PAGE_SIZE):  # memory that was never written would all be one page of zeros
        fill()
    for sequences, start, end in (1, 3999, 4000), (32, 319, 320), (1, 0, 512), (1, 3488, 4000):
        read = 2 * LAYERS * KV_HEADS * HEAD_SIZE * width * sequences * end
        operations = 4 * LAYERS * HEADS * HEAD_SIZE * sequences * sum(range(start + 1, end + 1))
        report(
            f"attention, {sequences} x {end - start} of {end}", step(sequences, start, end), read, operations, limits
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    builds = runnable_builds()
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
        matmul(kernels, width, (reading, for_matmul))
        attention(kernels, width, (reading, for_attention))


if __name__ == "__main__":
    main()
