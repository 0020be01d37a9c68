"""A real mixture of experts through the whole engine: one stream beside memory's limit, a batch, and a prompt."""

import json
import random
import statistics
import time
from types import SimpleNamespace

from samebit import LLM, SamplingParams
from samebit.config.model_files import find_model
from samebit.kernels.cpu.backend import CpuKernels
from samebit.scheduler.devices.host import usable_cores

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
RUNS, TOKENS, STREAMS, PROMPT = 9, 32, 32, 512


def bytes_per_token() -> int:
    """Of the bfloat16 matrices that a token goes through: attention's, the routers, its own experts and the head."""
    config = SimpleNamespace(**json.loads((find_model(MODEL) / "config.json").read_text()))
    hidden = config.hidden_size
    attention = 2 * hidden + 2 * hidden * config.num_key_value_heads // config.num_attention_heads
    experts = config.num_local_experts + 3 * config.intermediate_size * config.num_experts_per_tok
    return int(2 * hidden * (config.num_hidden_layers * (attention + experts) + config.vocab_size))


def seconds(llm: LLM, prompts: list[str], tokens: int) -> float:
    params, start = SamplingParams(max_tokens=tokens, seed=0, ignore_eos=True), time.perf_counter()
    llm.generate(prompts, params, use_tqdm=False)
    return time.perf_counter() - start


def decoding(llm: LLM, streams: int) -> float:
    """Tokens per second after each stream's first."""
    prompts = [f"An account of my travels. Chapter {number + 1}." for number in range(streams)]
    seconds(llm, prompts, 1)  # so that both runs find the same in the cache
    return streams * TOKENS / (seconds(llm, prompts, TOKENS + 1) - seconds(llm, prompts, 1))


def prefill(llm: LLM) -> float:
    """Tokens per second of a prompt that is not cached."""
    prompt, start = random.choices(range(1000, 40000), k=PROMPT), time.perf_counter()
    llm.generate({"prompt_token_ids": prompt}, SamplingParams(max_tokens=1), use_tqdm=False)
    return PROMPT / (time.perf_counter() - start)


def report(name: str, values: list[float]) -> None:
    print(f"  {name:<32}{statistics.median(values):7.1f} ({min(values):.1f} to {max(values):.1f})", flush=True)


def main() -> None:
    size, kernels = bytes_per_token(), CpuKernels("auto", "bfloat16", usable_cores())
    print(f"{kernels.name}, {usable_cores()} threads: a token reads {size / 1e6:.0f} MB")
    with LLM(MODEL, dtype="bfloat16", disable_speculation=True, max_total_tokens=4096) as llm:
        # In turns, since on a shared host the limit moves from second to second.
        runs = [(decoding(llm, 1), kernels.limits(size)[0]) for _ in range(RUNS)]
        report("one stream, tokens/s", [rate for rate, _ in runs])
        report("the limit, GB/s", [limit / 1e9 for _, limit in runs])
        report("one stream, % of the limit", [100 * rate * size / limit for rate, limit in runs])
        report(f"{STREAMS} streams, tokens/s", [decoding(llm, STREAMS) for _ in range(3)])
        report(f"a prompt of {PROMPT}, tokens/s", [prefill(llm) for _ in range(3)])


if __name__ == "__main__":
    main()
