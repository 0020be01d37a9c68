"""A client's bytes, in and out. One that stops sending or reading is cut off, and holds little memory until then."""

import asyncio
import contextlib
import socket
import struct
from collections.abc import AsyncIterator, Callable

from aiohttp import HttpVersion11, web
from aiohttp.http import StreamWriter

from samebit.base.errors import BodyTooLarge, InvalidRequest, SlowClient
from samebit.config.settings import Settings
from samebit.frontend.transport.request_log import DISCONNECTED, record_of

Parts = AsyncIterator[bytes | bytearray]
_PIECE_BYTES = 1 << 16


async def read_body(http: web.Request, settings: Settings, count: Callable[[int], None] = lambda _: None) -> bytearray:
    """It counts what it gets, since a body may be compressed or have no length."""
    body = bytearray()
    while (size := max(len(body), http.content_length or 0)) <= settings.max_body_bytes:
        try:
            async with asyncio.timeout(settings.client_timeout):
                piece = await http.content.readany()
        except TimeoutError:
            raise SlowClient(f"the body stopped for {settings.client_timeout:g} s (--client-timeout)") from None
        except web.RequestPayloadError:
            raise InvalidRequest("the body does not match its Content-Length or Content-Encoding") from None
        if not piece:
            return body
        count(len(piece))
        body += piece
    raise BodyTooLarge(settings.refusal("max_body_bytes", f"the body has at least {size} bytes"))


async def send(http: web.Request, response: web.StreamResponse, parts: Parts, patience: float) -> None:
    """Returns when the system has all of it. Whatever cuts it short breaks the connection, so it cannot look whole."""
    try:
        await _send(http, response, parts, patience)
    except ConnectionError:
        record_of(http).status = DISCONNECTED
    except TimeoutError:
        record_of(http).status = SlowClient.status


async def _send(http: web.Request, response: web.StreamResponse, parts: Parts, patience: float) -> None:
    if (transport := http.transport) is None:
        raise ConnectionResetError
    with contextlib.ExitStack() as unfinished:
        unfinished.callback(transport.abort)
        transport.set_write_buffer_limits(0)
        ends_by_closing = http.version < HttpVersion11 and response.content_length is None
        if ends_by_closing:
            response.force_close()
            _reset_on_close(transport, True)
        writer = await response.prepare(http)
        assert isinstance(writer, StreamWriter)
        # In a task of its own, since each event would otherwise resume the handler and all its callers.
        await asyncio.create_task(_write(writer, transport, parts, patience))
        async with asyncio.timeout(patience):
            await response.write_eof()
        if ends_by_closing:
            _reset_on_close(transport, False)
        unfinished.pop_all()


async def _write(writer: StreamWriter, transport: asyncio.Transport, parts: Parts, patience: float) -> None:
    async for part in parts:
        for start in range(0, len(part), _PIECE_BYTES):
            await writer.write(part[start : start + _PIECE_BYTES], drain=False)
            if transport.get_write_buffer_size():  # mostly not, and a timer for each token adds up
                async with asyncio.timeout(patience):
                    await writer.drain()


def _reset_on_close(transport: asyncio.Transport, reset: bool) -> None:
    """The system does it, so it holds even if this process is killed."""
    with contextlib.suppress(OSError, AttributeError):  # the client has left
        transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", reset, 0))
