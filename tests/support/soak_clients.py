"""The soak's clients: those that read, leave, stall or send nonsense, and a trainer among them."""

import asyncio
import base64
import contextlib
import io
import json
import random
import re
from collections import Counter
from pathlib import Path

import aiohttp
import psutil
from costly_requests import costly_requests

from support.client import metrics, open_request, until_metric, whole
from support.fleet import until_serving
from support.link import Link
from support.server import children_of, watching
from support.soak_cases import Case, digest, spoiled

AT_ONCE, POOL_TOKENS, CLIENT_TIMEOUT, HANG_SECONDS = 48, 1024, 3, 120
COSTLY_SECONDS = 10
REPLICAS = 3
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
