"""How many tokens a second one tokenizer manager carries. It has a core to itself, and its replicas are scripted.

They give each choice a token with its logprob at a steady pace, over the real links. The pace rises until the manager
falls behind. Before that, a stream's reader gets an event for nearly every token.
"""

import asyncio
import contextlib
import multiprocessing
import os
import time
from collections.abc import Iterator
from dataclasses import dataclass, field

import aiohttp
import msgspec
import psutil
import zmq
from roles import SECRET, hub, until_serving

from samebit.base.generation import TokenResult
from samebit.config.settings import Settings
from samebit.engine import prepare_model
from samebit.fleet.headers import FromReplica
from samebit.multihost.address import Address
from samebit.multihost.identity import identity_of
from samebit.multihost.sockets import Sockets
from samebit.protocol import messages as m
from samebit.protocol.fingerprint import Fingerprint

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
REPLICAS, STEP_SECONDS, TOKENS = 64, 0.02, 500
CHOICES = 256, 512, 1024, 2048
STATE = m.State("default", MODEL, FINGERPRINT := str(Fingerprint(1, "cpu", "bfloat16", "0" * 16, "0" * 32)))
_RESULTS = (m.pack_result(TokenResult(300, -1.25, 1)),)


@dataclass
class Scripted:
    socket: zmq.Socket[bytes]
    positions: dict[int, int] = field(default_factory=dict)  # of each request, which has one choice

    def step(self) -> Iterator[m.ToManager]:
        while self.socket.get(zmq.EVENTS) == zmq.POLLIN | zmq.POLLOUT:
            for message in msgspec.msgpack.decode(self.socket.recv_multipart()[1], type=list[m.ToScheduler]):
                yield from self._answer(message)
        for request, at in self.positions.items():
            made = "default", "0" * 32, False, FINGERPRINT
            chunk = m.Chunk(request, 0, at, at + 1, (300,), _RESULTS, " sea", (4 * at,), *made)
            yield chunk if at + 1 < TOKENS else msgspec.structs.replace(chunk, finish_reason="length")
        self.positions = {request: at + 1 for request, at in self.positions.items() if at + 1 < TOKENS}

    def _answer(self, message: m.ToScheduler) -> Iterator[m.ToManager]:
        match message:
            case m.Hello():
                info = m.RunnerInfo(1 << 16, 16, "scripted", "bfloat16", 1, "cpu", 512)
                yield m.Ready(message.session, info, STATE, "127.0.0.1:1")
            case m.Command():
                yield m.CommandResult(message.number, True, "", STATE, staged=STATE)
            case m.Generate():
                self.positions[message.request] = 0
                yield m.Prefilled(message.request, 0, 1, (), 0, (), "default", FINGERPRINT)


def run_replicas(address: str) -> None:
    settings = Settings(model_path=MODEL, role="tokenizer-manager")
    identity, sockets = identity_of(settings, prepare_model(settings)), Sockets(60, SECRET)
    replicas = [Scripted(sockets.connected(zmq.DEALER, Address.parse(address), False)) for _ in range(REPLICAS)]
    began = time.monotonic()
    for step in range(10**9):
        for number, replica in enumerate(replicas):
            header = FromReplica(number, identity, str(number), "mixed") if step % 12 == 0 else FromReplica(number)
            if (messages := [*replica.step()]) or header.identity:
                with contextlib.suppress(zmq.Again):
                    replica.socket.send_multipart([*map(msgspec.msgpack.encode, [header, messages])], zmq.DONTWAIT)
        time.sleep(max(0, began + step * STEP_SECONDS - time.monotonic()))


async def load(url: str, choices: int, stream: bool) -> int:
    """Returns how many events came."""
    body = {"max_tokens": TOKENS, "logprobs": 0, "stream": stream}
    async with aiohttp.ClientSession(url, connector=aiohttp.TCPConnector(limit=0)) as client:

        async def send(number: int) -> int:
            async with client.post("/v1/completions", json=body | {"prompt": [number]}, raise_for_status=True) as reply:
                return sum([part.count(b"data: {") async for part in reply.content.iter_any()])

        return sum(await asyncio.gather(*map(send, range(choices))))


def main() -> None:
    own, other, *_ = sorted(os.sched_getaffinity(0))
    with hub(["--model-path", MODEL, "--peer-timeout", "60"], own) as (url, address, pid):
        os.sched_setaffinity(0, {other})
        multiprocessing.Process(target=run_replicas, args=[address], daemon=True).start()
        asyncio.run(until_serving(url, REPLICAS))
        for stream in False, True:
            for choices in CHOICES:
                before, began = sum(psutil.Process(pid).cpu_times()[:2]), time.perf_counter()
                events, tokens = asyncio.run(load(url, choices, stream)), choices * TOKENS
                seconds, busy = time.perf_counter() - began, sum(psutil.Process(pid).cpu_times()[:2]) - before
                kind = f"streams, {tokens / events:.1f} tokens an event" if stream else "whole responses"
                rate = f"{tokens / seconds:,.0f} of {choices / STEP_SECONDS:,.0f} tokens/s"
                print(f"{choices} {kind}: {rate}, {busy / seconds:.0%} busy, {1e6 * busy / tokens:.1f} µs a token")


if __name__ == "__main__":
    main()
