"""A fleet on two cores: two replicas against one, prefill and decode apart against mixed, and the pause at a death."""

import asyncio
import contextlib
import itertools
import os
import statistics
import sys
import time
from collections.abc import Iterator

import aiohttp
import psutil
from processes import family
from roles import hub, replica, until_serving

from samebit.cli.bench.client import Server, measure
from samebit.cli.bench.launched import launched
from samebit.cli.bench.workloads import WORKLOADS, Body, Workload, random_ids

FLAGS = ["--model-path", "HuggingFaceTB/SmolLM2-135M-Instruct", "--threads", "1", "--max-total-tokens", "16384"]
FLAGS += ["--disable-speculation"]
STREAM = {"ignore_eos": True, "stream": True, "stream_options": {"include_usage": True}}
RUNS = 3
_ids = random_ids(40000)


def two_against_one() -> None:
    workload, rates = WORKLOADS["rollout"], {1: list[float](), 2: list[float]()}
    with launched(FLAGS) as (one, _), launched([*FLAGS, "--dp-size", "2"]) as (two, _):
        for _ in range(1 + RUNS):
            for size, url in (1, one), (2, two):
                run = asyncio.run(measure(Server("samebit", url), workload, workload.requests(_ids)))
                rates[size].append(run.tokens_per_second)
    alone, both = (statistics.median(values[1:]) for values in rates.values())
    print(f"rollout: {alone:.0f} tokens/s on one replica and {both:.0f} on two, {both / alone:.2f}x")


@contextlib.contextmanager
def on_a_core_each(*modes: str) -> Iterator[str]:
    with hub(FLAGS) as (url, address, _), contextlib.ExitStack() as stack:
        for core, mode in zip(sorted(os.sched_getaffinity(0)), modes, strict=False):
            stack.enter_context(replica(address, [*FLAGS, "--disaggregation-mode", mode], core))
        asyncio.run(until_serving(url, len(modes)))
        yield url


async def beside_long_prompts(url: str) -> tuple[float, float, float]:
    """Of four streams, while two clients send prompts of 2,048 tokens: the p50 and p99 gap, and those prompts' time."""
    server, waits = Server("samebit", url), list[float]()

    async def send_long() -> None:
        while True:
            body: Body = STREAM | {"prompt": _ids(2048), "max_tokens": 4}
            waits.extend((await measure(server, Workload(lambda _: [], 1), [body])).first_tokens)

    streams = [STREAM | {"prompt": _ids(32), "max_tokens": 1000} for _ in range(4)]
    decoding = asyncio.create_task(measure(server, Workload(lambda _: [], 4), streams))
    await asyncio.sleep(0.5)
    senders = [asyncio.create_task(send_long()) for _ in range(2)]
    gaps = statistics.quantiles((await decoding).gaps, n=100)
    for sender in senders:
        sender.cancel()
    return gaps[49], gaps[98], statistics.median(waits)


def split_against_mixed() -> None:
    with on_a_core_each("mixed", "mixed") as mixed, on_a_core_each("prefill", "decode") as split:
        runs = [[asyncio.run(beside_long_prompts(url)) for url in (mixed, split)] for _ in range(RUNS)]
    figures = [[*map(statistics.median, zip(*own, strict=True))] for own in zip(*runs, strict=True)]
    for name, (p50, p99, first_token) in zip(["mixed", "split"], figures, strict=True):
        print(f"{name}: gaps of {p50 * 1e3:.0f} ms and p99 {p99 * 1e3:.0f} ms; a long prompt takes {first_token:.2f} s")
    print(f"the split's p99 is {figures[1][1] / figures[0][1]:.3f} of the other")


async def pause_at_a_death(url: str, pids: list[int], role: str) -> tuple[float, float]:
    """A stream's longest gap if that process of its replica is killed after 1,000 + 50 tokens, and their prefill."""
    await until_serving(url, 2)
    async with aiohttp.ClientSession(url) as client:
        began = time.perf_counter()
        await client.post("/v1/completions", json={"prompt": _ids(1050), "max_tokens": 1})
        recomputing, times = time.perf_counter() - began, list[float]()
        async with client.post("/v1/completions", json=STREAM | {"prompt": _ids(1000), "max_tokens": 100}) as response:
            async for line in response.content:
                times += [time.perf_counter()] * line.startswith(b"data: {")
                if len(times) == 50 and line.strip():
                    _busiest(pids, role).kill()
    return max(later - earlier for earlier, later in itertools.pairwise(times)), recomputing


def _busiest(pids: list[int], role: str) -> psutil.Process:
    """That process of the replica whose scheduler is running."""
    schedulers = [one for pid in pids for one in family(pid) if one.cmdline()[-1] == "samebit.scheduler.process"]
    parent = max(schedulers, key=lambda one: one.cpu_percent(0.05)).parent()
    assert parent is not None
    return next((one for one in parent.children() if role in one.cmdline()[-1]), parent)


def failover() -> None:
    with hub(FLAGS) as (url, address, _), contextlib.ExitStack() as stack:
        pids = [stack.enter_context(replica(address, FLAGS))]
        for role in "scheduler", "detokenizer", "parent":
            pids = [pid for pid in pids if psutil.Process(pid).children()] + [
                stack.enter_context(replica(address, FLAGS))
            ]
            pause, recomputing = asyncio.run(pause_at_a_death(url, pids, role))
            print(f"killing the {role}: a pause of {pause:.2f} s, of which computing again takes {recomputing:.2f} s")
            time.sleep(2)


if __name__ == "__main__":
    for part in two_against_one, split_against_mixed, failover:
        if "".join(sys.argv[1:]) in part.__name__:
            part()
