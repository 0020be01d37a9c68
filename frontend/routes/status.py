"""The routes that describe the server, and those that probe it."""

import asyncio

import msgspec
from aiohttp import web

from samebit.base.errors import Unavailable
from samebit.base.generation import GenerationParams
from samebit.frontend.transport.context import Service
from samebit.frontend.transport.responses import Json, json_response
from samebit.protocol.commands import Ping
from samebit.tokenizer_manager.request import Request

_PROBE = Request(prompts=((0,),), params=GenerationParams(max_tokens=1, temperature=0))
_PROBE_SECONDS = 60


async def live(http: web.Request, service: Service) -> web.Response:
    return web.Response()


async def health(http: web.Request, service: Service) -> web.Response:
    service.find_manager()
    return web.Response()


async def ready(http: web.Request, service: Service) -> web.Response:
    service.gate.check_open()
    return await health(http, service)


async def health_generate(http: web.Request, service: Service) -> web.Response:
    """Any output will do. On a full server the probe's own token would have to wait its turn."""
    service.gate.check_open()
    try:
        async with asyncio.timeout(_PROBE_SECONDS):
            if service.manager.commands.state.halted:
                await service.manager.commands.run(Ping())
            else:
                async with service.manager.generate(_PROBE, metered=False):
                    await service.manager.next_message()
    except TimeoutError:
        raise Unavailable(f"the scheduler has produced nothing in {_PROBE_SECONDS} seconds") from None
    return web.Response()


async def models(http: web.Request, service: Service) -> web.Response:
    name = service.settings.model_name
    card = {"id": name, "object": "model", "created": service.started, "owned_by": "samebit", "root": name}
    limits = {"parent": None, "max_model_len": service.manager.max_length}
    return json_response({"object": "list", "data": [card | limits]})


async def model_info(http: web.Request, service: Service) -> web.Response:
    settings, config, state = service.settings, service.manager.config, service.manager.commands.state
    return json_response(
        {
            "model_path": state.model_path,
            "served_model_name": settings.model_name,
            "tokenizer_path": settings.model_path,
            "is_generation": True,
            "weight_version": state.weight_version,
            "model_type": config.architecture,
            "architectures": [config.class_name],
        }
    )


async def weight_version(http: web.Request, service: Service) -> web.Response:
    return json_response({"weight_version": service.manager.commands.state.weight_version})


async def loads(http: web.Request, service: Service) -> web.Response:
    return json_response({"loads": [_load(service)]})


async def old_loads(http: web.Request, service: Service) -> web.Response:
    load = _load(service)
    open_choices = load["num_running_reqs"] + load["num_waiting_reqs"]
    tokens = load["num_used_tokens"] + load["num_waiting_tokens"]  # routers compare this, so a queue has to show
    return json_response([load | {"num_reqs": open_choices, "num_tokens": tokens}])


def _load(service: Service) -> Json:
    load, facts = service.manager.load, service.manager.facts
    return {
        "dp_rank": 0,
        "num_running_reqs": load.running,
        "num_waiting_reqs": load.waiting,
        "num_used_tokens": load.used_pages * facts.page_size,
        "num_waiting_tokens": load.waiting_tokens,
        "max_total_num_tokens": facts.kv_pages * facts.page_size,
        "token_usage": load.used_pages / facts.kv_pages,
    }


async def server_info(http: web.Request, service: Service) -> web.Response:
    """The flags, with the values that were derived for those left unset."""
    manager, facts = service.manager, service.manager.facts
    derived = {
        "served_model_name": service.settings.model_name,
        "device": facts.device,
        "dtype": facts.dtype,
        "kernels": facts.kernels,
        "threads": facts.threads,
        "context_length": manager.config.context_length,
        "chunked_prefill_size": facts.prefill_budget,
        "page_size": facts.page_size,
        "max_total_num_tokens": facts.kv_pages * facts.page_size,
        **msgspec.structs.asdict(manager.commands.state),
        "tp_size": facts.tp_size,
        "dp_size": 1,
        "version": service.version,
        "internal_states": [{"num_running_reqs": manager.load.running, "num_waiting_reqs": manager.load.waiting}],
    }
    return json_response(msgspec.structs.asdict(service.settings) | derived)
