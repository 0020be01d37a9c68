"""The routes."""

import time
from collections.abc import Callable

from aiohttp import web
from aiohttp.typedefs import Handler

from samebit.frontend._completions import complete
from samebit.frontend._metrics import metrics_response
from samebit.frontend._wire import error_body, json_response
from samebit.tokenizer_manager._manager import TokenizerManager

MAX_BODY_BYTES = 64 << 20


def make_app(manager: Callable[[], TokenizerManager], model_name: str) -> web.Application:
    """`manager` raises Unavailable while the server is starting or stopping."""
    created = int(time.time())

    async def completions(request: web.Request) -> web.StreamResponse:
        return await complete(request, manager(), model_name)

    async def models(request: web.Request) -> web.Response:
        card = {"id": model_name, "object": "model", "created": created, "owned_by": "samebit", "root": model_name}
        limits = {"parent": None, "max_model_len": manager().max_length}
        return json_response({"object": "list", "data": [card | limits]})

    async def health(request: web.Request) -> web.Response:
        manager()
        return web.Response()

    async def metrics(request: web.Request) -> web.Response:
        return metrics_response(manager(), model_name)

    app = web.Application(middlewares=[_errors_as_json], client_max_size=MAX_BODY_BYTES)
    app.router.add_post("/v1/completions", completions)
    app.router.add_get("/v1/models", models)
    app.router.add_get("/health", health)
    app.router.add_get("/metrics", metrics)
    return app


@web.middleware
async def _errors_as_json(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except Exception as error:
        body = error_body(error)
        return json_response(body, body["error"]["code"])
