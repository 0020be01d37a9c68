"""The first process: the HTTP server, and the engine beside it."""

import asyncio
import contextlib
import errno
import gc
import ipaddress
import json
import logging
import os
import resource
import shlex
import signal
import socket
import sys
from collections.abc import Iterator

import uvloop
from aiohttp import web
from aiohttp.http import HttpProcessingError

from samebit._engine import Engine, prepare_model
from samebit._errors import StartupError
from samebit._keys import Keys
from samebit._messages import Ready
from samebit._model_config import ModelConfig
from samebit._settings import Settings
from samebit.frontend._access import Access
from samebit.frontend._app import make_app
from samebit.frontend._gate import Gate
from samebit.frontend._housekeeping import keep_house, share_one_heap

_BACKLOG = 2048  # a trainer opens its connections all at once
_FAREWELL_SECONDS = 0.5  # how long open requests have to send their error
_UNSENT_BYTES = 1 << 17  # that the system holds for one connection


def serve(settings: Settings, keys: Keys) -> None:
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # the cores are the scheduler's
    if not settings.trust_remote_code:  # a model's own code may need it
        _keep_torch_out()
    share_one_heap()
    _allow_many_connections()
    logging.getLogger("aiohttp.server").addFilter(_is_our_fault)
    # The port comes first, so that nobody waits for a download to learn that it is taken.
    with _explaining_address_errors(settings):
        family, kind, _, _, address = socket.getaddrinfo(settings.host, settings.port, type=socket.SOCK_STREAM)[0]
        listener = socket.socket(family, kind)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    with contextlib.suppress(OSError):  # otherwise a slow reader shows its progress only every few megabytes
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _UNSENT_BYTES)
    access = Access(keys, on_loopback=ipaddress.ip_address(listener.getsockname()[0]).is_loopback)
    with listener, contextlib.suppress(asyncio.CancelledError):
        uvloop.run(_serve(settings, prepare_model(settings), listener, access))


async def _serve(settings: Settings, config: ModelConfig, listener: socket.socket, access: Access) -> None:
    engine, gate = Engine(settings, config), Gate(settings)
    # Cancelling a handler when its client leaves is what aborts the request.
    runner = web.AppRunner(
        make_app(engine.manager, settings, access, gate),
        handler_cancellation=True,
        access_log=None,
        shutdown_timeout=_FAREWELL_SECONDS,
    )
    await runner.setup()
    with _explaining_address_errors(settings):
        listener.listen(_BACKLOG)
    await web.SockSite(runner, listener, backlog=_BACKLOG).start()

    running = asyncio.create_task(engine.run())
    tending = asyncio.create_task(_once_ready(engine, settings.model_name, listener))
    draining: list[asyncio.Task[None]] = []

    def stop(_: object = None) -> None:
        if not running.cancelling():
            running.cancel()

    def drain() -> None:
        """A second SIGTERM does not wait."""
        draining.append(asyncio.create_task(gate.drain(0 if draining else settings.drain_timeout)))
        draining[-1].add_done_callback(stop)

    asyncio.get_running_loop().add_signal_handler(signal.SIGINT, stop)
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, drain)
    try:
        await running
    finally:
        tending.cancel()
        await runner.cleanup()


async def _once_ready(engine: Engine, model_name: str, listener: socket.socket) -> None:
    await engine.ready.wait()
    gc.freeze()  # otherwise each full collection walks all of transformers' objects
    _announce(engine.manager().ready, model_name, listener)
    await keep_house()


def _announce(ready: Ready, model_name: str, listener: socket.socket) -> None:
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    example = shlex.quote(json.dumps({"prompt": "The capital of France is", "max_tokens": 8, "logprobs": 1}))
    hardware = f"threads: {ready.threads}" if ready.device == "cpu" else ready.device
    print(
        f"samebit is ready at {url} ({model_name}, {ready.dtype}, {ready.kernels}, {hardware}, "
        f"KV tokens: {ready.kv_pages * ready.page_size}). Try: curl {url}/v1/completions -d {example}",
        flush=True,
    )


def _keep_torch_out() -> None:
    """transformers imports torch if it can, which takes seconds and 240 MB. Tokenizers need none of it."""
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")


def _allow_many_connections() -> None:
    """The usual soft limit of 1,024 open files is less than one batch of rollouts."""
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))


def _is_our_fault(record: logging.LogRecord) -> bool:
    """Malformed HTTP gets its 400. A traceback for it would only fill the log with the client's bytes."""
    return not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError | web.RequestPayloadError))


@contextlib.contextmanager
def _explaining_address_errors(settings: Settings) -> Iterator[None]:
    try:
        yield
    except (OSError, UnicodeError) as error:
        if isinstance(error, OSError) and error.errno == errno.EADDRINUSE:
            raise StartupError(f"port {settings.port} is in use on {settings.host}; pick another with --port") from None
        raise StartupError(f"cannot listen on {settings.host}, port {settings.port}: {error}") from None
