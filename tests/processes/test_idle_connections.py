"""Connections that hold a file descriptor and do nothing with it end after --client-timeout."""

import asyncio
import contextlib
import os
import resource
import signal
import socket
import time

import psutil
import pytest

from support.client import events, until_status, whole
from support.cluster import eventually
from support.models import save, tiny_llama
from support.roles import DETOKENIZER, Roles
from support.server import children_of, launch

TIMEOUT = 0.5
PROBE = b"GET /live HTTP/1.1\r\nHost: a\r\n\r\n"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save(tiny_llama(), tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def api(folder):
    with launch(folder, "--client-timeout", TIMEOUT) as server:
        yield server


@pytest.fixture(scope="module")
def probes(folder):
    with Roles(folder, "--client-timeout", TIMEOUT) as roles:
        server = roles.start(DETOKENIZER)
        assert server.process.stdout.readline()
        yield server


def connect(server):
    return socket.create_connection(("127.0.0.1", server.port), timeout=10)


@pytest.mark.parametrize("role", ["api", "probes"])
async def test_more_idle_connections_than_open_files_end_and_live_answers_again(request, role):
    server = request.getfixturevalue(role)
    resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE, (128, 128))
    with contextlib.ExitStack() as stack:
        connections = [stack.enter_context(connect(server)) for _ in range(150)]
        for connection, sent in zip(
            connections, [b"", PROBE[:20], PROBE, b"\r\n", PROBE + PROBE[:20]] * 30, strict=True
        ):
            with contextlib.suppress(ConnectionError):  # there was no descriptor left for it
                connection.sendall(sent)
        for connection in connections:
            with contextlib.suppress(ConnectionError):
                while connection.recv(4096):
                    pass
        async with server.client() as client:
            await until_status(client, "/live", 200)


def test_headers_that_trickle_in_do_not_keep_a_connection(api):
    with connect(api) as connection, pytest.raises(ConnectionError):
        connection.sendall(PROBE[:-2] + b"Slow: ")
        for _ in range(100):
            connection.sendall(b"a")
            time.sleep(TIMEOUT / 5)


def test_a_client_that_asks_for_many_short_responses_and_reads_none_is_cut_off(api):
    def is_open():
        return connection.getsockname() in [one.raddr for one in psutil.Process(api.process.pid).net_connections()]

    with socket.socket() as connection:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        connection.connect(("127.0.0.1", api.port))
        connection.sendall(PROBE.replace(b"/live", b"/metrics") * 200)
        assert connection.recv(1)
        eventually(lambda: not is_open(), 10)


async def test_a_request_that_is_slow_to_be_answered_is_not_cut(api):
    scheduler, body = children_of(api.process.pid)["scheduler"], {"prompt": "Sea", "max_tokens": 3, "ignore_eos": True}
    async with api.client() as client:
        await whole(client, **body)  # so that one of the two has a connection that was used before
        os.kill(scheduler, signal.SIGSTOP)
        answers = asyncio.gather(whole(client, **body), events(client, **body))
        await asyncio.sleep(3 * TIMEOUT)
        assert not answers.done()
        os.kill(scheduler, signal.SIGCONT)
        answer, stream = await answers
    assert answer["choices"][0]["finish_reason"] == stream[-1]["choices"][0]["finish_reason"] == "length"
