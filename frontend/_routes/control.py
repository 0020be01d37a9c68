"""SGLang's routes that act on the server."""

import asyncio
import contextlib
import math

import msgspec
from aiohttp import web

from samebit._errors import InvalidRequest
from samebit.frontend._service import Service

_FLUSH_POLL_SECONDS = 0.01


class _Abort(msgspec.Struct):
    rid: str | list[str] = []
    abort_all: bool = False


async def abort_request(http: web.Request, service: Service) -> web.Response:
    body = await service.read(_Abort)
    service.manager.abort(None if body.abort_all else {body.rid} if isinstance(body.rid, str) else set(body.rid))
    return web.Response()


async def flush_cache(http: web.Request, service: Service) -> web.Response:
    """`?timeout=` is how many seconds to wait for open requests to end."""
    seconds = math.nan
    with contextlib.suppress(ValueError):
        seconds = float(http.query.get("timeout", 0))
    if not 0 <= seconds < math.inf:
        raise InvalidRequest("timeout must be a number of seconds", "timeout")
    loop = asyncio.get_running_loop()
    deadline = loop.time() + seconds
    while not service.manager.flush_cache():
        if loop.time() >= deadline:
            return web.Response(text="The cache was not flushed, because requests are open.\n", status=400)
        await asyncio.sleep(_FLUSH_POLL_SECONDS)
    return web.Response(text="Cache flushed.\n")
