"""A fleet on two cores: two replicas against one, prefill and decode apart against mixed, and the pause at a death."""

import asyncio
import contextlib
import dataclasses
import itertools
import os
import statistics
import sys
import time
import urllib.request
from collections.abc import Iterator

import aiohttp
import psutil
from processes import family
from roles import hub, replica, until_serving

from samebit.cli.bench.client import Server, measure
from samebit.cli.bench.launched import launched
from samebit.cli.bench.workloads import WORKLOADS, random_ids

FLAGS = ["--model-path", "HuggingFaceTB/SmolLM2-135M-Instruct", "--threads", "1", "--max-total-tokens", "16384"]
FLAGS += ["--disable-speculation"]
STREAM = {"ignore_eos": True, "stream": True, "stream_options": {"include_usage": True}}
RUNS, SECONDS = 3, 20
_ids = random_ids(40000)


def tokens_per_second(url: str, rollouts: int) -> float:
    """Of so many `rollout` workloads at once."""
    urllib.request.urlopen(f"{url}/flush_cache")  # or each run would touch new pages of the pool
    one = WORKLOADS["rollout"]
    bodies = [body for _ in range(rollouts) for body in one.requests(_ids)]
    workload = dataclasses.replace(one, concurrency=rollouts * one.concurrency)
    return asyncio.run(measure(Server("samebit", url), workload, bodies)).tokens_per_second


def two_against_one() -> None:
    with launched(FLAGS) as (one, _), launched([*FLAGS, "--dp-size", "2"]) as (two, _):
        _, *runs = ([tokens_per_second(*case) for case in ((one, 1), (two, 1), (two, 2))] for _ in range(1 + 3 * RUNS))
    alone, shared, each = map(statistics.median, zip(*runs, strict=True))
    print(f"rollout: {alone:.0f} tokens/s on one replica, and {shared:.0f} on two ({shared / alone:.2f}x)")
    print(f"with a rollout for each replica: {each:.0f} tokens/s ({each / alone:.2f}x)")


@contextlib.contextmanager
def on_a_core_each(*modes: str) -> Iterator[str]:
    with hub(FLAGS) as (url, address, _), contextlib.ExitStack() as stack:
        for core, mode in zip(sorted(os.sched_getaffinity(0)), modes, strict=False):
            stack.enter_context(replica(address, [*FLAGS, "--disaggregation-mode", mode], core))
        asyncio.run(until_serving(url, len(modes)))
        yield url


async def beside_long_prompts(url: str) -> tuple[float, float, float]:
    """Of four streams, while two clients send prompts of 2,048 tokens: the p50 and p99 gap, and those prompts' time."""
    gaps, waits = list[float](), list[float]()

    async def read_streams() -> None:
        while True:
            body, last = STREAM | {"prompt": _ids(32), "max_tokens": 256}, None
            async with client.post("/v1/completions", json=body) as response:
                async for line in response.content:
                    if b'"text"' in line:
                        now = time.perf_counter()
                        gaps.extend([now - last] if last else [])
                        last = now

    async def send_long_prompts() -> None:
        while True:
            began = time.perf_counter()
            await client.post("/v1/completions", json={"prompt": _ids(2048), "max_tokens": 4})
            waits.append(time.perf_counter() - began)

    async with aiohttp.ClientSession(url, raise_for_status=True) as client:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(SECONDS), asyncio.TaskGroup() as clients:
                for send in [read_streams] * 4 + [send_long_prompts] * 2:
                    clients.create_task(send())
    await asyncio.sleep(2)  # until its last step has ended
    return statistics.median(gaps), statistics.quantiles(gaps, n=100, method="inclusive")[98], statistics.median(waits)


def split_against_mixed() -> None:
    with on_a_core_each("mixed", "mixed") as mixed, on_a_core_each("prefill", "decode") as split:
        runs = [[asyncio.run(beside_long_prompts(url)) for url in (mixed, split)] for _ in range(RUNS)]
    figures = [[*map(statistics.median, zip(*own, strict=True))] for own in zip(*runs, strict=True)]
    for name, (p50, p99, first_token) in zip(["mixed", "split"], figures, strict=True):
        print(f"{name}: gaps of {p50 * 1e3:.0f} ms and p99 {p99 * 1e3:.0f} ms; a long prompt takes {first_token:.2f} s")
    print(f"the split's p99 is {figures[1][1] / figures[0][1]:.3f} of the other")


async def pause_at_a_death(url: str, role: str) -> tuple[float, float]:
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
                    _busiest(role).kill()
        async with client.get("/server_info") as response:
            assert (await response.json())["dp_size"] == 1
    return max(later - earlier for earlier, later in itertools.pairwise(times)), recomputing


def _busiest(role: str) -> psutil.Process:
    """That process of the replica whose scheduler is running."""
    living = (one for one in family(os.getpid()) if one.status() != psutil.STATUS_ZOMBIE)
    schedulers = [one for one in living if "samebit.scheduler.process" in one.cmdline()]
    parent = max(schedulers, key=lambda one: one.cpu_percent(0.05)).parent()
    assert parent is not None
    return next((one for one in parent.children() if role in one.cmdline()[-1]), parent)


def failover() -> None:
    with hub(FLAGS) as (url, address, _), contextlib.ExitStack() as stack:
        stack.enter_context(replica(address, FLAGS))
        for role in "scheduler", "detokenizer", "parent":
            stack.enter_context(replica(address, FLAGS))
            pause, recomputing = asyncio.run(pause_at_a_death(url, role))
            print(f"killing the {role}: a pause of {pause:.2f} s, of which computing again takes {recomputing:.2f} s")


if __name__ == "__main__":
    for part in two_against_one, split_against_mixed, failover:
        if "".join(sys.argv[1:]) in part.__name__:
            part()
