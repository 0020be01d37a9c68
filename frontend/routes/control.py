"""SGLang's routes that act on the server's requests and its cache."""

import asyncio
import contextlib
import math
from typing import Literal

import msgspec
from aiohttp import web

from samebit.base.errors import InvalidRequest
from samebit.frontend.transport.context import RouteContext
from samebit.frontend.transport.responses import json_response
from samebit.protocol.commands import ReleaseMemory, ResumeMemory

_FLUSH_POLL_SECONDS = 0.01


class _Abort(msgspec.Struct):
    rid: str | list[str] = []
    abort_all: bool = False


class _Pause(msgspec.Struct):
    mode: Literal["abort", "retract", "in_place"] = "abort"


class _Memory(msgspec.Struct):
    tags: list[Literal["kv_cache", "weights", "cuda_graph"]] = []


async def abort_request(http: web.Request, context: RouteContext) -> web.Response:
    body = await context.read(_Abort)
    context.manager.abort(None if body.abort_all else {body.rid} if isinstance(body.rid, str) else set(body.rid))
    return web.Response()


async def flush_cache(http: web.Request, context: RouteContext) -> web.Response:
    """`?timeout=` is how many seconds to wait for open requests to end."""
    seconds = math.nan
    with contextlib.suppress(ValueError):
        seconds = float(http.query.get("timeout", 0))
    if not 0 <= seconds < math.inf:
        raise InvalidRequest("timeout must be a number of seconds", "timeout")
    loop = asyncio.get_running_loop()
    deadline = loop.time() + seconds
    while not context.manager.flush_cache():
        if loop.time() >= deadline:
            return web.Response(text="The cache was not flushed, because requests are open.\n", status=400)
        await asyncio.sleep(_FLUSH_POLL_SECONDS)
    return web.Response(text="Cache flushed.\n")


async def pause_generation(http: web.Request, context: RouteContext) -> web.Response:
    body = await context.read(_Pause)
    return _ok(await context.manager.pause("in_place" if body.mode == "in_place" else "retract", body.mode == "abort"))


async def continue_generation(http: web.Request, context: RouteContext) -> web.Response:
    return _ok(await context.manager.resume())


async def release_memory_occupation(http: web.Request, context: RouteContext) -> web.Response:
    return await _act_on_memory(context, ReleaseMemory)


async def resume_memory_occupation(http: web.Request, context: RouteContext) -> web.Response:
    return await _act_on_memory(context, ResumeMemory)


async def _act_on_memory(context: RouteContext, action: type[ReleaseMemory | ResumeMemory]) -> web.Response:
    """The graphs go and come with the pool, whose address they hold."""
    tags = (await context.read(_Memory)).tags or ["kv_cache", "weights"]
    return _ok(await context.manager.commands.run(action(pool="kv_cache" in tags, weights="weights" in tags)))


def _ok(message: str) -> web.Response:
    return json_response({"message": message, "status": "ok"})
