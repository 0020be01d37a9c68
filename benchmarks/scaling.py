"""What must not grow: a token's cost outside the model, and the memory that scoring a long prompt takes."""

import argparse
import asyncio
import contextlib
import itertools
import json
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from processes import ROLES, cpu_seconds, family, megabytes

from samebit.cli.bench.client import Run, Server, measure
from samebit.cli.bench.launched import launched
from samebit.cli.bench.workloads import Body, Workload, random_ids
from samebit.config.model_files import find_model

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
KV_BYTES_PER_TOKEN = 2 * 30 * 3 * 64 * 2
# Next to nothing, and the same at any length, so that what is measured is all the rest.
NO_MODEL = {"architectures": ["MistralForCausalLM"], "vocab_size": 1024, "num_hidden_layers": 1, "sliding_window": 16}
NO_MODEL |= {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 1, "num_key_value_heads": 1}
STREAM = {"logprobs": 5, "ignore_eos": True, "stream": True, "stream_options": {"include_usage": True}}
CASES = [(1, 400), (1, 4000), (16, 400), (256, 400)]  # streams at a time, and the tokens of each


def send(url: str, bodies: list[Body], concurrency: int) -> Run:
    return asyncio.run(measure(Server("samebit", url), Workload(lambda _: bodies, concurrency), bodies))


@contextlib.contextmanager
def serving(python: str, folder: str) -> Iterator[tuple[str, int]]:
    """The server of the samebit that this Python imports. Yields its URL and its process id."""
    flags = ["--model-path", folder, "--load-format", "dummy", "--threads", "1", "--log-level", "warning"]
    command = [python, "-P", "-m", "samebit.launch_server", "--port", "0", *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            assert server.stdout is not None
            yield server.stdout.readline().removeprefix("samebit is ready at ").split()[0], server.pid
        finally:
            server.terminate()


def run_case(url: str, pid: int, streams: int, length: int) -> dict[str, float]:
    """Each process's µs of CPU per token. A server that falls behind merges events, so those are counted too."""
    count, before = max(streams, 12000 // length), cpu_seconds(pid)
    run = send(url, [STREAM | {"prompt": [i], "max_tokens": length} for i in range(count)], streams)
    costs = {role: 1e6 * (seconds - before[role]) / (count * length) for role, seconds in cpu_seconds(pid).items()}
    return costs | {"total": sum(costs.values()), "events": (count + len(run.gaps)) / (count * length)}


def cost_per_token(pythons: list[str], cases: list[tuple[int, int]], runs: int) -> None:
    """The installations take turns, so that a busy machine slows them alike."""
    results: dict[tuple[tuple[int, int], str], list[dict[str, float]]] = defaultdict(list)
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        shutil.copy(find_model(MODEL) / "tokenizer.json", folder)
        (Path(folder) / "config.json").write_text(json.dumps(NO_MODEL | {"max_position_embeddings": 8192}))
        servers = {python: stack.enter_context(serving(python, folder)) for python in pythons}
        for case, python in itertools.product(cases * runs, pythons):
            results[case, python].append(run_case(*servers[python], *case))
    for ((streams, length), python), figures in results.items():
        median = {name: statistics.median(one[name] for one in figures) for name in figures[0]}
        shares = ", ".join(f"{role} {median[role]:.1f}" for role in ROLES)
        print(
            f"{streams:3} at a time, {length:4} tokens: {median['total']:.1f} µs of CPU per token ({shares}), "
            f"{median['events']:.2f} events per token" + (f", with {python}" if len(pythons) > 1 else "")
        )


def long_prompt(length: int = 8000) -> None:
    with launched(["--model-path", MODEL, "--max-total-tokens", "16384"]) as (url, pid):
        for process in family(pid):
            Path(f"/proc/{process.pid}/clear_refs").write_text("5")  # forgets the peak
        before = megabytes(pid, "status", "VmRSS")
        send(url, [{"prompt": random_ids(40000)(length), "echo": True, "logprobs": 5, "max_tokens": 1}], 1)
        added, kv = megabytes(pid, "status", "VmHWM") - before, length * KV_BYTES_PER_TOKEN / 1e6
    print(f"scoring {length} tokens adds {added:.0f} MB at the peak: {kv:.0f} MB of KV and {added - kv:.0f} MB beyond")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", metavar="PYTHON", help="of another installation, to take turns with")
    parser.add_argument("--streams", type=int, choices=sorted(dict(CASES)), help="only the cost with so many at a time")
    parser.add_argument("--runs", type=int, default=5, help="of each case")
    options = parser.parse_args()
    pythons = [sys.executable, *filter(None, [options.against])]
    cost_per_token(pythons, [case for case in CASES if options.streams in (None, case[0])], options.runs)
    if options.streams is None:
        long_prompt()


if __name__ == "__main__":
    main()
