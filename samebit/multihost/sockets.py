"""ZeroMQ's sockets over tcp, set up as every link between hosts needs them."""

import asyncio
import contextlib
import socket
from typing import Any

import zmq
import zmq.asyncio

from samebit.base.errors import FatalError
from samebit.multihost.address import Address
from samebit.multihost.secret import RingSecret

_CONNECT_MILLISECONDS = 2000  # left to the system, the tries would come ever more rarely
_FAREWELL_MILLISECONDS = 1000


class Sockets(contextlib.ExitStack):
    """One link's sockets, which close together. As on one host, no send may block."""

    def __init__(self, silence: float, secret: str | None) -> None:
        super().__init__()
        self._secret = None if secret is None else RingSecret(secret)
        context = self._context = zmq.Context()
        self.callback(context.destroy)
        context.sndhwm = context.rcvhwm = context.linger = 0
        # These close a connection that has died, which tcp alone would go on trying for many minutes.
        context.heartbeat_ivl, context.heartbeat_timeout = round(250 * silence), round(1000 * silence)

    def bound(self, kind: int, address: Address) -> zmq.Socket[bytes]:
        inbox = self._context.socket(kind)
        if self._secret:
            self.callback(self._secret.guard(inbox).stop)
        bind(inbox, address)
        return inbox

    def connected(self, kind: int, address: Address, ipv6: bool) -> zmq.Socket[bytes]:
        """It takes nothing to send while it has no connection. With `ipv6`, a name may resolve to such an address."""
        outbox = self._context.socket(kind)
        outbox.immediate, outbox.connect_timeout = True, _CONNECT_MILLISECONDS
        outbox.linger, outbox.ipv6 = _FAREWELL_MILLISECONDS, ipv6 or address.is_ipv6
        if self._secret:
            self._secret.present(outbox)
        outbox.connect(f"tcp://{address}")  # a name is looked up again for each try
        return outbox

    def awaitable(self, own: zmq.Socket[bytes]) -> zmq.asyncio.Socket:
        return self.enter_context(zmq.asyncio.Socket.from_socket(own))


def try_send(own: zmq.asyncio.Socket, *parts: bytes) -> bool:
    """False if there is no connection for it. The awaitable socket has to send, or its reader might miss a wake-up."""
    return asyncio.ensure_future(own.send_multipart(parts, zmq.DONTWAIT)).exception() is None


def bind(inbox: zmq.Socket[Any], address: Address) -> Address:
    """Returns the address with its host as a number, and the port that was picked for 0."""
    try:
        host = str(socket.getaddrinfo(address.host, None, type=socket.SOCK_STREAM)[0][4][0])
        inbox.ipv6 = ":" in host
        inbox.bind(f"tcp://{Address(host, address.port)}")
    except (OSError, UnicodeError, zmq.ZMQError) as error:
        raise FatalError(f"cannot listen on {address} (--ring-listen): {error}") from None
    return Address(host, int(inbox.getsockopt_string(zmq.LAST_ENDPOINT).rpartition(":")[2]))
