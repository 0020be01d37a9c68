"""A trainer's end of a group, made as slime and AReaL make theirs. Unlike send_weights, it can be told to misbehave."""

import asyncio
import contextlib
import json
import os
import socket
import sys

import torch
from safetensors.torch import load_file
from torch.distributed import distributed_c10d as c10d


class Trainer:
    def __init__(self, process):
        self.process = process

    async def ask(self, *order):
        self.process.stdin.write(json.dumps(order).encode() + b"\n")
        return json.loads(await self.process.stdout.readline())


@contextlib.asynccontextmanager
async def trainer_process():
    pipe = asyncio.subprocess.PIPE
    process = await asyncio.create_subprocess_exec(sys.executable, "-P", __file__, stdin=pipe, stdout=pipe)
    try:
        yield Trainer(process)
    finally:
        with contextlib.suppress(ProcessLookupError):
            process.kill()
        await process.communicate()


def serve_orders(answers):
    os.dup2(2, 1)  # gloo greets on stdout
    # NCCL refuses two members on one card, unless it takes them for two hosts.
    os.environ.update(NCCL_CUMEM_ENABLE="0", NCCL_NVLS_ENABLE="0", NCCL_HOSTID="trainer")
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    for line in sys.stdin:
        answer = None
        match json.loads(line):
            case ["listen"]:
                listener = socket.create_server(("127.0.0.1", 0))
                answer = listener.getsockname()[1]
            case ["join", name, size, backend]:
                device = "cuda" if backend == "nccl" else "cpu"
                port, handle = listener.getsockname()[1], listener.detach()
                store = c10d.PrefixStore(
                    name, torch.distributed.TCPStore("127.0.0.1", port, size, True, master_listen_fd=handle)
                )
                timeout = c10d.default_pg_timeout
                group, _ = c10d._new_process_group_helper(
                    size, 0, [], c10d.Backend(backend), store, name, timeout=timeout
                )
                c10d._world.pg_group_ranks[group] = {rank: rank for rank in range(size)}
            case ["broadcast", path, names]:
                tensors = load_file(path, device)
                for work in [torch.distributed.broadcast(tensors[name], 0, group, async_op=True) for name in names]:
                    with contextlib.suppress(RuntimeError):  # the server has left
                        work.wait()
        print(json.dumps(answer), file=answers, flush=True)


if __name__ == "__main__":
    serve_orders(os.fdopen(os.dup(1), "w"))
