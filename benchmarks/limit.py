"""The most tokens per second that this machine allows on each workload of `samebit bench`, and samebit's share of that.

A decode that runs alone reads the weights once. All else does only the needed arithmetic, at the peak rate.
"""

import argparse
import json
from pathlib import Path
from typing import NamedTuple

from shapes import matrices

from samebit.cli.bench.shapes import SHAPES, read_shape
from samebit.cli.bench.workloads import WORKLOADS, Workload, random_ids
from samebit.config.model_config import ModelConfig
from samebit.config.model_files import find_model
from samebit.kernels.cpu.backend import CpuKernels, runnable_builds
from samebit.kernels.interface import ELEMENT_BYTES
from samebit.models.config import model_config_of
from samebit.scheduler.devices.host import usable_cores

# In these, every layer is full attention and one gated MLP, or experts of that MLP's size.
FAMILIES = {"llama", "qwen3", "granite", "granitemoe", "olmoe"}


class Peaks(NamedTuple):
    """What the machine can do in a second, as `CpuKernels.limits` has it."""

    bytes_read: float
    matmul_operations: float
    attention_operations: float


class Work(NamedTuple):
    """What a workload needs of any model."""

    tokens: int  # that it counts
    rows: int  # through the layers
    logits: int  # rows through the head
    attended: int  # positions, summed over the rows
    lone_decodes: int  # of those rows and logits, the ones that have a step to themselves


def shared_length(one: list[int], other: list[int]) -> int:
    return next((at for at, (a, b) in enumerate(zip(one, other, strict=True)) if a != b), len(one))


def work_of(workload: Workload) -> Work:
    tokens = rows = logits = attended = lone_decodes = 0
    for body in workload.requests(random_ids(2**40)):  # so many that prompts share nothing by chance
        prompts = body["prompt"] if isinstance(body["prompt"][0], list) else [body["prompt"]]
        n, decodes = body.get("n", 1), body["max_tokens"] - 1  # the first token comes from the prompt's last row
        for number, prompt in enumerate(prompts):
            shared = max((shared_length(prompt, earlier) for earlier in prompts[:number]), default=0)
            prefill, decode = range(shared + 1, len(prompt) + 1), range(len(prompt) + 1, len(prompt) + decodes + 1)
            tokens += len(prompt) if workload.counts_prompts else n * body["max_tokens"]
            rows += len(prefill) + n * decodes
            logits += (len(prefill) if body.get("echo") else 1) + n * decodes
            attended += sum(prefill) + n * sum(decode)
            lone_decodes += decodes if workload.concurrency * len(prompts) * n == 1 else 0
    return Work(tokens, rows, logits, attended, lone_decodes)


def weights_of(config: ModelConfig) -> tuple[int, int]:
    """How many a token goes through in the layers, and in the head."""
    sizes = {name: outputs * inputs for name, (outputs, inputs) in matrices(config).items()}
    mlp = (sizes["gate_up"] + sizes["down"]) * (config.experts_per_token or 1) + config.experts * config.hidden_size
    return config.layers * (sizes["qkv"] + sizes["out"] + mlp), sizes["head"]


def limit(workload: Workload, config: ModelConfig, peaks: Peaks) -> float:
    """In tokens per second."""
    work, (layers, head) = work_of(workload), weights_of(config)
    read = work.lone_decodes * (layers + head) * ELEMENT_BYTES[config.dtype]
    matmul = 2 * ((work.rows - work.lone_decodes) * layers + (work.logits - work.lone_decodes) * head)
    attention = 4 * work.attended * config.layers * config.heads * config.head_size
    return work.tokens / sum(amount / peak for amount, peak in zip((read, matmul, attention), peaks, strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("figures", type=Path, nargs="?", help="the JSON of `samebit bench`, for its servers' shares")
    parser.add_argument("--model", default="SmolLM2-135M", help="a shape, a folder or a name on the Hub")
    parser.add_argument("--kernels", choices=["auto", *runnable_builds()], default="auto")
    parser.add_argument("--dtype", choices=["bfloat16", "float32"], default="bfloat16")
    parser.add_argument("--threads", type=int, default=usable_cores())
    arguments = parser.parse_args()
    is_shape = arguments.model in SHAPES or Path(arguments.model).exists()
    keys = read_shape(arguments.model if is_shape else str(find_model(arguments.model)))
    if (config := model_config_of(keys, arguments.dtype)).architecture not in FAMILIES:
        parser.error(f"the work is counted only for these families: {', '.join(sorted(FAMILIES))}")
    rows = json.loads(arguments.figures.read_text()) if arguments.figures else []

    kernels = CpuKernels(arguments.kernels, config.dtype, arguments.threads)
    peaks = Peaks(*kernels.limits(sum(weights_of(config)) * ELEMENT_BYTES[config.dtype]))
    print(
        f"{kernels.name}, {arguments.threads} threads: at best {peaks.bytes_read / 1e9:.1f} GB/s, "
        f"{peaks.matmul_operations / 1e9:.0f} GFLOP/s in matmul and {peaks.attention_operations / 1e9:.0f} in attention"
    )
    for name, workload in WORKLOADS.items():
        most = limit(workload, config, peaks)
        own = (row for row in rows if row["workload"] == name and "tokens_per_second" in row)
        shares = (f"{row['server']} {row['tokens_per_second'] / most:.0%}" for row in own)
        print(f"{name:<9}{most:8,.0f} tokens/s", *shares, sep="   ")


if __name__ == "__main__":
    main()
