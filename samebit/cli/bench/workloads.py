"""The five workloads. Prompts are random token ids, drawn afresh for each run so that no cache carries over."""

import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

Body = dict[str, Any]
Ids = Callable[[int], list[int]]
"""Draws so many token ids."""

LOWEST_ID = 1000  # below it lie special tokens and single bytes

# Spelled out, since not every server's defaults are neutral.
_COMMON: Body = {"ignore_eos": True, "top_k": 0, "min_p": 0, "top_p": 1}
_STREAMED: Body = {"stream": True, "stream_options": {"include_usage": True}}


@dataclass(frozen=True)
class Workload:
    """A kind of traffic: its requests, and how many are open at once."""

    requests: Callable[[Ids], list[Body]]
    concurrency: int
    counts_prompts: bool = False  # otherwise it counts output tokens


def random_ids(highest: int) -> Ids:
    return lambda count: random.choices(range(LOWEST_ID, highest + 1), k=count)


def _single(ids: Ids) -> list[Body]:
    return [_COMMON | _STREAMED | {"prompt": ids(64), "max_tokens": 128, "temperature": 0} for _ in range(2)]


def _chat(ids: Ids) -> list[Body]:
    # The same lengths in every run, in an order that pairs long prompts with both long and short outputs.
    sizes = [(128 + 4 * (13 * i % 32), 64 + 2 * (7 * i % 32)) for i in range(32)]
    sampling = {"temperature": 0.8, "top_p": 0.9}
    return [_COMMON | _STREAMED | sampling | {"prompt": ids(size), "max_tokens": out} for size, out in sizes]


def _rollout(ids: Ids) -> list[Body]:
    sampling = {"n": 8, "max_tokens": 128, "temperature": 1, "logprobs": 1}
    return [_COMMON | sampling | {"prompt": ids(256)} for _ in range(4)]


def _long(ids: Ids) -> list[Body]:
    return [_COMMON | {"prompt": ids(3072), "n": 8, "max_tokens": 256, "temperature": 1, "logprobs": 1}]


def _score(ids: Ids) -> list[Body]:
    scoring = {"echo": True, "logprobs": 1, "max_tokens": 1, "temperature": 0}
    contexts = [ids(400) for _ in range(8)]
    return [_COMMON | scoring | {"prompt": [context + ids(8) for _ in range(4)]} for context in contexts]


WORKLOADS = {
    "single": Workload(_single, concurrency=1),
    "chat": Workload(_chat, concurrency=16),
    "rollout": Workload(_rollout, concurrency=4),
    "long": Workload(_long, concurrency=1),
    "score": Workload(_score, concurrency=2, counts_prompts=True),
}
