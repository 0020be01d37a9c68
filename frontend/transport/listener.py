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

_BACKLOG = 2048  # a trainer opens its connections all at once
_FAREWELL_SECONDS = 0.5  # how long open requests have to send their error
_UNSENT_BYTES = 1 << 17  # that the system holds for one connection


class Listener:
    """The listening socket."""

    def __init__(self, settings: Settings) -> None:
        """Takes the port, but accepts nothing yet."""
        self._settings = settings
        with self._explaining_errors():
            family, kind, _, _, address = socket.getaddrinfo(settings.host, settings.port, type=socket.SOCK_STREAM)[0]
            self._socket = socket.socket(family, kind)
            self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            self._socket.bind(address)
        with contextlib.suppress(OSError):  # otherwise a slow reader shows its progress only every few megabytes
            self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _UNSENT_BYTES)
        host, port = self._socket.getsockname()[:2]
        self.on_loopback = ipaddress.ip_address(host).is_loopback
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
        self.url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"

    async def serve(
        self,
        app: web.Application,
        work: Callable[[], Coroutine[Any, Any, NoReturn]],
        drain: Callable[[float], Coroutine[Any, Any, None]],
    ) -> None:
        """For as long as `work` lasts. Ctrl-C cancels that, and SIGTERM does once `drain` has returned."""
        # Cancelling a handler when its client leaves is what aborts the request.
        runner = web.AppRunner(app, handler_cancellation=True, access_log=None, shutdown_timeout=_FAREWELL_SECONDS)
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
