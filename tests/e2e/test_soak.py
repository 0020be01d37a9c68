"""Mixed traffic on a real server with a small pool, from clients that also leave, stall and send nonsense.

`make soak` sends 10,000 requests, and `make test-slow` 1,000. The model is tiny, so that the server is what is busy.
A second test sends them to three replicas, which are killed in turn all the while. `make test-slow` sends 300 of those.
"""

import asyncio
import base64
import contextlib
import hashlib
import io
import json
import math
import multiprocessing
import random
import re
import socket
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import aiohttp
import psutil
import pytest
from costly_requests import costly_requests
from processes import megabytes

from samebit.frontend.app import _ROUTES

from support.adapters import peft_adapter
from support.client import (
    CHAT,
    COMPLETIONS,
    GENERATE,
    TOKENS,
    fold,
    fold_frames,
    metrics,
    open_request,
    until_metric,
    whole,
)
from support.fleet import until_serving
from support.link import Link
from support.models import save, tiny_llama
from support.scripted import TEMPLATE
from support.server import children_of, launch, watching
from support.trainer import trainer_process

pytestmark = pytest.mark.slow
GROWTH = 1.05  # of the memory after the warm-up
AT_ONCE, WARM_UP, POOL_TOKENS, CLIENT_TIMEOUT, HANG_SECONDS = 48, 1000, 1024, 3, 120
FLAGS = ["--threads", 1, "--max-total-tokens", POOL_TOKENS, "--max-running-requests", 16, "--chunked-prefill-size", 64]
FLAGS += ["--max-queued-requests", 28, "--client-timeout", CLIENT_TIMEOUT, "--chat-template", TEMPLATE]
FLAGS += ["--max-loras", 2]
ADAPTERS = "a", "b", "c"
COSTLY_SECONDS = 10
REPLICAS = 3
CONDUCT = {"reads": 80, "leaves": 10, "stalls": 5, "invalid": 5}
SIDE_ROUTES = ["/health", "/health_generate", "/ready", "/metrics", "/v1/models", "/model_info", "/server_info"]
SIDE_ROUTES += ["/get_model_info", "/get_server_info", "/tokenizer_info", "/flush_cache"]
SIDE_ROUTES += ["/live", "/get_weight_version", "/v1/loads", "/get_load"]
# vLLM's, in an order that leaves the answers as they are, and the status of each.
VLLM_CALLS = [
    *(("GET", path, {}, 200) for path in ("/version", "/openapi.json", "/get_world_size", "/weight_info")),
    ("POST", "/pause?mode=keep&clear_cache=false", {}, 200),
    ("GET", "/is_paused", {}, 200),
    ("POST", "/release_kv_cache_memory", {}, 200),
    ("POST", "/sleep?mode=keep", {}, 200),
    ("GET", "/is_sleeping", {}, 200),
    ("POST", "/wake_up", {}, 200),
    ("POST", "/resume", {}, 200),
    ("POST", "/reset_prefix_cache?reset_running_requests=true", {}, 200),
    ("POST", "/abort_requests", {"request_ids": ["nobody"]}, 200),
    ("POST", "/update_weight_version", {"new_version": "default"}, 200),
    ("POST", "/weight_checker", {"action": "checksum"}, 200),
    ("POST", "/weights_checker", {}, 200),
    ("POST", "/init_weight_transfer_engine", {"init_info": {}}, 400),
    ("POST", "/start_weight_update", {}, 200),
    ("POST", "/finish_weight_update", {}, 200),
    ("POST", "/shutdown_weight_transfer_engine", {}, 200),
    ("POST", "/start_draft_weight_update", {}, 400),
    ("POST", "/init_broadcaster", {}, 400),
    ("POST", "/collective_rpc", {"method": "reload_weights"}, 400),
    ("POST", "/finish_session", {}, 200),
]
WORDS = ["Sea", "weed", " tea", "Salt", " marsh", " is", " green", ".", "€", "🌊"]


@dataclass
class Case:
    route: str
    body: dict
    conduct: str
    chance: float  # for what its conduct leaves open
    answer: object = None


def random_case(rng):
    [conduct] = rng.choices(list(CONDUCT), CONDUCT.values())
    text = "".join(random.Random(rng.randrange(6)).choices(WORDS, k=30)[: rng.randrange(31)] + rng.choices(WORDS, k=3))
    length, alternatives = rng.choice([1, 4, 12, 40]), rng.choice([0, 2])
    sampling = {"n": rng.choice([1, 1, 1, 4]), "temperature": rng.choice([0, 0.7, 1])} | rng.choice(
        [{}, {"top_p": 0.8}, {"stop": ["e", "€"]}, {"presence_penalty": 1}, {"ignore_eos": True}]
    )
    if conduct == "stalls":  # more than the system's buffers hold
        length, alternatives, sampling = 150, 20, {"n": 4, "ignore_eos": True}
    seed, common = rng.randrange(2**40), {"stream": rng.random() < 0.5, "priority": rng.choice([0] * 8 + [-1, 1])}
    vllm = sampling | {"seed": seed, "max_tokens": length}
    shaped = {"regex": "[a-z]{3,9}"} if rng.random() < 0.1 and "ignore_eos" not in sampling else {}
    native = sampling | shaped | {"sampling_seed": seed, "max_new_tokens": length}
    scored = {"return_logprob": True, "top_logprobs_num": alternatives, "logprob_start_len": rng.choice([-1, 0])}
    messages, prompts = [{"role": "user", "content": text}], [text, text[::-1]][: rng.choice([1, 1, 2])]
    bodies = {
        COMPLETIONS: common | vllm | shaped | {"prompt": prompts, "logprobs": alternatives, "echo": rng.random() < 0.3},
        CHAT: common | vllm | shaped | {"messages": messages, "logprobs": True, "top_logprobs": alternatives},
        GENERATE: common | scored | {"text": prompts, "sampling_params": native},
        TOKENS: common | {"token_ids": list(text.encode()), "sampling_params": vllm | {"logprobs": alternatives}},
        "/tokenize": {"prompt": text},
        "/detokenize": {"tokens": list(text.encode())},
    }
    [route] = rng.choices(list(bodies), [10, 10, 10, 10, *[conduct != "stalls"] * 2])
    if "stream" in bodies[route] and rng.random() < 0.3:
        bodies[route]["lora_path" if route == GENERATE else "model"] = rng.choice(ADAPTERS)
    return Case(route, bodies[route], conduct, rng.random())


def spoiled(case):
    text = json.dumps(case.body)
    [source] = {"prompt", "messages", "text", "token_ids", "tokens"} & set(case.body)
    wrong = [json.dumps(case.body | change) for change in ({source: [10**9]}, {source: 5}, {"suffix": "x"})]
    options = [text[: len(text) // 2], "[" * 5000, "null", text.replace(":", "="), *wrong]
    return options[int(case.chance * len(options))].encode()


def essence(case, text):
    """What the promise covers of a response, whether or not it was streamed."""
    if not text.startswith("data: "):
        reply = json.loads(text)
    else:
        *frames, done, _ = text.split("\n\n")
        assert done == "data: [DONE]"
        events = [json.loads(frame.removeprefix("data: ")) for frame in frames]
        assert not any("error" in event for event in events), events[-1]
        reply = fold_frames(events, cumulative=True) if case.route == GENERATE else {"choices": fold(events)}
    if case.route == GENERATE:
        for one in reply:
            for name in "id", "cached_tokens", "e2e_latency":
                del one["meta_info"][name]
        return reply
    return reply.get("choices", reply)


class Clients:
    def __init__(self, server, client, stalling, trainer, parser):
        self.server, self.client, self.stalling, self.seen = server, client, stalling, Counter()
        self.link, self.training, self.parser = Link(client, trainer), asyncio.Lock(), parser

    async def send_all(self, cases, group):
        queue = iter(cases)

        async def work():
            for case in queue:
                async with asyncio.timeout(HANG_SECONDS):
                    while not await getattr(self, case.conduct)(case):
                        self.seen["429s, sent again"] += 1
                        await asyncio.sleep(0.05)
                    if case.chance < 0.1:
                        await self.side_route(case)
                if case.chance < 0.01:
                    await self.train()

        await self.link.join(group)
        await asyncio.gather(self.costly(rounds=1 + len(cases) // 2500), *(work() for _ in range(AT_ONCE)))
        await self.leave(group)

    async def leave(self, group):
        # The group's process must not count in the memory that the 5% is taken of.
        with watching(children_of(children_of(self.server.process.pid)["scheduler"], r"\.(receiver)")) as ended:
            await whole(self.client, "/destroy_weights_update_group", group_name=group)
            assert ended(30)

    async def costly(self, rounds):
        """Each is served or names a limit, unless it is so slow that its client leaves."""
        for name, (route, body) in [*costly_requests(stream_tokens=POOL_TOKENS - 50).items()] * rounds:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(COSTLY_SECONDS):
                    while (reply := await self.drained(route, body))[0] == 429:  # noqa: ASYNC110
                        await asyncio.sleep(0.05)
                    assert reply[0] == 200 or (reply[0] == 400 and re.search(rb"\(--|max is \d", reply[1])), (
                        name,
                        reply,
                    )
                    self.seen["costly ones that ended"] += 1

    async def drained(self, route, body):
        """The status, and the end of the body."""
        async with self.client.post(route, data=io.BytesIO(body)) as response:
            return response.status, [part[-1000:] async for part in response.content.iter_any()][-1]

    async def side_route(self, case):
        path = SIDE_ROUTES[int(case.chance * 10 * len(SIDE_ROUTES))]
        async with self.client.get(path) as response:
            assert response.status == 200 or (path, response.status) == ("/flush_cache", 400)
        async with self.client.post("/abort_request", json={"rid": "nobody"}) as response:
            assert response.status == 200

    async def train(self):
        """The weights and their version stay the same, so the answers must too."""
        async with self.training, asyncio.timeout(HANG_SECONDS):  # dozens may be queued for their turn
            await whole(self.client, "/pause_generation", mode="retract")
            await whole(self.client, "/release_memory_occupation")
            folder = (await (await self.client.get("/model_info")).json())["model_path"]
            await whole(self.client, "/update_weights_from_disk", model_path=folder, weight_version="default")
            await whole(self.client, "/resume_memory_occupation")
            await whole(self.client, "/continue_generation")
            await self.push(Path(folder))
            async with self.client.post("/update_weights_from_tensor", json={}) as response:
                assert response.status == 400
            await self.change_adapters(Path(folder))
            await whole(self.client, "/update_weights", weight_dir=folder, weight_version="default")
            for method, path, body, status in VLLM_CALLS:
                async with self.client.request(method, path, json=body or None) as response:
                    assert response.status == status, (path, await response.text())
        self.seen["weight updates"] += 3

    async def push(self, folder):
        await whole(self.client, "/begin_weight_update")
        await self.link.push(folder)
        await whole(self.client, "/end_weight_update", weight_version="default")

    async def change_adapters(self, folder):
        """One that is in use is replaced by itself, and others come and go."""
        await whole(self.client, "/load_lora_adapter", lora_name="a", lora_path=str(folder / "a"), load_inplace=True)
        config = json.loads((folder / "d" / "adapter_config.json").read_text())
        data = base64.b64encode((folder / "d" / "adapter_model.safetensors").read_bytes()).decode()
        calls = {
            "/v1/load_lora_adapter": {"lora_path": str(folder / "d")},
            "/skyrl/v1/load_lora_adapter": {"lora_path": str(folder / "d")},
            "/unload_lora_adapter": {},
            "/load_lora_adapter_from_tensors": {"config_dict": config, "serialized_named_tensors": data},
            "/v1/unload_lora_adapter": {},
        }
        for route, body in calls.items():
            async with self.client.post(route, json=body | {"lora_name": "passing"}) as response:
                assert response.status == 200, await response.text()

    # Each of these returns False for a 429.
    async def reads(self, case):
        async with self.client.post(case.route, json=case.body) as response:
            text = await response.text()
        assert response.status in (200, 429), text
        if response.status == 200:
            case.answer = digest(case, text)
        return response.status == 200

    async def invalid(self, case):
        async with self.client.post(case.route, data=spoiled(case)) as response:
            assert response.status in (400, 429) and (await response.json())["error"]["message"]
        self.seen["refused"] += response.status == 400
        return response.status == 400

    async def leaves(self, case):
        data = json.dumps(case.body).encode()
        sent = data[:20] if case.chance < 0.1 else data
        reader, writer = await open_request(self.server.port, case.route, sent, len(data))
        if case.chance > 0.5:
            assert (await reader.readline()).split()[1] in (b"200", b"429")
        else:
            await asyncio.sleep(case.chance / 10)
        writer.transport.abort()
        self.seen["left"] += 1
        return True

    async def stalls(self, case):
        """For less than the server's patience, or for more. Then the answer is whole, or plainly broken."""
        async with self.stalling.post(case.route, json=case.body) as response:
            if response.status == 429:
                return False
            assert response.status == 200
            await asyncio.sleep(0.5 if case.chance < 0.5 else 2 * CLIENT_TIMEOUT)
            try:
                text = await response.text()
            except aiohttp.ClientError:
                assert case.chance >= 0.5, "it was cut off too soon"
                self.seen["cut off"] += 1
                return True
        self.seen["stalled and went on"] += 1
        # This can take seconds. In this process, it would stall the other clients beyond the server's patience.
        case.answer = await asyncio.wrap_future(self.parser.submit(digest, case, text))
        return True


class FleetClients(Clients):
    """A trainer's call may fail with the replica that takes it, so none is killed during one."""

    async def send_all(self, cases, group):
        killing = asyncio.create_task(self.kill_replicas())
        await super().send_all(cases, group)
        for number in range(len(SIDE_ROUTES)):  # too few cases may have come by them
            await self.side_route(Case("", {}, "", (number + 0.5) / 10 / len(SIDE_ROUTES)))
        assert killing.cancel(), killing.exception()

    async def kill_replicas(self):
        rng = random.Random(0)
        while True:
            await until_serving(self.client, REPLICAS)
            async with self.training:
                losses = (await metrics(self.client))["samebit:replica_losses_total"].value
                if not losses:  # in a short run, the later kills may all find their replicas idle
                    await self.until_all_are_busy()
                rng.choice(psutil.Process(self.server.process.pid).children()).kill()
                await until_metric(self.client, "samebit:replica_losses_total", losses + 1)
            await asyncio.sleep(rng.uniform(2, 4))

    async def until_all_are_busy(self):
        while True:
            text = await (await self.client.get("/metrics")).text()
            if min(map(float, re.findall(r"^samebit:replica_running_choices\S* (\S+)", text, re.MULTILINE))) > 1:
                return

    async def train(self):
        if not self.training.locked():  # or the next kill would have to queue behind dozens
            await super().train()

    async def push(self, folder):
        """The replica that was in the group may have gone."""
        if (await self.client.post("/begin_weight_update", json={"group_name": self.link.group})).status == 400:
            await self.link.join(f"{self.link.group}+")
        await super().push(folder)

    async def leave(self, group):
        async with self.client.post("/destroy_weights_update_group", json={"group_name": group}) as response:
            assert response.status in (200, 400)


def digest(case, text):
    """Floats are written with all their digits, so equal digests are equal bits."""
    return hashlib.sha256(json.dumps(essence(case, text), sort_keys=True).encode()).digest()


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
