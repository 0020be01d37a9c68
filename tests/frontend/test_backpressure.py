"""A full queue, clients that stall, and large work beside small."""

import asyncio
import contextlib
import gc
import json
import sys
import threading

import pytest

from samebit.cli.heap_trim import trim_heap
from samebit.frontend.routes import generate
from samebit.frontend.routes.completions import _Completion
from samebit.frontend.transport import context
from samebit.processes.ipc import IpcLink
from samebit.protocol.messages import Abort
from samebit.tokenizer_manager.chat_template import ChatTemplate
from samebit.tokenizer_manager.stream import OutputStream
from samebit.tokenizer_manager.tokenizer import Tokenizer

from support.client import CHAT, COMPLETIONS, GENERATE, events, open_request, until, whole
from support.scripted import Ring

BODY = {"prompt": "Sea", "max_tokens": 3, "seed": 1, "ignore_eos": True}
LARGE = BODY | {"n": 24, "max_tokens": 600, "logprobs": 20, "return_tokens_as_token_ids": True}  # 10 MB


@pytest.mark.parametrize(
    ("settings", "held", "named"),
    [
        ({"max_running_requests": 1, "max_queued_requests": 2}, [BODY] * 3, "--max-queued-requests 2"),
        ({"max_queued_bytes": 1000}, [BODY, BODY | {"user": "x" * 5000}], "--max-queued-bytes 1000"),
        ({"max_queued_bytes": 1000}, [BODY | {"n": 70}], "--max-queued-bytes 1000"),
    ],
)
async def test_a_full_queue_answers_429_and_can_still_be_watched_and_emptied(settings, held, named):
    ring = Ring(**settings)
    ring.steps_per_turn = 0
    async with ring.serve() as client:
        asking = []
        for body in held:
            asking.append(asyncio.create_task(whole(client, **body)))
            await until(lambda: len(ring.manager.requests) == len(asking))
        response = await client.post(COMPLETIONS, json=BODY)
        assert (response.status, response.headers["Retry-After"]) == (429, "1")
        assert named in (await response.json())["error"]["message"]
        for path in "/health", "/ready", "/metrics", "/v1/models":
            assert (await client.get(path)).status == 200
        assert (await client.post("/abort_request", json={"abort_all": True})).status == 200
        await asyncio.gather(*asking)
        await until(lambda: ring.load_limit.requests == 0)
        ring.steps_per_turn = 1
        await whole(client, **BODY)


async def test_bodies_that_arrive_side_by_side_are_bounded_too():
    ring = Ring(max_queued_bytes=1000)
    async with ring.serve() as client:
        connections = [await open_request(client.port, COMPLETIONS, b"", length=9000) for _ in range(2)]
        await until(lambda: ring.load_limit.requests == 2)
        connections[0][1].write(b" " * 3000)
        await until(lambda: ring.load_limit._bytes == 3000)
        connections[1][1].write(b" ")
        assert b" 429 " in await connections[1][0].readline()
        for _, writer in connections:
            writer.close()


@pytest.mark.parametrize("stream", [False, True])
async def test_a_reader_that_stalls_holds_up_nobody_and_is_cut_off_without_a_finish(stream):
    ring = Ring(pages=1024, client_timeout=0.5)
    ring.checked, ring.runner.window = False, 2
    async with ring.serve() as client:
        expected = await whole(client, **BODY)
        reader, writer = await open_request(client.port, COMPLETIONS, json.dumps(LARGE | {"stream": stream}).encode())
        await until(lambda: ring.load_limit.requests == 1)
        while ring.load_limit.requests:
            assert (await whole(client, **BODY))["choices"] == expected["choices"]
        await until(lambda: not ring.busy)
        ring.assert_empty()
        received = await reader.read()
        assert received.startswith(b"HTTP/1.1 200") and len(received) > 10**4
        assert b"[DONE]" not in received and b"total_tokens" not in received and not received.endswith(b"\r\n0\r\n\r\n")
        writer.close()


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("route", [COMPLETIONS, GENERATE])
async def test_what_is_being_sent_waits_as_bytes_and_not_as_objects(route, stream):
    native = {"n": 24, "max_new_tokens": 600, "ignore_eos": True}
    body = {"text": "Sea", "sampling_params": native, "return_logprob": True, "top_logprobs_num": 20}
    body = (body if route == GENERATE else LARGE) | {"stream": stream}
    ring = Ring(pages=1024)
    ring.checked, ring.runner.window, ring.steps_per_turn = False, 2, 0
    async with ring.serve() as client:
        reader, writer = await open_request(client.port, route, json.dumps(body).encode())
        with contextlib.closing(writer):
            await until(lambda: ring.to_scheduler)
            before = sys.getallocatedblocks()
            ring.step(700)
            await reader.readexactly(10**4)
            await until(lambda: sys.getallocatedblocks() - before < 24 * 600 * 20)  # an alternative takes two
            assert ring.load_limit.requests == 1 and not ring.busy


async def test_a_reader_that_was_cut_off_leaves_no_backlog_behind(monkeypatch):
    monkeypatch.setattr("samebit.cli.heap_trim._SHARE_OF_TIME", 1)  # nothing is frozen in this process

    def streams():
        return sum(type(thing) is OutputStream and thing.entries > 10**4 for thing in gc.get_objects())

    ring = Ring(pages=1024, client_timeout=0.2)
    ring.checked, ring.runner.window = False, 2
    gc.collect()
    gc.disable()  # as good as what a quiet server does by itself
    before = streams()
    try:
        async with ring.serve() as client:
            _, writer = await open_request(client.port, COMPLETIONS, json.dumps(LARGE | {"stream": True}).encode())
            await until(lambda: ring.load_limit.requests == 1)
            await until(lambda: ring.load_limit.requests == 0)
            assert streams() == before + 1, "without trim_heap, a cycle keeps it"
            trimming = asyncio.create_task(trim_heap())
            await until(lambda: streams() == before)
            trimming.cancel()
            writer.close()
    finally:
        gc.enable()


async def test_a_body_that_stalls_gets_a_408():
    async with Ring(client_timeout=0.1).serve() as client:
        reader, writer = await open_request(client.port, COMPLETIONS, b'{"prompt', length=100)
        assert b" 408 " in await reader.readline()
        assert await reader.readuntil(b"(--client-timeout)")
        writer.close()


LONG = {"prompt": [1] * 3000, "echo": True, "logprobs": 2, "max_tokens": 1}


@pytest.mark.parametrize(
    ("owner", "name", "ask", "route", "body"),
    [
        (context, "decode_body", whole, COMPLETIONS, BODY | {"user": "x" * 10**6}),
        (Tokenizer, "encode", whole, COMPLETIONS, BODY | {"prompt": "a" * 5000}),
        (ChatTemplate, "render", whole, CHAT, {"messages": [{"role": "user", "content": "a"}], "max_tokens": 1}),
        (_Completion, "choice", whole, COMPLETIONS, LONG),
        (_Completion, "choice", events, COMPLETIONS, LONG),
        (generate._Reply, "frame", whole, GENERATE, {"input_ids": [[1] * 3000] * 3}),
        (generate._Reply, "frame", events, GENERATE, {"input_ids": [[1] * 3000] * 3}),
    ],
)
async def test_a_small_request_is_served_in_the_middle_of_large_work(
    ring, client, monkeypatch, owner, name, ask, route, body
):
    ring.checked, ring.runner.window = False, 2
    real, began, served = getattr(owner, name), threading.Event(), threading.Event()

    def held_once(*arguments, **options):
        if not began.is_set():
            began.set()
            assert served.wait(10), "it ran on the event loop"
        return real(*arguments, **options)

    monkeypatch.setattr(owner, name, held_once)
    large = asyncio.create_task(ask(client, route, **body))
    await until(began.is_set)
    await whole(client, **BODY)
    served.set()
    assert "internal error" not in str(await large)


async def test_a_small_chat_does_not_queue_for_a_thread_behind_large_work(ring, client, monkeypatch):
    served, encode = threading.Event(), Tokenizer.encode
    monkeypatch.setattr(Tokenizer, "encode", lambda *a, **k: (len(a[1]) < 1000 or served.wait(20)) and encode(*a, **k))
    large = [asyncio.create_task(whole(client, "/tokenize", prompt="a" * 1000, user="x" * 300000)) for _ in range(33)]
    await until(lambda: ring.load_limit.requests == 33)
    await asyncio.wait_for(whole(client, CHAT, messages=[{"role": "user", "content": "a"}], max_tokens=1), 10)
    served.set()
    await asyncio.gather(*large)


def test_the_ring_drops_nothing_and_blocks_nobody_while_a_process_does_not_read(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ring")
    sender, receiver = IpcLink.of("tokenizer-manager", folder), IpcLink.of("scheduler", folder)
    frames = [[Abort(number)] * 20 for number in range(30000)]  # far more than a socket and ZeroMQ's usual marks hold
    sending = threading.Thread(target=lambda: [sender.send(frame) for frame in frames], daemon=True)
    sending.start()
    sending.join(30)
    assert not sending.is_alive()
    received = []
    while len(received) < 20 * len(frames) and (messages := receiver.receive(10)):
        received += messages
    assert received == [message for frame in frames for message in frame]
    sender.close()
    receiver.close()
