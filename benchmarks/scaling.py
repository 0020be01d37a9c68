"""What must not grow: a token's cost outside the model, and the memory that scoring a long prompt takes."""

import asyncio
import json
import shutil
import statistics
import tempfile
from pathlib import Path

from processes import cpu_seconds, family, megabytes

from samebit.cli.bench.client import Server, measure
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
RUNS = 5


def send(url: str, bodies: list[Body], concurrency: int) -> None:
    asyncio.run(measure(Server("samebit", url), Workload(lambda _: bodies, concurrency), bodies))


def cost_per_token() -> None:
    costs: dict[tuple[int, int], list[float]] = {case: [] for case in CASES}
    with tempfile.TemporaryDirectory() as folder:
        shutil.copy(find_model(MODEL) / "tokenizer.json", folder)
        (Path(folder) / "config.json").write_text(json.dumps(NO_MODEL | {"max_position_embeddings": 8192}))
        with launched(["--model-path", folder, "--load-format", "dummy", "--threads", "1"]) as (url, pid):
            for streams, length in CASES * RUNS:
                count, before = max(streams, 12000 // length), cpu_seconds(pid)
                send(url, [STREAM | {"prompt": [i], "max_tokens": length} for i in range(count)], streams)
                costs[streams, length].append((cpu_seconds(pid) - before) / (count * length))
    for (streams, length), values in costs.items():
        print(f"{streams:3} at a time, {length:4} tokens: {1e6 * statistics.median(values):.0f} µs of CPU per token")


def long_prompt(length: int = 8000) -> None:
    with launched(["--model-path", MODEL, "--max-total-tokens", "16384"]) as (url, pid):
        for process in family(pid):
            Path(f"/proc/{process.pid}/clear_refs").write_text("5")  # forgets the peak
        before = megabytes(pid, "status", "VmRSS")
        send(url, [{"prompt": random_ids(40000)(length), "echo": True, "logprobs": 5, "max_tokens": 1}], 1)
        added, kv = megabytes(pid, "status", "VmHWM") - before, length * KV_BYTES_PER_TOKEN / 1e6
    print(f"scoring {length} tokens adds {added:.0f} MB at the peak: {kv:.0f} MB of KV and {added - kv:.0f} MB beyond")


if __name__ == "__main__":
    cost_per_token()
    long_prompt()
