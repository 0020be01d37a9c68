"""An attached policy against transformers in float32: the time of a forward and backward pass, and its peak memory."""

import argparse
import multiprocessing
import re
import statistics
import time
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from samebit.training import attach, sequence_logprobs, token_logprobs

TEMPERATURE = 0.7
WAYS = {"transformers": None, "float32": "float32", "bfloat16": "bfloat16", "bfloat16, fused": "bfloat16"}


def load(model: str, way: str) -> Any:
    policy = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    return attach(policy, dtype) if (dtype := WAYS[way]) else policy


def step(policy: Any, way: str, shape: tuple[int, int]) -> float:
    """In seconds. There is no padding, which an attached policy would skip."""
    ids = torch.randint(policy.config.vocab_size, shape, generator=torch.Generator().manual_seed(0))
    policy.zero_grad()
    began = time.perf_counter()
    if way == "transformers":
        logits = policy(ids, use_cache=False).logits[:, :-1] / TEMPERATURE
        logprobs = logits.log_softmax(-1).gather(-1, ids[:, 1:, None])
        del logits
    elif way.endswith("fused"):
        logprobs, _ = sequence_logprobs(policy, ids, temperature=TEMPERATURE)
    else:
        logprobs = token_logprobs(policy(ids).logits[:, :-1], ids[:, 1:], TEMPERATURE)
    torch.autograd.backward(logprobs.mean())
    return time.perf_counter() - began


def peak_megabytes(model: str, way: str, shape: tuple[int, int], checkpointed: bool) -> float:
    """The most that a new process has resident, with the weights and their gradients."""
    policy = load(model, way)
    if checkpointed:
        policy.train().gradient_checkpointing_enable()
    step(policy, way, shape)
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024 / 1e6


def time_all(model: str, shapes: list[tuple[int, int]], runs: int) -> None:
    policies = {way: load(model, way) for way in WAYS}
    for way, policy in policies.items():
        step(policy, way, (1, 16))
    for shape in shapes:
        rounds = [{way: step(policy, way, shape) for way, policy in policies.items()} for _ in range(runs)]
        seconds = {way: statistics.median(one[way] for one in rounds) for way in WAYS}
        ratios = (f"{way} {seconds[way] / seconds['transformers']:.2f}x" for way in WAYS if WAYS[way])
        print(f"{shape[0]} x {shape[1]} tokens: transformers {seconds['transformers']:.2f} s", *ratios, sep="; ")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--time", nargs="*", default=["8x32", "8x128", "1x2048"], help="shapes of the batch")
    parser.add_argument("--memory", nargs="*", default=["4x1024"], help="shapes of the batch")
    parser.add_argument("--runs", type=int, default=3)
    options = parser.parse_args()

    def shapes(words: list[str]) -> list[tuple[int, int]]:
        return [(int(rows), int(length)) for rows, length in (word.split("x") for word in words)]

    if options.time:
        time_all(options.model, shapes(options.time), options.runs)
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for shape in shapes(options.memory):
            for checkpointed in False, True:
                ways = "transformers", "bfloat16, fused"
                peaks = (
                    f"{way} {pool.apply(peak_megabytes, (options.model, way, shape, checkpointed)):.0f} MB"
                    for way in ways
                )
                print(f"{shape[0]} x {shape[1]} tokens{', checkpointed' * checkpointed}", *peaks, sep="; ")


if __name__ == "__main__":
    main()
