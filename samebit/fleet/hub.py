"""The tokenizer manager's end of a fleet across hosts: one port, to which any number of replicas connect."""

import asyncio
import contextlib
import functools
import itertools
import logging
import typing
from dataclasses import dataclass
from typing import NoReturn, Self

import msgspec
import zmq
from msgspec.structs import replace

from samebit.config.model_config import ModelConfig
from samebit.config.settings import ReplicaMode, Settings
from samebit.fleet.headers import FromManager, FromReplica
from samebit.fleet.link import FleetLink
from samebit.fleet.replica import Replica
from samebit.multihost.address import Address, listening
from samebit.multihost.identity import difference, identity_of
from samebit.multihost.sockets import Sockets, try_send
from samebit.processes.heartbeat import BEAT_SECONDS
from samebit.protocol.messages import Ready, ToManager, ToScheduler

_FAREWELL_MILLISECONDS = 1000
_FRAMES_AT_ONCE = 512  # several from each replica, so that under overload a reader gets several tokens in one event
_log = logging.getLogger(__name__)


@dataclass
class _Connection:
    id: bytes
    epoch: int
    host: str  # that it came from
    replica: Replica | None = None  # None if it was refused
    refusal: str = ""
    silence: float = 0


class Hub(FleetLink):
    """The replicas' connections. tcp loses nothing within one, so each is one session of one replica."""

    def __init__(self, settings: Settings, config: ModelConfig, secret: str | None) -> None:
        super().__init__(quorum=1)
        assert settings.ring_listen
        self._listen = listening(settings.ring_listen)
        self._seconds = settings.peer_timeout
        self._secret = secret
        self._identity = identity_of(settings, config)
        self._connections: dict[bytes, _Connection] = {}
        self._headers = msgspec.msgpack.Decoder(FromReplica)
        self._messages = msgspec.msgpack.Decoder(list[ToManager])

    async def __aenter__(self) -> Self:
        with contextlib.ExitStack() as stack:
            sockets = stack.enter_context(Sockets(self._seconds, self._secret))
            self._inbox = sockets.bound(zmq.ROUTER, self._listen)
            self._socket = sockets.awaitable(self._inbox)
            self._socket.router_mandatory = True  # a send then shows that a connection has closed
            self._socket.linger = _FAREWELL_MILLISECONDS
            self._closing = stack.pop_all()
        _log.info("replicas can join at %s", self._listen)
        return self

    async def __aexit__(self, *error: object) -> None:
        for connection in self._connections.values():
            self._send(connection, [], "gone", "it has shut down")
        self._closing.close()

    async def _carry(self) -> NoReturn:
        while True:
            await self._socket.poll()
            with contextlib.suppress(zmq.Again):
                for _ in range(_FRAMES_AT_ONCE):
                    self._read_frame()
            await asyncio.sleep(0)  # a full inbox must not hold up the beats

    def _read_frame(self) -> None:
        sender = self._inbox.recv(zmq.DONTWAIT)
        parts = self._inbox.recv_multipart(copy=False)
        try:
            head, body = parts
            header = self._headers.decode(head.buffer)
        except ValueError:
            return  # without a secret, any program of this host may write here
        if connection := self._connection_for(sender, header, head):
            connection.silence = 0
            if connection.replica:
                self._take(connection, connection.replica, header, self._messages.decode(body.buffer))

    def _connection_for(self, sender: bytes, header: FromReplica, frame: zmq.Frame) -> _Connection | None:
        if (known := self._connections.get(sender)) and known.epoch == header.epoch:
            return known
        for old in [one for one in self._connections.values() if one is known or one.epoch == header.epoch]:
            self._drop(old, "its link was broken")
        if header.identity is None or header.leaving or header.last_words:
            return None
        host = str(frame.get("Peer-Address")).removeprefix("::ffff:")
        connection = self._connections[sender] = _Connection(sender, header.epoch, host)
        if differs := difference(self._identity, header.identity):
            connection.refusal = self.fleet.members.last_error = f"the tokenizer manager refuses a replica {differs}"
            _log.warning("%s (%s)", connection.refusal, header.name)
        else:
            send, mode = functools.partial(self._send, connection), typing.cast(ReplicaMode, header.mode)
            connection.replica = self.fleet.join(self._unused(header.name), mode, send)
        return connection

    def _take(self, connection: _Connection, replica: Replica, header: FromReplica, messages: list[ToManager]) -> None:
        if not replica.is_ready:
            messages = [_reachable(one, connection.host) if isinstance(one, Ready) else one for one in messages]
        self.fleet.receive(replica, messages)
        if header.leaving and not replica.leaving:
            self.fleet.drain(replica)
        if header.last_words:
            self._drop(connection, header.last_words)

    def _tick(self) -> None:
        """It counts ticks and not the clock, so that a pause of this process is no replica's fault."""
        for connection in list(self._connections.values()):
            connection.silence += BEAT_SECONDS
            replica = connection.replica
            phase, problem = (replica.phase, replica.problem) if replica else ("refused", connection.refusal)
            if not self._send(connection, [], phase, problem):
                self._drop(connection, "its connection has closed")
            elif connection.silence > self._seconds:
                self._drop(connection, f"nothing has been heard from it in {self._seconds:g} s (--peer-timeout)")
        super()._tick()

    def _send(self, connection: _Connection, messages: list[ToScheduler], phase: str = "", problem: str = "") -> bool:
        """False if the connection has closed, which the next tick acts on."""
        parts = map(msgspec.msgpack.encode, [FromManager(connection.epoch, phase, problem), messages])
        return try_send(self._socket, connection.id, *parts)

    def _drop(self, connection: _Connection, reason: str) -> None:
        del self._connections[connection.id]
        if connection.replica:
            self.fleet.lose(connection.replica, reason)

    def _unused(self, name: str) -> str:
        """A restarted replica may be back before its last connection has timed out, and labels must not repeat."""
        taken = {replica.name for replica in self.fleet.members.replicas}
        names = itertools.chain([name], (f"{name}#{number}" for number in itertools.count(2)))
        return next(one for one in names if one not in taken)


def _reachable(ready: Ready, host: str) -> Ready:
    """One that listens on all its addresses is asked at the one that it came from."""
    own = Address.parse(ready.address)
    return replace(ready, address=str(Address(host, own.port))) if own.host in ("0.0.0.0", "::") else ready
