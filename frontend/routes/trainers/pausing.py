"""vLLM's routes that pause, sleep, abort and empty the cache."""

from typing import Annotated, Literal, TypeVar

import msgspec
from aiohttp import web

from samebit.frontend.transport.context import RouteContext
from samebit.frontend.transport.responses import json_response
from samebit.protocol.commands import ReleaseMemory, ResetCache, ResumeMemory
from samebit.tokenizer_manager.manager import TokenizerManager

_Options = TypeVar("_Options", bound=msgspec.Struct)
_Mode = Literal["abort", "wait", "keep"]


class _Pause(msgspec.Struct):
    mode: _Mode = "abort"
    clear_cache: bool = True


class _Sleep(msgspec.Struct):
    level: Annotated[int, msgspec.Meta(ge=0, le=2)] = 1
    mode: _Mode = "abort"
    reset_connector: bool = True  # has no bearing: no cache is kept outside the server


class Wake(msgspec.Struct):
    """The parts to wake. None means all."""

    tags: list[Literal["weights", "kv_cache", "scheduling"]] = []

    def action(self) -> ResumeMemory:
        tags = self.tags or ["weights", "kv_cache"]
        return ResumeMemory(pool="kv_cache" in tags, weights="weights" in tags)


class _Reset(msgspec.Struct):
    reset_running_requests: bool = False
    reset_external: bool = False  # has no bearing, like reset_connector


class _Abort(msgspec.Struct):
    request_ids: list[str] = []


async def pause(http: web.Request, context: RouteContext) -> web.Response:
    options = await _read(http, context, _Pause)
    await _pause(context.manager, options.mode, options.clear_cache)
    return json_response({"status": "paused"})


async def resume(http: web.Request, context: RouteContext) -> web.Response:
    await context.manager.resume()
    return json_response({"status": "resumed"})


async def is_paused(http: web.Request, context: RouteContext) -> web.Response:
    manager = context.manager
    return json_response({"is_paused": manager.refusing or manager.commands.state.paused is not None})


async def sleep(http: web.Request, context: RouteContext) -> web.Response:
    """Level 2 keeps the weights, as level 1 does."""
    options = await _read(http, context, _Sleep)
    await _pause(context.manager, options.mode, clear_cache=options.level > 0)
    if options.level > 0:
        await context.manager.commands.run(ReleaseMemory())
    return json_response({"status": "sleeping", "level": options.level})


async def wake_up(http: web.Request, context: RouteContext) -> web.Response:
    manager, options = context.manager, await _read(http, context, Wake)
    await manager.commands.run(options.action())
    if not manager.commands.state.released:
        await manager.resume()
    return json_response({"status": "sleeping" if manager.is_halted else "awake", "tags": options.tags or None})


async def is_sleeping(http: web.Request, context: RouteContext) -> web.Response:
    return json_response({"is_sleeping": context.manager.is_halted})


async def release_kv_cache(http: web.Request, context: RouteContext) -> web.Response:
    await context.manager.commands.run(ReleaseMemory(weights=False))
    return json_response({"status": "kv_cache_released"})


async def reset_prefix_cache(http: web.Request, context: RouteContext) -> web.Response:
    if not (await _read(http, context, _Reset)).reset_running_requests:
        return json_response({"success": context.manager.flush_cache()})
    await context.manager.commands.run(ResetCache())
    return json_response({"success": True})


async def abort_requests(http: web.Request, context: RouteContext) -> web.Response:
    manager, labels = context.manager, set((await context.read(_Abort)).request_ids)
    before = len(manager.requests)
    manager.abort(labels or None)
    return json_response({"status": "aborted", "aborted": before - len(manager.requests)})


async def _read(http: web.Request, context: RouteContext, into: type[_Options]) -> _Options:
    """vLLM takes these from the query, and SkyRL puts some in the body."""
    query = {name: http.query.getall(name) if name == "tags" else value for name, value in http.query.items()}
    return await context.read_with(lambda body: context.parse(body | query, into))


async def _pause(manager: TokenizerManager, mode: _Mode, clear_cache: bool) -> None:
    if mode == "wait":
        await manager.drain()
    in_place = mode == "keep" and not clear_cache
    await manager.pause("in_place" if in_place else "retract", abort=mode == "abort", refuse=mode != "keep")
    if clear_cache:
        manager.flush_cache()
