"""The routes that describe the server, and those that probe it."""

import asyncio

import msgspec
from aiohttp import web

from samebit.base.errors import Unavailable
from samebit.base.generation import GenerationParams
from samebit.fleet.replica import Replica
from samebit.frontend.routes.vllm_info import vllm_config
from samebit.frontend.transport.context import RouteContext
from samebit.frontend.transport.responses import Json, json_response
from samebit.protocol.commands import Ping
from samebit.protocol.fingerprint import Fingerprint
from samebit.protocol.messages import Load, RunnerInfo
from samebit.tokenizer_manager.request import Request

_PROBE = Request(prompts=((0,),), params=GenerationParams(max_tokens=1, temperature=0))
_PROBE_SECONDS = 60


async def live(http: web.Request, context: RouteContext) -> web.Response:
    return web.Response()


async def health(http: web.Request, context: RouteContext) -> web.Response:
    context.manager.check_serving()
    return web.Response()


async def ready(http: web.Request, context: RouteContext) -> web.Response:
    context.load_limit.check_open()
    return await health(http, context)


async def health_generate(http: web.Request, context: RouteContext) -> web.Response:
    """Any output will do. On a full server the probe's own token would have to wait its turn."""
    context.load_limit.check_open()
    try:
        async with asyncio.timeout(_PROBE_SECONDS):
            if context.manager.is_halted:
                await context.manager.commands.run(Ping())
            else:
                async with context.manager.generate(_PROBE, metered=False):
                    await context.manager.next_message()
    except TimeoutError:
        raise Unavailable(f"the scheduler has produced nothing in {_PROBE_SECONDS} seconds") from None
    return web.Response()


async def models(http: web.Request, context: RouteContext) -> web.Response:
    """The served model comes first, even if it is an adapter itself."""
    settings, manager = context.settings, context.manager
    served = settings.model_name
    base = served if settings.default_adapter is None else settings.model_path
    lineage: dict[str, Json] = {served: {"root": served, "parent": None}}
    lineage |= {one.name: {"root": one.path or one.name, "parent": base} for one in manager.commands.state.adapters}
    card = {"object": "model", "created": context.started, "owned_by": "samebit", "max_model_len": manager.max_length}
    return json_response({"object": "list", "data": [{"id": name} | card | own for name, own in lineage.items()]})


async def model_info(http: web.Request, context: RouteContext) -> web.Response:
    settings, config, state = context.settings, context.manager.config, context.manager.commands.state
    return json_response(
        {
            "model_path": state.model_path,
            "served_model_name": settings.model_name,
            "tokenizer_path": settings.model_path,
            "is_generation": True,
            "weight_version": context.manager.served.weight_version,
            "model_type": config.architecture,
            "architectures": [config.class_name],
        }
    )


async def weight_version(http: web.Request, context: RouteContext) -> web.Response:
    return json_response({"weight_version": context.manager.served.weight_version})


async def loads(http: web.Request, context: RouteContext) -> web.Response:
    return json_response({"loads": _loads(context)})


async def old_loads(http: web.Request, context: RouteContext) -> web.Response:
    loads = _loads(context)
    for load in loads:
        load["num_reqs"] = load["num_running_reqs"] + load["num_waiting_reqs"]
        # Routers compare this, so a queue has to show.
        load["num_tokens"] = load["num_used_tokens"] + load["num_waiting_tokens"]
    return json_response(loads)


def _loads(context: RouteContext) -> list[Json]:
    return [_load(rank, *one) for rank, one in enumerate(context.manager.replica_loads)]


def _load(rank: int, load: Load, info: RunnerInfo) -> Json:
    return {
        "dp_rank": rank,
        "num_running_reqs": load.running,
        "num_waiting_reqs": load.waiting,
        "num_used_tokens": load.used_pages * info.page_size,
        "num_waiting_tokens": load.waiting_tokens,
        "max_total_num_tokens": info.kv_pages * info.page_size,
        "token_usage": load.usage,
    }


async def server_info(http: web.Request, context: RouteContext) -> web.Response:
    """The flags, with the values that were derived for those left unset."""
    manager, info = context.manager, context.manager.runner_info
    derived = {
        "served_model_name": context.settings.model_name,
        "device": info.device,
        "dtype": info.dtype,
        "kernels": info.kernels,
        "threads": info.threads,
        "context_length": manager.config.context_length,
        "chunked_prefill_size": info.prefill_budget,
        "page_size": info.page_size,
        "max_total_num_tokens": info.kv_pages * info.page_size,
        "sliding_pool_tokens": info.sliding and info.sliding.pages * info.page_size,
        "state_pool": info.states,
        "enable_lora": manager.has_lora,
        "max_lora_rank": info.max_lora_rank or None,
        **msgspec.structs.asdict(manager.commands.state),
        "weight_version": manager.served.weight_version,
        "system_fingerprint": manager.served.system_fingerprint,
        "fingerprint": Fingerprint.parse(manager.served.system_fingerprint),
        "base_system_fingerprint": manager.commands.state.system_fingerprint,
        "tp_size": info.tp_size,
        "dp_size": len(manager.replica_loads),
        "replicas": [_described(replica) for replica in manager.fleet.members.replicas] if manager.fleet else None,
        "version": context.version,
        "vllm_config": vllm_config(context),
        "internal_states": [
            {"num_running_reqs": load.running, "num_waiting_reqs": load.waiting} for load, _ in manager.replica_loads
        ],
    }
    return json_response(msgspec.structs.asdict(context.settings) | derived)


def _described(replica: Replica) -> Json:
    described: Json = {"name": replica.name, "mode": replica.mode, "phase": replica.phase, "problem": replica.problem}
    if replica.is_ready:
        info = replica.ready.runner_info
        described |= {"system_fingerprint": replica.state.system_fingerprint, "kernels": info.kernels}
        described |= {"tp_size": info.tp_size, "max_total_num_tokens": replica.pool_tokens}
    return described
