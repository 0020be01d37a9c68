"""Which clients reach a server that listens on `::`."""

import asyncio
import contextlib
import errno
import socket
import subprocess

import pytest
from aiohttp import web

from samebit.config.settings import Settings
from samebit.frontend.transport.listener import Listener
from samebit.multihost.tcp_link import TcpLink

from support.network import Host, needs_root
from support.scripted import CONFIG

pytestmark = needs_root


class SocketWithoutIpv6(socket.socket):
    def __init__(self, family=-1, *rest, **options):
        if family == socket.AF_INET6:
            raise OSError(errno.EAFNOSUPPORT, "Address family not supported by protocol")
        super().__init__(family, *rest, **options)


def accepts(host, port):
    with contextlib.suppress(ConnectionRefusedError), socket.create_connection((host, port), timeout=10):
        return True
    return False


@pytest.mark.parametrize(("host", "has_ipv6"), [("::", True), ("[::]", True), ("::", False)])
async def test_both_ports_take_each_family_that_the_kernel_has(monkeypatch, host, has_ipv6):
    settings = Settings(
        model_path="toy", host=host, role="scheduler", ring_listen="[::]:31000", ring_next="127.0.0.1:1"
    )
    reached = []

    async def knock():
        reached.extend(accepts(client, port) for port in (30000, 31000) for client in ("127.0.0.1", "::1"))

    with Host("alone") as alone, alone.visited():
        subprocess.run([*alone.prefix, "sh", "-c", "echo 1 > /proc/sys/net/ipv6/bindv6only"], check=True)  # noqa: ASYNC221
        with monkeypatch.context() as patch:
            if not has_ipv6:
                patch.setattr(socket, "socket", SocketWithoutIpv6)
            listener, link = Listener(settings), TcpLink(settings, CONFIG, None)
        async with link:
            await listener.serve(web.Application(), knock, asyncio.sleep)
    assert reached == [True, has_ipv6] * 2 and listener.url == "http://127.0.0.1:30000"
