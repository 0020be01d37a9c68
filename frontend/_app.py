"""The routes."""

import functools
import time
from collections.abc import Callable

from aiohttp import web
from aiohttp.typedefs import Handler

from samebit._settings import Settings
from samebit.frontend._routes import chat, completions, control, generate, metrics, status, tokenize, tokens
from samebit.frontend._service import Route, Service
from samebit.frontend._wire import error_body, json_response
from samebit.tokenizer_manager._manager import TokenizerManager

MAX_BODY_BYTES = 64 << 20

_ROUTES: list[tuple[str, str, Route]] = [
    ("POST", "/v1/completions", completions.complete),
    ("POST", "/v1/chat/completions", chat.chat),
    ("POST", "/generate", generate.generate),
    ("POST", "/inference/v1/generate", tokens.generate_tokens),
    ("POST", "/tokenize", tokenize.tokenize),
    ("POST", "/detokenize", tokenize.detokenize),
    ("GET", "/tokenizer_info", tokenize.tokenizer_info),
    ("GET", "/v1/models", status.models),
    ("GET", "/model_info", status.model_info),
    ("GET", "/get_model_info", status.model_info),
    ("GET", "/server_info", status.server_info),
    ("GET", "/get_server_info", status.server_info),
    ("GET", "/health", status.health),
    ("GET", "/health_generate", status.health_generate),
    ("GET", "/metrics", metrics.metrics),
    ("POST", "/abort_request", control.abort_request),
    ("GET", "/flush_cache", control.flush_cache),
    ("POST", "/flush_cache", control.flush_cache),
]


def make_app(manager: Callable[[], TokenizerManager], settings: Settings) -> web.Application:
    """`manager` raises Unavailable while the server is starting or stopping."""
    started = int(time.time())

    async def handle(route: Route, http: web.Request) -> web.StreamResponse:
        return await route(http, Service(manager(), settings, started))

    app = web.Application(middlewares=[_errors_as_json], client_max_size=MAX_BODY_BYTES)
    app.add_routes(web.route(method, path, functools.partial(handle, route)) for method, path, route in _ROUTES)
    return app


@web.middleware
async def _errors_as_json(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except Exception as error:
        body = error_body(error)
        return json_response(body, body["error"]["code"])
