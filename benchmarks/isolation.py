"""What a costly request does to a plain stream beside it, and to the server's memory.

The model is tiny, with SmolLM2's tokenizer, so that the server's own work is what shows.
"""

import asyncio
import contextlib
import io
import itertools
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

import aiohttp
import psutil
from costly_requests import bad_words, costly_requests
from processes import family
from shapes import TINY, write_shape

from samebit.cli.bench.launched import launched
from samebit.config.model_files import find_model

POOL = 32768
PATIENCE = 30  # seconds, after which the costly request's client leaves
PAIRS = 41  # with and without bad words; one pair is often a tenth off
PLAIN = {"prompt": "The tide", "ignore_eos": True, "seed": 1}
_Client = aiohttp.ClientSession


@contextlib.asynccontextmanager
async def plain_stream(client: _Client) -> AsyncIterator[list[float]]:
    """Yields the seconds between its events, as they come. It starts again whenever it ends."""
    gaps: list[float] = []

    async def read() -> None:
        last = None
        while True:
            async with client.post("/v1/completions", json=PLAIN | {"max_tokens": 500, "stream": True}) as response:
                async for _ in response.content.iter_any():
                    now = time.perf_counter()
                    gaps.extend([now - last] if last else [])
                    last = now

    reading = asyncio.create_task(read())
    await asyncio.sleep(0.3)
    gaps.clear()
    yield gaps
    assert not reading.done(), reading.exception()
    reading.cancel()


def peaks(pid: int) -> dict[int, float]:
    """In MB, of each process."""
    found = {}
    for process in family(pid):
        with contextlib.suppress(OSError, IndexError):  # it has just ended
            found[process.pid] = (
                int(Path(f"/proc/{process.pid}/status").read_text().split("VmHWM:")[1].split()[0]) / 1e3
            )
    return found


async def beside(client: _Client, pid: int, route: str, body: bytes) -> str:
    for process in family(pid):
        with contextlib.suppress(OSError):
            await asyncio.to_thread(Path(f"/proc/{process.pid}/clear_refs").write_text, "5")  # resets its peak
    before, growth = peaks(pid), 0.0

    async def ask() -> tuple[int, int, bytes]:
        async with client.post(route, data=io.BytesIO(body)) as response:
            error = await response.read() if response.status != 200 else b""
            return response.status, sum([len(part) async for part in response.content.iter_any()]), error

    async with plain_stream(client) as gaps:
        began, asking = time.perf_counter(), asyncio.create_task(ask())
        while not asking.done() and time.perf_counter() < began + PATIENCE:
            await asyncio.wait([asking], timeout=0.1)
            with contextlib.suppress(psutil.NoSuchProcess):  # a new process counts in full
                now = await asyncio.to_thread(peaks, pid)
                growth = max(growth, *(size - before.get(one, 0) for one, size in now.items()))
        status, size, error = ("left", 0, b"") if asking.cancel() else asking.result()
    outcome = f"{status} after {time.perf_counter() - began:.2f} s, {size / 1e6:.1f} MB"
    return (
        f"{outcome}; longest gap {max(gaps) * 1e3:.0f} ms; a process grew by {growth:.0f} MB {error[21:100].decode()}"
    )


async def seconds_per_token(client: _Client, tokens: int = 1000, **fields: Any) -> float:
    """From the 50th event on, so that admission does not count."""
    async with client.post("/v1/completions", json=PLAIN | {"max_tokens": tokens, "stream": True} | fields) as response:
        times = [time.perf_counter() async for line in response.content if line.startswith(b"data")]
    return (times[-1] - times[50]) / (tokens - 50)


async def beside_a_waiting_request(client: _Client, cached: int) -> float:
    """A long request holds a third of the pool, so one that needs the rest and more has to wait."""
    prefix = [*itertools.islice(itertools.cycle(range(300, 999)), cached)]
    async with client.post("/v1/completions", json={"prompt": prefix, "max_tokens": 0}) as response:
        assert response.status == 200
    waiting = {"prompt": prefix + [7] * (POOL - 16 - cached), "max_tokens": 1, "stream": True, "priority": 1}
    timing = asyncio.create_task(seconds_per_token(client, prompt=[9] * 64))
    await asyncio.sleep(0.01)
    async with client.post("/v1/completions", json=waiting):
        return await timing


async def measure(url: str, pid: int, only: str) -> None:
    async with aiohttp.ClientSession(url, timeout=aiohttp.ClientTimeout()) as client:
        await client.post("/v1/completions", json={"prompt": "a", "regex": "a"})  # the grammars' first process starts
        async with plain_stream(client) as gaps:
            await asyncio.sleep(10)
        print(f"alone: usual gap {statistics.median(gaps) * 1e3:.1f} ms, longest {max(gaps) * 1e3:.0f} ms")
        for name, (route, body) in costly_requests(stream_tokens=10000).items():
            if only in name:
                print(f"{name}: {await beside(client, pid, route, body)}", flush=True)
        if only in "ratios":
            words = bad_words()
            ratios = [
                await seconds_per_token(client, bad_words=words) / await seconds_per_token(client) for _ in range(PAIRS)
            ]
            print(f"a token with 1,024 bad words costs {statistics.median(ratios):.2f}x")
            ratios = [
                await beside_a_waiting_request(client, 16000) / await beside_a_waiting_request(client, 160)
                for _ in range(3)
            ]
            print(f"beside a waiting request with 16,000 tokens cached, not 160: {statistics.median(ratios):.2f}x")


def main() -> None:
    sys.setswitchinterval(0.0002)  # or the thread that reads the memory would add to the gaps
    with tempfile.TemporaryDirectory() as folder:
        write_shape("Llama-3.1-8B", Path(folder), **TINY | {"vocab_size": 49152, "eos_token_id": 2})
        shutil.copy(find_model("HuggingFaceTB/SmolLM2-135M-Instruct") / "tokenizer.json", folder)
        flags = ["--load-format", "dummy", "--max-total-tokens", str(POOL), "--disable-speculation"]
        with launched(["--model-path", folder, *flags]) as (url, pid):
            asyncio.run(measure(url, pid, only="".join(sys.argv[1:])))


if __name__ == "__main__":
    main()
