"""The server as vLLM would describe it, as far as trainers read that."""

from aiohttp import web

from samebit.frontend.transport.context import RouteContext
from samebit.frontend.transport.responses import Json, json_response

_VLLM_VERSION = "0.36.0"  # whose routes these are
_LOGPROBS_MODES = {None: "raw_logprobs", "raw": "raw_logprobs", "processed": "processed_logprobs"}


def vllm_config(context: RouteContext) -> Json:
    settings, manager, info = context.settings, context.manager, context.manager.runner_info
    lora = {"max_lora_rank": info.max_lora_rank, "max_loras": settings.max_loras}
    return {
        "model_config": {
            "model": settings.model_path,
            "served_model_name": settings.model_name,
            "dtype": f"torch.{info.dtype}",
            "max_model_len": manager.max_length,
            "logprobs_mode": _LOGPROBS_MODES.get(settings.logprobs_mode, settings.logprobs_mode),
            "return_sampling_mask": settings.return_sampling_mask,
        },
        "lora_config": lora if manager.has_lora else None,
        # A fleet is one server to a trainer, and just one replica joins its group.
        "parallel_config": {"tensor_parallel_size": info.tp_size, "pipeline_parallel_size": 1, "data_parallel_size": 1},
        # With anything else, TRL would wait for the server in vLLM's NCCL group, and not see that it was refused.
        "weight_transfer_config": None,
    }


async def version(http: web.Request, context: RouteContext) -> web.Response:
    """Clients compare this with vLLM's releases to learn what the server can do, so samebit's own comes second."""
    return json_response({"version": f"{_VLLM_VERSION}+samebit.{context.version.replace('+', '.')}"})


async def openapi(http: web.Request, context: RouteContext) -> web.Response:
    """The paths and their methods, with no schemas."""
    paths: dict[str, Json] = {}
    for route in http.app.router.routes():
        assert route.resource
        paths.setdefault(route.resource.canonical, {})[route.method.lower()] = {}
    return json_response({"openapi": "3.1.0", "info": {"title": "samebit", "version": context.version}, "paths": paths})


async def world_size(http: web.Request, context: RouteContext) -> web.Response:
    return json_response({"world_size": context.manager.runner_info.tp_size})
