"""A GPU's figures, on random weights: the kernels beside torch's, and then a whole server."""

import asyncio
import contextlib
import functools
import itertools
import math
import statistics
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
import torch.nn.functional as F
import triton.testing
from gpu_models import each_model
from shapes import matrices

from samebit.base.generation import GenerationParams
from samebit.base.integers import ceil_div
from samebit.cli.bench.client import Server, measure
from samebit.cli.bench.launched import launched
from samebit.cli.bench.workloads import WORKLOADS, Workload, random_ids
from samebit.config.model_config import ModelConfig
from samebit.kernels.gpu.backend import TritonKernels
from samebit.kernels.gpu.graphs import capturing
from samebit.kernels.gpu.interpreter import INTERPRETED
from samebit.kernels.gpu.linear import Linear
from samebit.kernels.interface import PAGE_SIZE, DeltaShape, Draw, Factors, LowRankShape, Span

DEVICE = torch.device("cpu" if INTERPRETED else "cuda")
ROWS = [1, 16, 64, 256, 1024, 4096]
ATTENTION = [(1, 1, 1024), (1, 1, 32768), (64, 1, 2048), (256, 1, 384), (8, 512, 512), (1, 4096, 4096)]
"""Sequences, their new tokens, and all their tokens."""
LATENT_HEADS, ROTARY_SIZE, RANK = [20, 128], 64, 512  # of GLM-4.7-Flash and DeepSeek-V3
DELTA_SHAPE = DeltaShape(16, 32, 128, 128, 4)  # of Qwen3.5-9B
LORA_SLOTS, LORA_RANK = 8, 16
SAMPLING = {
    "greedy": GenerationParams(temperature=0),
    "logprobs 1": GenerationParams(logprobs=1),
    "top-p 0.9": GenerationParams(top_p=0.9),
}
WIDE = {"max_tokens": 256, "ignore_eos": True, "temperature": 1, "logprobs": 1, "n": 8}
SERVING = WORKLOADS | {"wide": Workload(lambda ids: [WIDE | {"prompt": ids(250)} for _ in range(32)], concurrency=32)}
DRAWS, RUNS = [1, 256], 3
BEYOND_THE_CACHE = 2e8  # bytes. Calls take turns on so many copies of what they read, as a model's layers do
if INTERPRETED:
    ROWS, ATTENTION, DRAWS, RUNS, BEYOND_THE_CACHE = [3], [(2, 1, 20), (1, 20, 20)], [2], 1, 1
    LATENT_HEADS, DELTA_SHAPE = [2], DeltaShape(1, 1, 8, 8, 4)
    SERVING = {"single": Workload(lambda ids: [{"prompt": ids(3), "max_tokens": 2, "ignore_eos": True}], 1)}


def copies(size: int) -> range:
    return range(math.ceil(BEYOND_THE_CACHE / size))


def seconds(*rivals: Sequence[Callable[[], object]]) -> list[float]:
    """Of one call of each rival's list: the median of alternating replays of a graph, so launching does not count."""
    graphs, times = [], []
    for calls in rivals:
        start = time.perf_counter()
        calls[0]()
        times.append([time.perf_counter() - start] if INTERPRETED else [])
        if not INTERPRETED:
            graphs.append(torch.cuda.CUDAGraph())
            with capturing(graphs[-1]):
                for call in calls:
                    call()
    for _ in range(9):
        for graph, calls, own in zip(graphs, rivals, times, strict=False):
            events = [torch.cuda.Event(enable_timing=True) for _ in range(2)]  # type: ignore[no-untyped-call]
            for event in events:  # the first replay keeps the card busy while the second is queued
                graph.replay()
                event.record()
            torch.cuda.synchronize()
            own.append(events[0].elapsed_time(events[1]) / 1000 / len(calls))
    return [statistics.median(own) for own in times]


def report(name: str, times: list[float], read: int, operations: int) -> None:
    ours, *rivals = times
    rates = f"{read / ours / 1e9:7.0f} GB/s{operations / ours / 1e12:7.1f} TFLOP/s"
    rates += "".join(f"   torch{1e6 * theirs:9.1f} µs {theirs / ours:5.2f}x" for theirs in rivals)
    print(f"  {name:<34}{1e6 * ours:9.1f} µs{rates}", flush=True)


def scattered(sequences: int, new: int, length: int) -> list[Span]:
    pages = np.random.default_rng(0).permutation(sequences * ceil_div(length, PAGE_SIZE))
    return [Span([0] * new, length - new, table) for table in pages.reshape(sequences, -1).tolist()]


def scores(sequences: int, new: int, length: int) -> int:
    """Of one head."""
    return sequences * sum(range(length - new + 1, length + 1))


def matmul(config: ModelConfig) -> None:
    """Ours also applies gate_up's activation, and writes the others' results in float32."""
    for name, (outputs, inputs) in matrices(config).items():
        size = 2 * outputs * inputs
        weights = [torch.randn(outputs, inputs, device=DEVICE, dtype=torch.bfloat16) for _ in copies(size)]
        layers = [Linear(weight, None, "gated_silu" if name == "gate_up" else "none") for weight in weights]
        for rows in ROWS:
            x = torch.randn(rows, inputs, device=DEVICE, dtype=torch.bfloat16)
            ours = [functools.partial(layer, x) for layer in layers]
            theirs = [functools.partial(torch.matmul, x, weight.T) for weight in weights]
            report(f"matmul {name}, {rows} rows", seconds(ours, theirs), size, rows * size)


def low_rank(config: ModelConfig) -> None:
    """The term alone, with the rows shared among all slots."""
    kernels = TritonKernels(DEVICE, "bfloat16")
    for name, (outputs, inputs) in matrices(config).items():
        size, shape = 2 * LORA_RANK * (outputs + inputs), LowRankShape("linear", inputs, (outputs,))
        down, up = (np.random.default_rng(0).normal(size=own) for own in ((LORA_RANK, inputs), (outputs, LORA_RANK)))
        layers = [kernels.low_rank(shape, LORA_SLOTS, LORA_RANK) for _ in copies(LORA_SLOTS * size)]
        for layer, slot in itertools.product(layers, range(LORA_SLOTS)):
            layer.load(slot, [Factors(down, up, 1.0)])
        for rows in ROWS:
            x = torch.randn(rows, inputs, device=DEVICE, dtype=torch.bfloat16)
            slots = kernels.adapter_rows([row % LORA_SLOTS for row in range(rows)])
            times = seconds([functools.partial(layer, x, slots) for layer in layers])
            report(f"low rank {name}, {rows} rows", times, min(rows, LORA_SLOTS) * size, rows * size)


def attention(config: ModelConfig) -> None:
    """Ours also stores the new keys and values, and reads scattered pages. torch's gets them in one piece."""
    heads, kv_heads, size = config.heads, config.kv_heads, config.head_size
    kernels = TritonKernels(DEVICE, "bfloat16")
    for sequences, new, length in ATTENTION:
        pages, read = sequences * ceil_div(length, PAGE_SIZE), 4 * sequences * length * kv_heads * size
        layers = copies(read)
        pool = kernels.attention(len(layers), heads, kv_heads, size, pages)
        pool._pool.normal_()
        batch = kernels.batch(scattered(sequences, new, length), (), [pool])
        qkv = torch.randn(sequences * new, (heads + 2 * kv_heads) * size, device=DEVICE)
        ours = [functools.partial(pool, layer, qkv, batch, size**-0.5) for layer in layers]

        q = torch.randn(sequences, heads, new, size, device=DEVICE, dtype=torch.bfloat16)
        caches = q.new_empty(len(layers), 2, sequences, kv_heads, length, size).normal_()
        plain = functools.partial(F.scaled_dot_product_attention, q, is_causal=new > 1, enable_gqa=True)
        theirs = [functools.partial(plain, k, v) for k, v in caches]
        operations = 4 * heads * size * scores(sequences, new, length)
        report(f"attention, {sequences} x {new} of {length}", seconds(ours, theirs), read, operations)


def latent_attention(heads: int) -> None:
    kernels, size = TritonKernels(DEVICE, "bfloat16"), ROTARY_SIZE + RANK
    for sequences, new, length in ATTENTION:
        layers = copies(read := 2 * sequences * length * size)
        pool = kernels.latent_attention(len(layers), heads, ROTARY_SIZE, RANK, sequences * ceil_div(length, PAGE_SIZE))
        pool._pool.normal_()
        batch = kernels.batch(scattered(sequences, new, length), (), [pool])
        widths = heads * ROTARY_SIZE, heads * RANK, size, ROTARY_SIZE
        rotary, absorbed, keys, angles = (torch.randn(batch.rows, width, device=DEVICE) for width in widths)
        ours = [functools.partial(pool, layer, rotary, absorbed, keys, batch, size**-0.5, angles) for layer in layers]
        operations = 2 * heads * (size + RANK) * scores(sequences, new, length)
        report(f"latent {heads}, {sequences} x {new} of {length}", seconds(ours), read, operations)


def delta_net(shape: DeltaShape) -> None:
    """Each sequence reads one state and saves one."""
    kernels, heads = TritonKernels(DEVICE, "bfloat16"), shape.value_heads
    weights = [torch.randn(size, device=DEVICE) for size in (shape.taps * shape.channels, heads, heads)]
    for sequences, new in dict.fromkeys(case[:2] for case in ATTENTION):
        layers = copies(moved := 2 * sequences * shape.state_bytes)
        pool = kernels.delta_net(len(layers), shape, 2 * sequences)
        for part in pool._matrices, pool._history:
            part.normal_()
        spans = [Span([0] * new, 1, (), state=slot, saves=[(1 + new, sequences + slot)]) for slot in range(sequences)]
        batch = kernels.batch(spans, (), [pool])
        x = torch.randn(batch.rows, shape.channels + 2 * heads, device=DEVICE)
        ours = [functools.partial(pool, layer, x, batch, *weights) for layer in layers]
        operations = 7 * batch.rows * heads * shape.key_size * shape.value_size
        report(f"delta-net, {sequences} x {new}", seconds(ours), moved, operations)


def sampling(config: ModelConfig) -> None:
    """On nearly flat logits, which are the slowest for top-p. The time includes the results' way to the host."""
    kernels = TritonKernels(DEVICE, "bfloat16", config.vocab_size)
    for rows in DRAWS:
        logits = torch.randn(rows, config.vocab_size, device=DEVICE)
        for name, params in SAMPLING.items():
            ask = functools.partial(kernels.query([], [Draw(row, params, row, 0) for row in range(rows)]), logits)
            taken = seconds([ask])[0] if INTERPRETED else triton.testing.do_bench(ask, return_mode="median") / 1000
            print(f"  {f'sampling {name}, {rows} rows':<34}{1e6 * taken:9.1f} µs", flush=True)


@contextlib.contextmanager
def utilization() -> Iterator[list[int]]:
    """Afterwards the list has the driver's readings: for how many percent of the time a kernel ran."""
    readings: list[int] = []
    card = f"GPU-{torch.cuda.get_device_properties(DEVICE).uuid}"
    command = "nvidia-smi", "--id", card, "--query-gpu=utilization.gpu", "--format=csv,noheader,nounits", "-lms", "100"
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield readings
        finally:
            process.terminate()
        readings += [int(word) for word in process.communicate()[0].split() if word.isdecimal()]


def serving(config: ModelConfig) -> None:
    *layer, head = (outputs * inputs for outputs, inputs in matrices(config).values())
    weight_bytes = 2 * (config.layers * sum(layer) + head)  # what one decode step reads, keys and values aside
    bandwidth = math.inf if INTERPRETED else 1e9 * triton.testing.get_dram_gbps(0)
    flags = ["--model-path", config.folder, "--load-format", "dummy", "--kernels", "triton", "--disable-speculation"]
    with launched(flags) as (url, _):
        for name, workload in SERVING.items():
            batches = (workload.requests(random_ids(config.vocab_size - 1)) for _ in range(1 + RUNS))
            with contextlib.ExitStack() as stack:
                readings = stack.enter_context(utilization()) if name == "wide" else []
                _, *warm = [asyncio.run(measure(Server("samebit", url), workload, bodies)) for bodies in batches]
            rate = statistics.median(run.tokens_per_second for run in warm)
            note = f"; the card is busy for {statistics.median(readings):.0f}% (median)" if readings else ""
            if name == "single":
                note = f"; {rate * weight_bytes / bandwidth:.0%} of the card's {bandwidth / 1e9:.0f} GB/s"
            print(f"  {name:<10}{rate:9.0f} tokens/s{note}", flush=True)


if __name__ == "__main__":
    for _, model in each_model(__doc__):
        for part in matmul, low_rank, attention, sampling, serving:
            part(model)
            torch.cuda.empty_cache()
    print("Other layers, bfloat16")
    for count in LATENT_HEADS:
        latent_attention(count)
    delta_net(DELTA_SHAPE)
