"""Real processes that die, hang or are told to stop in the middle of their work. Run with -s to see the times."""

import asyncio
import contextlib
import json
import os
import resource
import signal
import subprocess
import time

import pytest
from shapes import TINY, write_shape

from samebit.base.errors import FatalError, Unavailable
from samebit.config.settings import Settings
from samebit.engine import Engine, prepare_model
from samebit.processes.heartbeat import BEAT_SECONDS, Watchdog
from samebit.protocol.messages import Alive

from support.client import COMPLETIONS, ENDLESS, ending, fold, open_request, until_metric, until_status, whole
from support.models import load, run, save, tiny_llama
from support.requests import request, tokens
from support.server import children_of, launch, watching


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save(tiny_llama(max_position_embeddings=100000), tmp_path_factory.mktemp("model"))


@contextlib.asynccontextmanager
async def busy_server(folder, tmp_path_factory, *flags):
    """With two running requests and two waiting. When the block ends, no process or file may be left."""
    temporary = tmp_path_factory.mktemp("t")
    with (
        launch(folder, "--max-running-requests", 2, *flags, env=os.environ | {"TMPDIR": str(temporary)}) as server,
        watching(children := children_of(server.process.pid)) as all_ended,
    ):
        async with server.client() as client:
            endings = []
            for stream in True, False, True, False:
                endings.append(asyncio.create_task(ending(client, stream=stream)))
                name = "running" if len(endings) <= 2 else "waiting"
                await until_metric(client, f"vllm:num_requests_{name}", (len(endings) - 1) % 2 + 1)
            yield server, children | {"first": server.process.pid}, client, asyncio.gather(*endings)
        assert all_ended(30) and not list(temporary.glob("samebit-*"))


@pytest.mark.parametrize(
    ("victims", "number", "status", "message"),
    [
        ("scheduler", signal.SIGKILL, 1, "the scheduler process was killed by signal 9"),
        ("detokenizer", signal.SIGKILL, 1, "the detokenizer process was killed by signal 9"),
        ("first", signal.SIGKILL, -9, "broken"),
        ("first detokenizer scheduler", signal.SIGKILL, -9, "broken"),
        ("first", signal.SIGINT, 0, "shutting down"),
    ],
)
async def test_when_one_process_ends_all_end(folder, tmp_path_factory, victims, number, status, message):
    async with busy_server(folder, tmp_path_factory) as (server, pids, _, endings):
        began = time.monotonic()
        for victim in victims.split():
            with contextlib.suppress(ProcessLookupError):
                os.kill(pids[victim], number)
        assert [message in said for said in await asyncio.wait_for(endings, 2)] == [True] * 4
        print(f"\n{victims}, {number.name}: every request had ended after {time.monotonic() - began:.3f} s")
        assert server.process.wait(30) == status
        assert (message in server.log.read_text()) == (status == 1)


@pytest.mark.parametrize("victim", ["scheduler", "detokenizer"])
async def test_the_watchdog_catches_a_child_that_has_stopped(folder, tmp_path_factory, victim):
    async with busy_server(folder, tmp_path_factory, "--watchdog-timeout", 3) as (server, pids, _, endings):
        os.kill(pids[victim], signal.SIGSTOP)
        message = f"the {victim} process made no progress in 3 s (--watchdog-timeout)"
        assert await asyncio.wait_for(endings, 30) == [message] * 4
        assert server.process.wait(30) == 1 and message in server.log.read_text()


async def test_children_that_have_stopped_end_with_their_parent_too(folder, tmp_path_factory):
    async with busy_server(folder, tmp_path_factory) as (_, pids, _, endings):
        for role, number in ("scheduler", signal.SIGSTOP), ("detokenizer", signal.SIGSTOP), ("first", signal.SIGKILL):
            os.kill(pids[role], number)
        assert await endings == ["broken"] * 4


async def test_neither_idleness_nor_a_pause_of_the_whole_server_is_a_hang(folder):
    with launch(folder, "--watchdog-timeout", 3) as server:
        pids = [server.process.pid, *children_of(server.process.pid).values()]
        for number in signal.SIGSTOP, signal.SIGCONT:
            for pid in pids:
                os.kill(pid, number)
            await asyncio.sleep(4)
        async with server.client() as client:
            assert (await client.get("/health_generate")).status == 200


def test_a_long_step_beats_at_each_layer_and_that_keeps_the_watchdog_quiet(tmp_path):
    scheduler = load(save(tiny_llama(num_hidden_layers=9), tmp_path))
    watchdog = Watchdog(["scheduler"], 2 * BEAT_SECONDS)
    beats = []
    scheduler._runner.heartbeat = lambda: beats.append(Alive("scheduler"))
    run(scheduler, range(100))
    assert len(beats) == 9 + 3  # and for its message, its queries and its one slice of logits
    for beat in beats:
        watchdog.hear(beat)
        watchdog.tick()
    watchdog.tick()
    with pytest.raises(FatalError, match="no progress"):
        watchdog.tick()


async def test_a_prefill_that_outlasts_the_watchdog_is_no_hang(tmp_path):
    folder = write_shape("Qwen3-0.6B", tmp_path, **TINY | {"num_hidden_layers": 300})
    flags = "--load-format", "dummy", "--chunked-prefill-size", -1, "--watchdog-timeout", 2, "--threads", 1
    with launch(folder, *flags) as server:
        async with server.client() as client:
            length, took = 1000, 0
            while took < 3:  # on any machine
                length, began = 3 * length // 2, time.monotonic()
                await whole(client, prompt=[1] * length, max_tokens=1, cache_salt=str(length))
                took = time.monotonic() - began


async def test_requests_get_their_error_while_a_child_is_slow_to_die(folder, monkeypatch):
    settings, kill, doomed = Settings(model_path=str(folder)), subprocess.Popen.kill, []
    engine = Engine(settings, prepare_model(settings))
    running = asyncio.create_task(engine.run())
    await engine.ready.wait()
    monkeypatch.setattr(subprocess.Popen, "kill", lambda process: doomed.append(process))
    monkeypatch.setattr("samebit.processes.child._DYING_SECONDS", 1)
    try:
        async with engine.manager().generate(request(tokens(3), max_tokens=99000)) as stream:
            running.cancel()
            with pytest.raises(Unavailable):
                await stream.whole()
        assert not running.done()
        await asyncio.wait([running])
        assert len(doomed) == 2
    finally:
        for process in doomed:
            kill(process)


async def test_on_http_1_0_a_stream_that_ends_closes_and_one_that_is_cut_is_reset(folder):
    async def stream_of(body):
        reader, writer = await asyncio.open_connection("127.0.0.1", server.port)
        data = json.dumps(body | {"stream": True})
        head = f"POST {COMPLETIONS} HTTP/1.0\r\nConnection: keep-alive\r\nContent-Length: {len(data)}\r\n\r\n"
        writer.write((head + data).encode())
        await reader.readuntil(b"data: ")
        return reader, writer

    with launch(folder) as server:
        (short, _), (endless, _) = connections = await stream_of(ENDLESS | {"max_tokens": 3}), await stream_of(ENDLESS)
        assert (await asyncio.wait_for(short.read(), 30)).endswith(b"data: [DONE]\n\n")
        server.process.kill()
        with pytest.raises(ConnectionResetError):
            await endless.read()
        for _, writer in connections:
            writer.close()


async def test_sigterm_turns_readiness_off_and_lets_open_requests_finish(folder):
    body = {"prompt": "Sea", "n": 8, "max_tokens": 300, "seed": 1, "ignore_eos": True, "logprobs": 20}
    with launch(folder, "--drain-timeout", 600) as server:
        scheduler = children_of(server.process.pid)["scheduler"]
        async with server.client() as client:
            expected = (await whole(client, **body))["choices"]
            assert (await client.get("/ready")).status == 200
            os.kill(scheduler, signal.SIGSTOP)  # so that they are certain to be open
            responses = await client.post(COMPLETIONS, json=body | {"stream": True})
            server.process.terminate()
            await until_status(client, "/ready", 503)
            assert (await client.get("/health")).status == 200
            late = await client.post(COMPLETIONS, json=body)
            assert (late.status, late.headers["Retry-After"]) == (503, "1")
            os.kill(scheduler, signal.SIGCONT)
            *frames, done, _ = (await responses.text()).split("\n\n")
            assert (fold([json.loads(frame[6:]) for frame in frames]), done) == (expected, "data: [DONE]")
        assert server.process.wait(30) == 0


async def test_a_drain_waits_until_a_whole_response_has_been_read(folder):
    body = {"prompt": "Sea", "n": 16, "max_tokens": 400, "ignore_eos": True, "logprobs": 20}
    with launch(folder, "--drain-timeout", 600) as server:
        reader, writer = await open_request(server.port, COMPLETIONS, json.dumps(body).encode())
        await reader.readuntil(b"\r\n\r\n")
        server.process.terminate()
        await asyncio.sleep(2)  # longer than a server that did not wait would take to end
        assert json.loads(await reader.read())["usage"]["completion_tokens"] == 16 * 400
        writer.close()
        assert server.process.wait(30) == 0


@pytest.mark.parametrize(("seconds", "signals"), [(0.2, 1), (600, 2)])
async def test_the_deadline_or_a_second_sigterm_ends_a_drain(folder, tmp_path_factory, seconds, signals):
    async with busy_server(folder, tmp_path_factory, "--drain-timeout", seconds) as (server, _, client, endings):
        server.process.terminate()
        if signals == 2:
            await until_status(client, "/ready", 503)
            server.process.terminate()
        assert await asyncio.wait_for(endings, 30) == ["the server is shutting down"] * 4
        assert server.process.wait(30) == 0


@pytest.mark.slow
async def test_a_thousand_streams_at_once_all_complete_and_health_keeps_answering(folder):
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    bodies = [
        {"prompt": [i % 50, 7], "seed": i % 50, "max_tokens": 64, "logprobs": 1, "ignore_eos": True}
        for i in range(1000)
    ]
    with launch(folder) as server:
        scheduler = children_of(server.process.pid)["scheduler"]
        async with server.client() as client:
            expected = [(await whole(client, **body))["choices"] for body in bodies[:50]]
            os.kill(scheduler, signal.SIGSTOP)  # until all are open
            responses = await asyncio.gather(
                *(client.post(COMPLETIONS, json=body | {"stream": True}) for body in bodies)
            )
            os.kill(scheduler, signal.SIGCONT)
            reading, waits = asyncio.gather(*(response.text() for response in responses)), []
            while not reading.done():
                began = time.monotonic()
                assert (await client.get("/health")).status == 200
                waits.append(time.monotonic() - began)
                await asyncio.sleep(0.02)
    answers = [fold([json.loads(frame[6:]) for frame in text.split("\n\n")[:-2]]) for text in reading.result()]
    assert answers == expected * 20 and len(waits) > 1
    print(f"\n/health answered {len(waits)} times meanwhile, the slowest in {max(waits):.3f} s")
