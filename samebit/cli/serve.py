"""What launch_server runs: the API and the engine behind it, or one of the other roles with just its probes."""

import asyncio
import contextlib
import gc
import json
import logging
import os
import resource
import shlex
import socket
import sys
import threading
from typing import NoReturn

import prometheus_client
import uvloop
from aiohttp import web
from aiohttp.http import HttpProcessingError

from samebit.cli.heap_trim import trim_heap
from samebit.config.keys import Keys
from samebit.config.model_config import ModelConfig
from samebit.config.settings import Settings
from samebit.engine import Engine, prepare
from samebit.fleet.hub import Hub
from samebit.fleet.relay import ReplicaRelay
from samebit.frontend.app import make_app, make_probes
from samebit.frontend.transport.auth import Auth
from samebit.frontend.transport.listener import Listener
from samebit.frontend.transport.load_limit import LoadLimit
from samebit.multihost.relay import Relay
from samebit.multihost.tcp_link import TcpLink
from samebit.processes.standard_streams import LineWriter

_YOUNG_OBJECTS = 20_000  # so that most chunks are sent and gone before a collection walks them
_log = logging.getLogger(__name__)


def serve(settings: Settings, keys: Keys) -> None:
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # the cores are the scheduler's
    if not settings.trust_remote_code:  # a model's own code may need it
        _keep_torch_out()
    # Beside a busy thread, the loop waits this long for Python's lock after each of its system calls. 5 ms is usual.
    sys.setswitchinterval(0.0005)
    _allow_many_connections()
    logging.getLogger("aiohttp.server").addFilter(_is_our_fault)
    prometheus_client.disable_created_metrics()  # type: ignore[no-untyped-call]
    listener = Listener(settings)  # first, so that nobody waits for a download to learn that the port is taken
    settings, config = prepare(settings)
    has_api = settings.role in ("all", "tokenizer-manager")
    with contextlib.suppress(asyncio.CancelledError):
        uvloop.run((_serve_api if has_api else _serve_probes)(settings, config, keys, listener))


async def _serve_api(settings: Settings, config: ModelConfig, keys: Keys, listener: Listener) -> None:
    link = None if settings.role == "all" else (TcpLink if settings.ring_next else Hub)(settings, config, keys.ring)
    engine, load_limit = Engine(settings, config, link), LoadLimit(settings)
    if isinstance(link, TcpLink):
        link.is_busy = lambda: load_limit.requests > 0

    async def once_ready() -> NoReturn:
        await engine.ready.wait()
        gc.freeze()  # otherwise each full collection walks all of transformers' objects
        gc.set_threshold(_YOUNG_OBJECTS)
        _announce(_ready_line(engine, settings.model_name, listener.url))
        await trim_heap()

    tending = asyncio.create_task(once_ready())
    app = make_app(engine.manager, engine.meter, settings, Auth(keys, listener.on_loopback), load_limit)
    try:
        await listener.serve(app, engine.run, load_limit.drain)
    finally:
        tending.cancel()


async def _serve_probes(settings: Settings, config: ModelConfig, keys: Keys, listener: Listener) -> None:
    relay: Relay | ReplicaRelay
    if settings.role == "replica":
        relay = ReplicaRelay(settings, config, keys.ring, f"{socket.gethostname()}:{listener.port}")
        probes = make_probes(relay.ready.is_set, relay.why_idle)
    else:
        relay = Relay(settings, config, TcpLink(settings, config, keys.ring))
        probes = make_probes(relay.ready.is_set)

    async def once_ready() -> None:
        await relay.ready.wait()
        _announce(f"samebit is ready at {listener.url} (the {settings.role}, on {settings.ring_listen})")

    announcing = asyncio.create_task(once_ready())
    try:
        await listener.serve(probes, relay.run, relay.drain)
    finally:
        announcing.cancel()


def _announce(line: str) -> None:
    """Prints from a thread, since standard output may be a full pipe that nobody reads."""

    def write() -> None:
        try:
            LineWriter(1).write(line)
        except OSError as error:
            _log.warning("cannot write to standard output (%s): %s", error.strerror, line)

    threading.Thread(target=write, daemon=True).start()


def _ready_line(engine: Engine, model_name: str, url: str) -> str:
    example = shlex.quote(json.dumps({"prompt": "The capital of France is", "max_tokens": 8, "logprobs": 1}))
    info = engine.runner_info
    hardware = f"threads: {info.threads}" if info.device == "cpu" else info.device
    ranks = f", ranks: {info.tp_size}" if info.tp_size > 1 else ""
    ranks += f", replicas: {replicas}" if (replicas := len(engine.manager().replica_loads)) > 1 else ""
    return (
        f"samebit is ready at {url} ({model_name}, {info.dtype}, {info.kernels}, {hardware}{ranks}, "
        f"KV tokens: {info.kv_pages * info.page_size}). Try: curl {url}/v1/completions -d {example}"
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
