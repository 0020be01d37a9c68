"""The tokenizer manager with the rest of the ring behind it, whether that is its children or on other hosts."""

import asyncio
import logging
import secrets
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NoReturn

from msgspec.structs import replace

from samebit.adapters.as_model import on_its_base, without_base
from samebit.base.errors import FatalError, RingBroken, Unavailable
from samebit.config.model_config import ModelConfig
from samebit.config.model_files import (
    fetch_adapter,
    fetch_weights,
    find_model,
    holds_only_an_adapter,
    is_folder,
    require_config,
)
from samebit.config.settings import Settings
from samebit.fleet.link import FleetLink
from samebit.fleet.local import LocalFleet
from samebit.fleet.metrics import FleetMetrics
from samebit.kernels.cpu.backend import choose_build
from samebit.models.config import read_model_config
from samebit.multihost.tcp_link import TcpLink
from samebit.processes.supervisor import Supervisor, until_one_fails
from samebit.protocol.fingerprint import Fingerprint
from samebit.protocol.messages import Goodbye, Hello, Ready, RunnerInfo, State
from samebit.tokenizer_manager.manager import TokenizerManager
from samebit.tokenizer_manager.metrics import Meter
from samebit.tokenizer_manager.tokenizer import Tokenizer
from samebit.tokenizer_manager.tokenizer_files import load_tokenizer
from samebit.tokenizer_manager.turn_end import warn_of_endless_turns

_Ring = Supervisor | TcpLink | FleetLink
_log = logging.getLogger(__name__)


def prepare(settings: Settings) -> tuple[Settings, ModelConfig]:
    """As `prepare_model`, but `model_path` may be an adapter. The settings are then those that serve its base."""
    folder = _find(settings)
    if not holds_only_an_adapter(settings.model_path, folder):
        return settings, _prepare_in(folder, settings)
    on_base = on_its_base(settings, folder)
    if _computes(settings):
        fetch_adapter(settings.model_path, folder)
    try:
        base_folder = _find(on_base)
    except FatalError as error:
        raise without_base(settings, str(error)) from None
    _log.info("%s is an adapter, and is served on %s", settings.model_path, on_base.model_path)
    return on_base, _prepare_in(base_folder, on_base)


def prepare_model(settings: Settings) -> ModelConfig:
    """Downloads the model if need be. The quick checks come before the weights."""
    return _prepare_in(_find(settings), settings)


def _computes(settings: Settings) -> bool:
    return settings.role in ("all", "scheduler", "replica")


def _needs_weights(settings: Settings) -> bool:
    return _computes(settings) and settings.load_format != "dummy"


def _find(settings: Settings) -> Path:
    if _computes(settings) and settings.kernels not in ("auto", "triton"):
        if settings.device == "cuda":
            raise FatalError(f"--device cuda runs --kernels triton, not {settings.kernels}")
        choose_build(settings.kernels)
    folder = find_model(settings.model_path, _needs_weights(settings), settings.trust_remote_code, settings.revision)
    if settings.revision not in (None, "main") and is_folder(settings.model_path):
        _log.warning("the revision %s has no effect, since %s is a folder", settings.revision, settings.model_path)
    return folder


def _prepare_in(folder: Path, settings: Settings) -> ModelConfig:
    require_config(settings.model_path, folder)
    config = read_model_config(folder, settings)
    if settings.role in ("all", "tokenizer-manager") and settings.tokenizer_path not in (None, settings.model_path):
        tokenizer_folder = find_model(str(settings.tokenizer_path), with_code=settings.trust_remote_code)
        config = replace(config, tokenizer_folder=str(tokenizer_folder))
    if _computes(settings) and settings.tp_size > config.heads:
        raise FatalError(f"--tp-size {settings.tp_size} is more than the model's {config.heads} attention heads")
    if _needs_weights(settings):
        fetch_weights(settings.model_path, folder, only_safetensors=settings.load_format == "safetensors")
    return config


class Engine:
    """The three roles running together, behind the HTTP server or the Python classes.

    It serves in sessions, each from a Hello until the ring breaks. On one host, and with a fleet, there is
    just one.
    """

    runner_info: RunnerInfo  # once it is ready

    def __init__(self, settings: Settings, config: ModelConfig, neighbours: TcpLink | FleetLink | None = None) -> None:
        """Without `neighbours`, it starts a scheduler and a detokenizer for each of --dp-size."""
        self.ready = asyncio.Event()  # for the first time
        self.meter = Meter(settings.model_name)
        self._settings = settings
        self._config = config
        self._neighbours = neighbours or (LocalFleet(settings, config) if settings.dp_size > 1 else None)
        self._fleet = self._neighbours.fleet if isinstance(self._neighbours, FleetLink) else None
        if self._fleet:
            self.meter.registry.register(FleetMetrics(self._fleet, self.meter.labels))
        self._manager: TokenizerManager | None = None
        self._unavailable = "the server is starting"
        self._last_state: State | None = None  # as the last session left it

    def manager(self) -> TokenizerManager:
        if self._manager is None:
            awaits_replica = self._fleet and self._settings.role != "all" and not self._fleet.is_open
            raise Unavailable(self._fleet.members.outage if self._fleet and awaits_replica else self._unavailable)
        return self._manager

    async def run(self, farewell: str = "the server is shutting down") -> NoReturn:
        """Serves until it is cancelled, or raises FatalError. Either way open requests fail and no child is left."""
        async with self._neighbours or Supervisor.start(
            ["scheduler", "detokenizer"], self._settings, self._config
        ) as ring:
            reason = farewell
            try:
                await until_one_fails(ring.watch(), self._serve(ring))
            except Exception as error:
                reason = str(error)
                raise
            finally:
                self._end_session(reason)

    async def _serve(self, ring: _Ring) -> NoReturn:
        tokenizer = await self._load_tokenizer()
        while True:
            try:
                await ring.until_connected()
                await self._serve_session(ring, tokenizer)
            except RingBroken as broken:
                self._end_session(str(broken))
                ring.send([Goodbye()])

    async def _load_tokenizer(self) -> Tokenizer:
        def load() -> Tokenizer:
            config = self._config
            tokenizer = load_tokenizer(config.tokenizer_folder, config.chat_template, self._settings.trust_remote_code)
            warn_of_endless_turns(config, tokenizer)
            return tokenizer

        loader = ThreadPoolExecutor(1)  # not the loop's own, for which shutting down would have to wait
        loading = loader.submit(load)
        loader.shutdown(wait=False)
        return await asyncio.wrap_future(loading)

    async def _serve_session(self, ring: _Ring, tokenizer: Tokenizer) -> NoReturn:
        ring.send([Hello(session := secrets.randbits(63), tokenizer.json)])
        ready = None
        while ready is None:  # the ring keeps its order, so all that comes before the answer is of earlier sessions
            messages = iter(await ring.receive())
            ready = next((one for one in messages if isinstance(one, Ready) and one.session == session), None)
        self._manager = manager = TokenizerManager(
            self._config, tokenizer, ready, ring.send, self._settings, self.meter, self._fleet
        )
        manager.receive([*messages])
        if self._last_state:
            _log_return(self._last_state, ready.state)
        self.runner_info = ready.runner_info
        self.ready.set()
        while True:
            manager.receive(await ring.receive())
            await asyncio.sleep(0)  # a full inbox must not keep the readers from running

    def _end_session(self, reason: str) -> None:
        if self._manager is not None:
            self._manager.shut_down(reason)
            self._last_state = self._manager.commands.state
        self._manager, self._unavailable = None, reason


def _log_return(before: State, now: State) -> None:
    """A scheduler that was restarted has forgotten its updates, and may have other files, flags or hardware."""
    _log.info("serving again, with weight version %s", now.weight_version)
    old, new = Fingerprint.parse(before.system_fingerprint), Fingerprint.parse(now.system_fingerprint)
    if old and new and old != new:
        changes = " and ".join(new.differences(old))
        _log.warning("the scheduler came back with %s: its fingerprint was %s, and is %s", changes, old, new)
