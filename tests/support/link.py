"""The calls by which a trainer's process sends its weights to a real server."""

import asyncio
import contextlib

import numpy as np
from safetensors.torch import load_file

from support.client import whole
from support.models import FILE
from support.server import launch
from support.trainer import trainer_process


class Link:
    """A server and a trainer in one group."""

    def __init__(self, client, trainer):
        self.client, self.trainer, self.group = client, trainer, None

    async def join(self, name, port_as=int, world_size=2, backend="gloo", **more):
        self.group, port = name, await self.trainer.ask("listen")
        body = {"master_address": "127.0.0.1", "master_port": port_as(port), "rank_offset": 1, "world_size": world_size}
        joining = whole(self.client, "/init_weights_update_group", **body, group_name=name, backend=backend, **more)
        await asyncio.gather(joining, self.trainer.ask("join", name, world_size, backend))

    async def push(self, folder, buckets=3, **more):
        tensors = load_file(folder / FILE)
        for names in np.array_split(list(tensors), buckets):
            reply = await self.send(folder, {str(name): tensors[name] for name in names}, **more)
            assert reply["success"], reply

    async def send(self, folder, announced, sent=None, **more):
        body = {
            "names": list(announced),
            "dtypes": [str(tensor.dtype).removeprefix("torch.") for tensor in announced.values()],
            "shapes": [tensor.shape for tensor in announced.values()],
            "group_name": self.group,
        }
        response, _ = await asyncio.gather(
            self.client.post("/update_weights_from_distributed", json=body | more),
            self.trainer.ask("broadcast", str(folder / FILE), list(announced) if sent is None else sent),
        )
        return await response.json()


@contextlib.asynccontextmanager
async def linked(folder, *flags):
    async with trainer_process() as trainer:
        with launch(folder, *flags) as server:
            async with server.client() as client:
                yield server, client, Link(client, trainer)
