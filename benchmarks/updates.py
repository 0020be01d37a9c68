"""How long new weights take, beside a cold start, and what releasing the KV pool gives back."""

import json
import statistics
import tempfile
import time
import urllib.request
from collections.abc import Callable

import torch
from processes import megabytes
from transformers import AutoModelForCausalLM

from samebit import LLM
from samebit.cli.bench.launched import launched
from samebit.config.model_files import find_model
from samebit.training import send_weights

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FLAGS = ["--model-path", MODEL, "--max-total-tokens", "16384"]
RUNS = 7


def post(url: str, **body: object) -> None:
    urllib.request.urlopen(url, json.dumps(body).encode()).close()


def report(name: str, work: Callable[[], object]) -> None:
    seconds = []
    for _ in range(RUNS):
        began = time.perf_counter()
        work()
        seconds.append(time.perf_counter() - began)
    print(f"{name}: {statistics.median(seconds):.2f} s ({min(seconds):.2f} to {max(seconds):.2f})", flush=True)


def main() -> None:
    policy = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    began = time.perf_counter()
    with launched(FLAGS) as (url, pid):
        print(f"cold start: {time.perf_counter() - began:.2f} s")
        folder = find_model(MODEL)
        report("from disk", lambda: post(f"{url}/update_weights_from_disk", model_path=str(folder)))
        post(f"{url}/v1/completions", prompt=[[first] * 1000 for first in range(16)], max_tokens=0)
        full = megabytes(pid, "smaps_rollup", "Pss")
        post(f"{url}/release_memory_occupation")
        print(f"memory: {full:.0f} MB with a full pool, and {megabytes(pid, 'smaps_rollup', 'Pss'):.0f} MB released")
        with tempfile.TemporaryDirectory() as shared:
            report("send_weights, through a folder", lambda: send_weights(policy, url, folder=shared))
        report("send_weights, over a group, which the first call joins", lambda: send_weights(policy, url))
    with LLM(MODEL, max_total_tokens=16384) as llm:
        report("from Python, in float32", lambda: llm.update_weights(policy.named_parameters()))
        report("send_weights, to an LLM", lambda: send_weights(policy, llm))


if __name__ == "__main__":
    main()
