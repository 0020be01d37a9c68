"""Mixed traffic on a real server with a small pool, from clients that also leave, stall and send nonsense.

`make soak` sends 10,000 requests, and `make test-slow` 1,000. The model is tiny, so that the server is what is busy.
A second test sends them to three replicas, which are killed in turn all the while. `make test-slow` sends 300 of those.
"""

import asyncio
import contextlib
import math
import multiprocessing
import random
import socket
import time
from concurrent.futures import ProcessPoolExecutor

import aiohttp
import pytest
from processes import megabytes

from samebit.frontend.app import _ROUTES

from support.adapters import peft_adapter
from support.client import COMPLETIONS, metrics, until_metric
from support.models import save, tiny_llama
from support.scripted import TEMPLATE
from support.server import launch
from support.soak_cases import ADAPTERS, Case, random_case
from support.soak_clients import CLIENT_TIMEOUT, POOL_TOKENS, REPLICAS, Clients, FleetClients
from support.trainer import trainer_process

pytestmark = pytest.mark.slow
GROWTH = 1.05  # of the memory after the warm-up
WARM_UP = 1000
FLAGS = ["--threads", 1, "--max-total-tokens", POOL_TOKENS, "--max-running-requests", 16, "--chunked-prefill-size", 64]
FLAGS += ["--max-queued-requests", 28, "--client-timeout", CLIENT_TIMEOUT, "--chat-template", TEMPLATE]
FLAGS += ["--max-loras", 2]


def small_buffer(address):
    connection = socket.socket(*address[:3])
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    return connection


async def idle_megabytes(server, client, expected=math.inf):
    """Housekeeping rests 100 times as long as it took, so it gets more time to come down to what is `expected`."""
    for name in "vllm:num_requests_running", "vllm:num_requests_waiting", "vllm:kv_cache_usage_perc":
        await until_metric(client, name, 0)
    for _ in range(12):
        await asyncio.sleep(5)
        if (used := megabytes(server.process.pid, "status", "VmRSS")) <= expected:
            break
    return used


@contextlib.asynccontextmanager
async def soaked(folder, *flags):
    """Yields the arguments of Clients, and the routes that have been called."""
    called = set()

    async def record(request, send):
        called.add(request.url.path)
        return await send(request)

    save(model := tiny_llama(max_position_embeddings=2048), folder)
    for seed, name in enumerate([*ADAPTERS, "d"]):
        peft_adapter(model, folder / name, seed)
    with (
        launch(folder, *FLAGS, *flags, "--lora-paths", *(f"{name}={folder / name}" for name in ADAPTERS)) as server,
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as parser,
    ):
        narrow = aiohttp.TCPConnector(socket_factory=small_buffer, force_close=True)
        async with (
            trainer_process() as trainer,
            server.client(middlewares=[record]) as client,
            aiohttp.ClientSession(server.url, connector=narrow, read_bufsize=4096) as stalling,
        ):
            yield (server, client, stalling, trainer, parser), called


async def replay(clients, cases):
    """Returns how many had an answer, each of which must equal that of its request alone."""
    # No request is open, and one prompt can have every page.
    assert (await clients.client.post("/flush_cache?timeout=30")).status == 200
    assert await clients.reads(Case(COMPLETIONS, {"prompt": [1] * POOL_TOKENS, "max_tokens": 0}, "reads", 0))
    answered = [case for case in cases if case.answer is not None]
    for number, case in enumerate(answered):
        cold = {"stream": False, "cache_salt": str(number)} if "stream" in case.body else {}
        solo = Case(case.route, case.body | cold, "reads", 0)
        assert await clients.reads(solo) and solo.answer == case.answer, case
    return len(answered)


@pytest.mark.timeout(3600)
async def test_soak(tmp_path, pytestconfig):
    rng, began = random.Random(0), time.monotonic()
    warm_up, cases = (
        [random_case(rng) for _ in range(count)] for count in (WARM_UP, pytestconfig.option.soak_requests or 1000)
    )
    async with soaked(tmp_path) as (parts, called):
        server, client, *_ = parts
        await Clients(*parts).send_all(warm_up, "warm-up")
        before, clients = await idle_megabytes(server, client), Clients(*parts)
        called.clear()
        await clients.send_all(cases, "soak")
        assert called == {path for _, path, *_ in _ROUTES}
        after = await idle_megabytes(server, client, GROWTH * before)
        preemptions = (await metrics(client))["vllm:num_preemptions_total"].value
        answered = await replay(clients, cases)

    print(f"\n{len(cases)} requests after {WARM_UP} to warm up, in {time.monotonic() - began:.0f} s with the replays")
    print(f"{answered} answers equal their solo replays; {dict(clients.seen)}; {preemptions:.0f} preemptions")
    print(f"memory: {before:.0f} MB after the warm-up, and {after:.0f} MB at the end ({after / before - 1:+.1%})")
    assert len(clients.seen) == 7 and preemptions
    assert after <= GROWTH * before


@pytest.mark.timeout(3600)
async def test_soak_while_replicas_are_killed(tmp_path, pytestconfig):
    rng, began = random.Random(1), time.monotonic()
    cases = [random_case(rng) for _ in range(pytestconfig.option.soak_requests or 300)]
    async with soaked(tmp_path, "--dp-size", REPLICAS) as (parts, called):
        await (clients := FleetClients(*parts)).send_all(cases, "soak")
        assert called == {path for _, path, *_ in _ROUTES}
        seen = await metrics(clients.client)
        answered = await replay(clients, cases)

    kills, moved = (seen[f"samebit:{name}_total"].value for name in ("replica_losses", "moved_choices"))
    print(f"\n{len(cases)} requests to {REPLICAS} replicas, in {time.monotonic() - began:.0f} s with the replays")
    print(f"{answered} answers equal their solo replays; {kills:.0f} kills moved {moved:.0f} choices; {clients.seen}")
    assert kills and moved and not seen["samebit:crashing_requests_total"].value
