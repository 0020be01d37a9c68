"""Starts samebit and measures its tokens per second, in alternation with any peers that are already running."""

import argparse
import asyncio
import contextlib
import json
import random
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator

import aiohttp
from workloads import WORKLOADS, Body, Workload


class WrongAnswer(Exception):
    pass


def count_tokens(body: Body, events: list[Body], counts_prompts: bool) -> int:
    """The work that came back. `events` is the one response, or a stream's events. A short answer is an error."""
    prompts = body["prompt"] if isinstance(body["prompt"][0], list) else [body["prompt"]]
    expected: int = len(prompts) * body.get("n", 1) * body["max_tokens"]
    generated = (events[-1].get("usage") or {}).get("completion_tokens")
    if generated != expected:
        raise WrongAnswer(f"expected {expected} output tokens and got {generated}: {str(events[-1])[:200]}")
    if "logprobs" not in body:
        return expected
    prompt_tokens = sum(map(len, prompts)) if body.get("echo") else 0
    logprobs = [choice.get("logprobs") or {} for event in events for choice in event["choices"]]
    scored = sum(len(entry.get("token_logprobs") or entry.get("content") or ()) for entry in logprobs)
    if scored != prompt_tokens + expected:
        raise WrongAnswer(f"expected {prompt_tokens + expected} logprobs and got {scored}")
    return prompt_tokens if counts_prompts else expected


async def _post(session: aiohttp.ClientSession, url: str, body: Body) -> list[Body]:
    async with session.post(f"{url}/v1/completions", json=body) as response:
        if response.status != 200:
            raise WrongAnswer(f"status {response.status}: {(await response.text())[:200]}")
        if not body.get("stream"):
            return [await response.json()]
        return [json.loads(line[5:]) async for line in response.content if line.startswith(b"data: {")]


async def _measure(url: str, model: str, workload: Workload, limit: int | None = None) -> float:
    bodies = workload.requests(random.Random())[:limit]
    slots = asyncio.Semaphore(workload.concurrency)
    async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=1800)) as session:

        async def send(body: Body) -> int:
            async with slots:
                return count_tokens(body, await _post(session, url, body | {"model": model}), workload.counts_prompts)

        start = time.perf_counter()
        counts = await asyncio.gather(*map(send, bodies))
        return sum(counts) / (time.perf_counter() - start)


def _compare(name: str, servers: dict[str, str], model: str, runs: int) -> str:
    rates: dict[str, list[float]] = {server: [] for server in servers}
    notes = []
    for run in range(runs + 1):
        for server in list(rates):
            try:
                rate = asyncio.run(_measure(servers[server], model, WORKLOADS[name], limit=None if run else 1))
            except (WrongAnswer, aiohttp.ClientError) as error:
                if server == "samebit":
                    raise
                notes.append(f"{server} failed ({error})")
                del rates[server]
            else:
                rates[server] += [rate] if run else []  # the first is a warm-up
    ours = statistics.median(rates["samebit"])
    figures = []
    for server, values in rates.items():
        median = statistics.median(values)
        ratio = "" if server == "samebit" else f", samebit is {ours / median:.2f}x"
        figures.append(f"{server} {median:.1f} ({min(values):.1f} to {max(values):.1f}){ratio}")
    return f"{name:8} " + " | ".join(figures + notes)


@contextlib.contextmanager
def _samebit(model: str, flags: list[str]) -> Iterator[str]:
    command = [sys.executable, "-P", "-m", "samebit.launch_server", "--model-path", model, "--port", "0", *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            assert server.stdout is not None
            ready = re.match(r"samebit is ready at (\S+) \(.*\)", server.stdout.readline())
            if ready is None:
                sys.exit("samebit did not start")
            print(ready[0])
            yield ready[1]
        finally:
            server.terminate()


def _peer(text: str) -> tuple[str, str]:
    name, url = text.split("=", 1)
    return name, url.rstrip("/").removesuffix("/v1")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to launch_server.", allow_abbrev=False)
    parser.add_argument("--model", required=True)
    parser.add_argument("--peer", type=_peer, action="append", default=[], metavar="NAME=URL")
    parser.add_argument("--workload", choices=list(WORKLOADS), action="append", help="default: all")
    parser.add_argument("--runs", type=int, default=3)
    arguments, flags = parser.parse_known_args()
    with _samebit(arguments.model, ["--max-total-tokens", "16384", *flags]) as url:
        print(f"Tokens per second: the median of {arguments.runs} runs, and their range.")
        for name in arguments.workload or WORKLOADS:
            print(_compare(name, {"samebit": url, **dict(arguments.peer)}, arguments.model, arguments.runs), flush=True)


if __name__ == "__main__":
    main()
