"""One stream from a real mixture of experts, through the whole engine, beside the limit that memory sets."""

import statistics
import time

from transformers import AutoConfig

from samebit import LLM, SamplingParams
from samebit.kernels.cpu.backend import CpuKernels
from samebit.scheduler.devices.host import usable_cores

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
RUNS, TOKENS = 7, 128


def bytes_per_token() -> int:
    """Of the bfloat16 matrices that a token goes through: attention's, the routers, its own experts and the head."""
    config = AutoConfig.from_pretrained(MODEL)
    hidden = config.hidden_size
    attention = 2 * hidden + 2 * hidden * config.num_key_value_heads // config.num_attention_heads
    experts = config.num_local_experts + 3 * config.intermediate_size * config.num_experts_per_tok
    return int(2 * hidden * (config.num_hidden_layers * (attention + experts) + config.vocab_size))


def main() -> None:
    size, kernels = bytes_per_token(), CpuKernels("auto", "bfloat16", usable_cores())
    with LLM(MODEL, dtype="bfloat16", disable_speculation=True) as llm:

        def seconds(tokens: int) -> float:
            params, start = SamplingParams(max_tokens=tokens, temperature=0, ignore_eos=True), time.perf_counter()
            llm.generate("An account of my travels. Chapter one.", params, use_tqdm=False)
            return time.perf_counter() - start

        seconds(8)  # so that the prompt is cached in every run
        runs = [(TOKENS / (seconds(TOKENS + 1) - seconds(1)), kernels.limits(size)[0]) for _ in range(RUNS)]
    rates, limits = zip(*runs, strict=True)
    shares = sorted(rate * size / limit for rate, limit in runs)
    print(
        f"{kernels.name}: {statistics.median(rates):.1f} tokens/s, each reading {size / 1e6:.0f} MB, which is "
        f"{statistics.median(shares):.0%} ({shares[0]:.0%} to {shares[-1]:.0%}) "
        f"of {statistics.median(limits) / 1e9:.1f} GB/s"
    )


if __name__ == "__main__":
    main()
