"""The routes, and who may call them."""

import functools
import importlib.metadata
import time
from collections.abc import Callable
from typing import Literal

from aiohttp import web
from aiohttp.typedefs import Handler

from samebit.base.errors import Unavailable
from samebit.config.settings import Settings
from samebit.frontend.routes import (
    adapters,
    chat,
    completions,
    control,
    generate,
    metrics,
    status,
    tokenize,
    tokens,
    vllm_info,
    weights,
)
from samebit.frontend.routes.trainers import checksums, pausing, skyrl, transfer
from samebit.frontend.transport.auth import Auth
from samebit.frontend.transport.connection import read_body
from samebit.frontend.transport.context import Route, RouteContext
from samebit.frontend.transport.load_limit import LoadLimit
from samebit.frontend.transport.request_log import record_of, recording, send_id
from samebit.frontend.transport.responses import CLIENT_TIMEOUT, error_response
from samebit.tokenizer_manager.manager import TokenizerManager
from samebit.tokenizer_manager.metrics import Meter

# A probe needs no key. Only work counts towards the load limit, so a full server can be watched and told to abort.
_Kind = Literal["probe", "info", "work", "admin"]

_ROUTES: list[tuple[str, str, Route, _Kind]] = [
    ("POST", "/v1/completions", completions.complete, "work"),
    ("POST", "/v1/chat/completions", chat.chat, "work"),
    ("POST", "/generate", generate.generate, "work"),
    ("POST", "/inference/v1/generate", tokens.generate_tokens, "work"),
    ("POST", "/tokenize", tokenize.tokenize, "work"),
    ("POST", "/detokenize", tokenize.detokenize, "work"),
    ("GET", "/tokenizer_info", tokenize.tokenizer_info, "info"),
    ("GET", "/v1/models", status.models, "info"),
    ("GET", "/model_info", status.model_info, "info"),
    ("GET", "/get_model_info", status.model_info, "info"),
    ("GET", "/server_info", status.server_info, "info"),
    ("GET", "/get_server_info", status.server_info, "info"),
    ("GET", "/get_weight_version", status.weight_version, "info"),
    ("GET", "/v1/loads", status.loads, "info"),
    ("GET", "/get_load", status.old_loads, "info"),
    ("GET", "/version", vllm_info.version, "info"),
    ("GET", "/openapi.json", vllm_info.openapi, "info"),
    ("GET", "/get_world_size", vllm_info.world_size, "info"),
    ("GET", "/weight_info", status.weight_version, "info"),
    ("GET", "/is_paused", pausing.is_paused, "info"),
    ("GET", "/is_sleeping", pausing.is_sleeping, "info"),
    ("POST", "/finish_session", skyrl.finish_session, "info"),
    ("GET", "/live", status.live, "probe"),
    ("GET", "/health", status.health, "probe"),
    ("GET", "/health_generate", status.health_generate, "probe"),
    ("GET", "/ready", status.ready, "probe"),
    ("GET", "/metrics", metrics.metrics, "probe"),
    ("POST", "/abort_request", control.abort_request, "admin"),
    ("GET", "/flush_cache", control.flush_cache, "admin"),
    ("POST", "/flush_cache", control.flush_cache, "admin"),
    ("POST", "/pause_generation", control.pause_generation, "admin"),
    ("POST", "/continue_generation", control.continue_generation, "admin"),
    ("POST", "/release_memory_occupation", control.release_memory_occupation, "admin"),
    ("POST", "/resume_memory_occupation", control.resume_memory_occupation, "admin"),
    ("POST", "/update_weights_from_disk", weights.update_from_disk, "admin"),
    ("POST", "/init_weights_update_group", weights.init_group, "admin"),
    ("POST", "/update_weights_from_distributed", weights.update_from_distributed, "admin"),
    ("POST", "/destroy_weights_update_group", weights.destroy_group, "admin"),
    ("POST", "/begin_weight_update", weights.begin_update, "admin"),
    ("POST", "/end_weight_update", weights.end_update, "admin"),
    ("POST", "/update_weights_from_tensor", weights.update_from_tensor, "admin"),
    ("POST", "/v1/load_lora_adapter", adapters.vllm_load, "admin"),
    ("POST", "/v1/unload_lora_adapter", adapters.vllm_unload, "admin"),
    ("POST", "/load_lora_adapter", adapters.load, "admin"),
    ("POST", "/load_lora_adapter_from_tensors", adapters.load_from_tensors, "admin"),
    ("POST", "/unload_lora_adapter", adapters.unload, "admin"),
    ("POST", "/skyrl/v1/load_lora_adapter", adapters.skyrl_load, "admin"),
    ("POST", "/pause", pausing.pause, "admin"),
    ("POST", "/resume", pausing.resume, "admin"),
    ("POST", "/sleep", pausing.sleep, "admin"),
    ("POST", "/wake_up", pausing.wake_up, "admin"),
    ("POST", "/release_kv_cache_memory", pausing.release_kv_cache, "admin"),
    ("POST", "/reset_prefix_cache", pausing.reset_prefix_cache, "admin"),
    ("POST", "/abort_requests", pausing.abort_requests, "admin"),
    ("POST", "/init_weight_transfer_engine", transfer.init_engine, "admin"),
    ("POST", "/start_weight_update", transfer.start_update, "admin"),
    ("POST", "/update_weights", transfer.update_weights, "admin"),
    ("POST", "/finish_weight_update", transfer.finish_update, "admin"),
    ("POST", "/shutdown_weight_transfer_engine", transfer.shut_down_engine, "admin"),
    ("POST", "/update_weight_version", transfer.update_version, "admin"),
    ("POST", "/start_draft_weight_update", transfer.start_draft_update, "admin"),
    ("POST", "/init_broadcaster", transfer.init_broadcaster, "admin"),
    ("POST", "/weight_checker", checksums.vllm_checker, "admin"),
    ("GET", "/weights_checker", checksums.sglang_checker, "admin"),
    ("POST", "/weights_checker", checksums.sglang_checker, "admin"),
    ("POST", "/collective_rpc", skyrl.collective_rpc, "admin"),
]


def make_app(
    manager: Callable[[], TokenizerManager], meter: Meter, settings: Settings, auth: Auth, load_limit: LoadLimit
) -> web.Application:
    """`manager` raises Unavailable while the server is starting or stopping, or its ring is broken."""
    started, version = int(time.time()), importlib.metadata.version("samebit")

    async def handle(route: Route, kind: _Kind, http: web.Request) -> web.StreamResponse:
        if kind != "probe":
            (auth.check_admin if kind == "admin" else auth.check_user)(http)
        context = functools.partial(
            RouteContext, manager, meter, settings, load_limit, started, version, record_of(http)
        )
        if kind != "work":
            return await route(http, context((await read_body(http, settings) or b"{}") if kind == "admin" else b""))
        with load_limit.admit(manager().open_choices, len(manager().replica_loads) or 1) as count:
            return await route(http, context(await read_body(http, settings, count), count))

    probes, info = ({path for _, path, _, kind in _ROUTES if kind == wanted} for wanted in ("probe", "info"))
    app = web.Application(middlewares=[recording(meter, probes, info), _errors_as_json])
    app[CLIENT_TIMEOUT] = settings.client_timeout
    app.on_response_prepare.append(send_id)
    app.add_routes(
        web.route(method, path, functools.partial(handle, route, kind)) for method, path, route, kind in _ROUTES
    )
    return app


def make_probes(is_loaded: Callable[[], bool], why_idle: Callable[[], str] = str) -> web.Application:
    """All that a scheduler, a detokenizer or a replica serves by itself. `why_idle` is empty if it is given work."""

    async def probe(http: web.Request) -> web.Response:
        if not (http.path == "/live" or is_loaded()):
            raise Unavailable("the server is starting")
        if http.path == "/ready" and why_idle():
            raise Unavailable(why_idle())
        return web.Response()

    app = web.Application(middlewares=[_errors_as_json])
    app.add_routes(web.get(path, probe) for path in ("/live", "/health", "/ready"))
    return app


@web.middleware
async def _errors_as_json(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except BaseException as error:
        return error_response(error)
