"""A GPU's figures, on random weights: the kernels beside torch's, and then a whole server."""

import argparse
import asyncio
import functools
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
import triton.testing
from shapes import SHAPES, write_shape

from samebit._bench.client import Server, measure
from samebit._bench.launched import launched
from samebit._bench.workloads import WORKLOADS, Workload, random_ids
from samebit._model_config import ModelConfig, read_model_config
from samebit._settings import Settings
from samebit.kernels._interface import PAGE_SIZE, Span
from samebit.kernels.gpu._kernels import TritonKernels

ROWS = 1, 16, 256, 4096
ATTENTION = (1, 1, 1024), (1, 1, 32768), (64, 1, 2048), (1, 4096, 4096)  # sequences, new tokens, all tokens
WIDE = {"max_tokens": 256, "ignore_eos": True, "temperature": 1, "logprobs": 1, "n": 8}
SERVING = WORKLOADS | {"wide": Workload(lambda ids: [WIDE | {"prompt": ids(250)} for _ in range(32)], concurrency=32)}


def matrices(config: ModelConfig) -> dict[str, tuple[int, int]]:
    """Outputs and inputs."""
    hidden, attended = config.hidden_size, config.heads * config.head_size
    return {
        "qkv": (attended + 2 * config.kv_heads * config.head_size, hidden),
        "out": (hidden, attended),
        "gate_up": (2 * config.mlp_size, hidden),
        "down": (hidden, config.mlp_size),
        "head": (config.vocab_size, hidden),
    }


def seconds(call: Callable[[], object], device: torch.device) -> float:
    """As a graph, so that launching does not count, and with a cold L2 cache."""
    start = time.perf_counter()
    call()
    if device.type != "cuda":  # the interpreter, in the test of this file
        return time.perf_counter() - start
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        call()
    return float(triton.testing.do_bench(graph.replay, warmup=10, rep=50, return_mode="median")) / 1000


def report(name: str, ours: float, theirs: float, read: int, operations: int) -> None:
    rates = f"{read / ours / 1e9:7.0f} GB/s{operations / ours / 1e12:7.1f} TFLOP/s"
    print(f"  {name:<34}{1e6 * ours:9.1f} µs{rates}   torch{1e6 * theirs:9.1f} µs {theirs / ours:5.2f}x", flush=True)


def matmul(config: ModelConfig, device: torch.device) -> None:
    for name, (outputs, inputs) in matrices(config).items():
        weight = torch.randn(outputs, inputs, device=device).bfloat16()
        values = weight.float().cpu().numpy()
        linear = TritonKernels(device, "bfloat16", 0).linear(
            values, None, "gated_silu" if name == "gate_up" else "none"
        )
        for rows in ROWS:
            x = torch.randn(rows, inputs, device=device).bfloat16()
            ours = seconds(functools.partial(linear, x), device)
            theirs = seconds(functools.partial(torch.matmul, x, weight.T), device)
            report(f"matmul {name}, {rows} rows", ours, theirs, 2 * weight.numel(), 2 * rows * weight.numel())


def attention(config: ModelConfig, device: torch.device) -> None:
    """Ours also stores the new keys and values, and reads scattered pages. torch's gets them in one piece."""
    heads, kv_heads, size = config.heads, config.kv_heads, config.head_size
    for sequences, new, length in ATTENTION:
        pages = sequences * -(-length // PAGE_SIZE)
        pool = TritonKernels(device, "bfloat16", 0).attention(1, heads, kv_heads, size, pages)
        tables = np.random.default_rng(0).permutation(pages).reshape(sequences, -1).tolist()
        qkv = torch.randn(sequences * length, (heads + 2 * kv_heads) * size, device=device)
        pool(0, qkv, pool.batch([Span([0] * length, 0, table) for table in tables]), 1.0, window=1)  # fills the pages
        batch = pool.batch([Span([0] * new, length - new, table) for table in tables])
        ours = seconds(functools.partial(pool, 0, qkv[: sequences * new], batch, size**-0.5), device)

        q = torch.randn(sequences, heads, new, size, device=device).bfloat16()
        k, v = torch.randn(2, sequences, kv_heads, length, size, device=device).bfloat16()
        plain = functools.partial(F.scaled_dot_product_attention, q, k, v, is_causal=new > 1, enable_gqa=True)
        operations = 4 * heads * size * sequences * sum(range(length - new + 1, length + 1))
        report(f"attention, {sequences} x {new} of {length}", ours, seconds(plain, device), 4 * k.numel(), operations)


def serving(config: ModelConfig, bandwidth: float, runs: int = 3) -> None:
    *layer, head = (outputs * inputs for outputs, inputs in matrices(config).values())
    weight_bytes = 2 * (config.layers * sum(layer) + head)  # what one decode step reads, keys and values aside
    flags = ["--model-path", config.folder, "--load-format", "dummy", "--kernels", "triton", "--disable-speculation"]
    with launched(flags) as (url, _):
        for name, workload in SERVING.items():
            batches = (workload.requests(random_ids(config.vocab_size - 1)) for _ in range(1 + runs))
            _, *warm = [asyncio.run(measure(Server("samebit", url), workload, bodies)) for bodies in batches]
            rate = statistics.median(run.tokens_per_second for run in warm)
            reading = f"; {rate * weight_bytes / 1e9:.0f} GB/s, {rate * weight_bytes / bandwidth:.0%} of the card's"
            print(f"  {name:<10}{rate:9.0f} tokens/s{reading if name == 'single' else ''}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, action="append", help="default: all")
    shapes = parser.parse_args().shape or SHAPES
    if not torch.cuda.is_available():
        parser.exit(1, f"torch {torch.__version__} finds no GPU\n")
    device, bandwidth = torch.device("cuda"), 1e9 * triton.testing.get_dram_gbps(0)
    versions = f"torch {torch.__version__}, Triton {triton.__version__}"
    print(f"{torch.cuda.get_device_name()}, {bandwidth / 1e9:.0f} GB/s; {versions}")
    for shape in shapes:
        print(f"{shape}, bfloat16")
        with tempfile.TemporaryDirectory() as folder:
            config = read_model_config(write_shape(shape, Path(folder)), Settings(model_path=folder))
            matmul(config, device)
            attention(config, device)
            torch.cuda.empty_cache()
            serving(config, bandwidth)


if __name__ == "__main__":
    main()
