"""A replica on a host of its own: the parent of a scheduler and a detokenizer, which links them to the fleet."""

import asyncio
import contextlib
import logging
import secrets
from typing import NoReturn

import msgspec
import zmq

from samebit.base.errors import FatalError
from samebit.config.model_config import ModelConfig
from samebit.config.settings import Settings
from samebit.fleet.headers import FromManager, FromReplica
from samebit.multihost.address import Address, listening
from samebit.multihost.identity import identity_of
from samebit.multihost.sockets import Sockets, try_send
from samebit.processes.child import ReplicaConfig
from samebit.processes.heartbeat import BEAT_SECONDS
from samebit.processes.supervisor import Supervisor, until_one_fails
from samebit.protocol.messages import Goodbye, ToManager, ToScheduler

_log = logging.getLogger(__name__)


class ReplicaRelay:
    """The process that --role replica starts. It joins the fleet once its children have loaded the model."""

    def __init__(self, settings: Settings, config: ModelConfig, secret: str | None, name: str) -> None:
        assert settings.ring_listen and settings.ring_next
        self.ready = asyncio.Event()  # its children are, whatever the tokenizer manager does
        self._settings = settings
        self._config = config
        self._secret = secret
        self._listen, self._manager = listening(settings.ring_listen), Address.parse(settings.ring_next)
        self._about = identity_of(settings, config), name, settings.disaggregation_mode
        self._epoch = secrets.randbits(63)
        self._heard: FromManager | None = None  # the last beat of this epoch
        self._silence = 0.0
        self._leaving = False
        self._detached = asyncio.Event()  # no tokenizer manager counts on it
        self._detached.set()

    def why_idle(self) -> str:
        """Empty while the tokenizer manager gives it requests."""
        if self._leaving:
            return "the replica is shutting down"
        if self._heard is None:
            return f"the replica has no word from a tokenizer manager at {self._manager}"
        if self._heard.phase == "refused":
            return self._heard.problem
        return "" if self._heard.phase == "serving" else f"the replica {self._heard.problem or 'is joining'}"

    async def run(self) -> NoReturn:
        """Serves until it is cancelled, or raises FatalError."""
        settings, own = self._settings, ReplicaConfig(*self._listen, self._secret)
        with Sockets(settings.peer_timeout, self._secret) as sockets:
            self._socket = sockets.awaitable(sockets.connected(zmq.DEALER, self._manager, self._listen.is_ipv6))
            async with Supervisor.start(["scheduler", "detokenizer"], settings, self._config, own) as children:
                try:
                    await until_one_fails(
                        children.watch(), self._carry_in(children), self._carry_out(children), self._beat(children)
                    )
                except BaseException as error:
                    self._leaving = not isinstance(error, FatalError)
                    self._send_beat(last_words=str(error) or "it has shut down")
                    raise

    async def drain(self, seconds: float) -> None:
        """Waits at most so long for the tokenizer manager to move its work."""
        self._leaving = True
        if not self._detached.is_set():
            self._send_beat()
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._detached.wait(), seconds)

    async def _carry_in(self, children: Supervisor) -> NoReturn:
        headers, messages = msgspec.msgpack.Decoder(FromManager), msgspec.msgpack.Decoder(list[ToScheduler])
        while True:
            head, body = await self._socket.recv_multipart()
            if (header := headers.decode(head)).epoch != self._epoch:
                continue
            self._silence = 0
            if header.phase == "gone":
                self._detach(children)
                continue
            self._detached.clear()
            children.send(messages.decode(body))
            if header.phase:
                before, self._heard = self._heard, header
                if header.problem and not (before and before.problem == header.problem):
                    _log.warning("not serving: %s", self.why_idle())
            await asyncio.sleep(0)

    async def _carry_out(self, children: Supervisor) -> NoReturn:
        while True:
            if messages := await children.receive():
                self._send(FromReplica(self._epoch), messages)
            await asyncio.sleep(0)

    async def _beat(self, children: Supervisor) -> NoReturn:
        await children.loaded.wait()
        self.ready.set()
        while True:
            is_connected = self._send_beat()
            is_overdue = self._silence > self._settings.peer_timeout
            if (is_overdue or not is_connected) and not self._detached.is_set():
                self._detach(children)
            if is_overdue and self._silence - BEAT_SECONDS <= self._settings.peer_timeout:
                _log.warning(
                    "%s; if one is running, check --ring-next and the secret, and that it has no --ring-next",
                    self.why_idle(),
                )
            await asyncio.sleep(BEAT_SECONDS)
            self._silence += BEAT_SECONDS

    def _detach(self, children: Supervisor) -> None:
        """Drops its requests. If the manager still counts on them, the new epoch tells it so."""
        children.send([Goodbye()])
        self._epoch, self._heard = secrets.randbits(63), None
        self._detached.set()

    def _send_beat(self, last_words: str = "") -> bool:
        return self._send(FromReplica(self._epoch, *self._about, self._leaving, last_words), [])

    def _send(self, header: FromReplica, messages: list[ToManager]) -> bool:
        """Without a connection it is dropped. The next connection is a new session anyway."""
        return try_send(self._socket, *map(msgspec.msgpack.encode, [header, messages]))
