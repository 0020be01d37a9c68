"""The HTTP port, and an application's life on it: from listening to the signal that ends it."""

import asyncio
import contextlib
import errno
import ipaddress
import signal
import socket
from collections.abc import Callable, Coroutine, Iterator
from typing import Any, NoReturn

from aiohttp import web

from samebit.base.errors import FatalError
from samebit.config.settings import Settings
from samebit.multihost.address import listening_host

_BACKLOG = 2048  # a trainer opens its connections all at once
_FAREWELL_SECONDS = 0.5  # how long open requests have to send their error
_UNSENT_BYTES = 1 << 17  # that the system holds for one connection


class Listener:
    """The listening socket."""

    def __init__(self, settings: Settings) -> None:
        """Takes the port, but accepts nothing yet."""
        self._settings = settings
        with self._explaining_errors():
            host = listening_host(settings.host)
            family, kind, _, _, address = socket.getaddrinfo(host, settings.port, type=socket.SOCK_STREAM)[0]
            self._socket = socket.socket(family, kind)
            self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            if family == socket.AF_INET6:  # whatever the system's default is, :: takes IPv4 too
                self._socket.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
            self._socket.bind(address)
        with contextlib.suppress(OSError):  # otherwise a slow reader shows its progress only every few megabytes
            self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _UNSENT_BYTES)
        with contextlib.suppress(OSError):  # `send` times only long responses, but unread short ones add up too
            self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _unread_milliseconds(settings))
        host, port = self._socket.getsockname()[:2]
        self.port: int = port
        self.on_loopback = ipaddress.ip_address(host).is_loopback
        host = "127.0.0.1" if host in ("0.0.0.0", "::") else host  # a host with IPv6 switched off has no ::1
        self.url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"

    async def serve(
        self,
        app: web.Application,
        work: Callable[[], Coroutine[Any, Any, NoReturn]],
        drain: Callable[[float], Coroutine[Any, Any, None]],
    ) -> None:
        """For as long as `work` lasts. Ctrl-C cancels that, and SIGTERM does once `drain` has returned."""
        runner = web.AppRunner(
            app,
            handler_cancellation=True,  # when its client leaves, which is what aborts the request
            keepalive_timeout=self._settings.client_timeout,  # for all of a request's headers, the first one's too
            access_log=None,
            shutdown_timeout=_FAREWELL_SECONDS,
        )
        await runner.setup()
        with self._explaining_errors():
            self._socket.listen(_BACKLOG)
        await web.SockSite(runner, self._socket, backlog=_BACKLOG).start()

        running = asyncio.create_task(work())
        draining: list[asyncio.Task[None]] = []

        def stop(_: object = None) -> None:
            if not running.cancelling():
                running.cancel()

        def stop_when_drained() -> None:
            """A second SIGTERM does not wait."""
            draining.append(asyncio.create_task(drain(0 if draining else self._settings.drain_timeout)))
            draining[-1].add_done_callback(stop)

        asyncio.get_running_loop().add_signal_handler(signal.SIGINT, stop)
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stop_when_drained)
        try:
            await running
        finally:
            await runner.cleanup()

    @contextlib.contextmanager
    def _explaining_errors(self) -> Iterator[None]:
        host, port = self._settings.host, self._settings.port
        try:
            yield
        except (OSError, UnicodeError) as error:
            if isinstance(error, OSError) and error.errno == errno.EADDRINUSE:
                raise FatalError(f"port {port} is in use on {host}; pick another with --port") from None
            raise FatalError(f"cannot listen on {host}, port {port}: {error}") from None


def _unread_milliseconds(settings: Settings) -> int:
    """Well after --client-timeout, so that `send` comes first and can record the cause."""
    return round(1000 * (2 * settings.client_timeout + 1))
