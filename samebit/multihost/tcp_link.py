"""A role's place in the ring over tcp. Unlike a link on one host, it can break, and become whole again."""

import asyncio
import contextlib
import itertools
import logging
import secrets
from collections.abc import Callable
from typing import Any, NoReturn, Self

import msgspec
import zmq

from samebit.base.errors import FatalError, RingBroken
from samebit.config.model_config import ModelConfig
from samebit.config.settings import Settings
from samebit.multihost.address import Address, listening
from samebit.multihost.identity import identity_of
from samebit.multihost.link_monitor import Header, LinkMonitor
from samebit.multihost.sockets import Sockets
from samebit.processes.heartbeat import BEAT_SECONDS
from samebit.processes.ipc import INCOMING
from samebit.processes.supervisor import until_one_fails

_IDLE_SECONDS = 1  # several beats
_log = logging.getLogger(__name__)


class TcpLink:
    """A role's two sockets: in from the role before it, and out to the next.

    One frame has two parts: a header, and a list of messages. What cannot be sent at once is dropped.
    """

    def __init__(self, settings: Settings, config: ModelConfig, secret: str | None) -> None:
        assert settings.role != "all" and settings.role != "replica" and settings.ring_listen and settings.ring_next
        self.own_error = "" if settings.role == "tokenizer-manager" else f"the {settings.role} is starting"
        self.is_busy: Callable[[], bool] = lambda: self._monitor.busy  # the tokenizer manager knows better
        self._role = settings.role
        self._listen, self._next = listening(settings.ring_listen), Address.parse(settings.ring_next)
        self._seconds = settings.peer_timeout
        self._secret = secret
        self._identity = identity_of(settings, config)
        self._monitor = LinkMonitor(settings.role, self._identity, settings.peer_timeout, self._on_change)
        self._sender, self._numbers = secrets.randbits(63), itertools.count()
        self._arrivals: asyncio.Queue[list[Any] | RingBroken] = asyncio.Queue()
        self._arrivals.put_nowait(RingBroken(self._monitor.link_error))
        self._headers = msgspec.msgpack.Decoder(Header)
        incoming: Any = INCOMING[settings.role]
        self._messages = msgspec.msgpack.Decoder(list[incoming])

    async def __aenter__(self) -> Self:
        with contextlib.ExitStack() as stack:
            sockets = stack.enter_context(Sockets(self._seconds, self._secret))
            self._inbox = sockets.awaitable(sockets.bound(zmq.PULL, self._listen))
            self._outbox = sockets.connected(zmq.PUSH, self._next, ipv6=self._listen.is_ipv6)
            self._closing = stack.pop_all()
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, _: object) -> None:
        """The others learn at once, and why, that this role has gone."""
        self.own_error = str(error) if isinstance(error, FatalError) else f"the {self._role} has shut down"
        self.send([], beat=True, last=True)
        self._closing.close()

    def send(self, messages: list[Any], beat: bool = False, last: bool = False) -> None:
        if not (messages or beat):
            return
        # The ring begins at the tokenizer manager. If it passed an error on, that would go round for ever.
        link_error = self.own_error or ("" if self._role == "tokenizer-manager" else self._monitor.link_error)
        identity = self._identity if beat else None
        header = Header(self._sender, next(self._numbers), self._role, link_error, identity, self.is_busy(), last)
        with contextlib.suppress(zmq.Again):  # its number will be missed
            self._outbox.send_multipart([*map(msgspec.msgpack.encode, [header, messages])], zmq.DONTWAIT)

    async def receive(self) -> list[Any]:
        """Raises RingBroken, in its place among the messages, for each new error upstream."""
        arrival = await self._arrivals.get()
        if isinstance(arrival, RingBroken):
            raise arrival
        return arrival

    async def until_connected(self) -> None:
        """Drops what arrives meanwhile, but raises like `receive`."""
        while self._monitor.link_error or not self._arrivals.empty():
            await self.receive()

    async def until_idle(self) -> None:
        """Returns when, from now on, the ring has had no open request for a while."""
        self._monitor.idle_seconds = 0
        while self._monitor.idle_seconds <= _IDLE_SECONDS:  # noqa: ASYNC110 (it counts these same beats)
            await asyncio.sleep(BEAT_SECONDS)

    async def watch(self) -> NoReturn:
        await until_one_fails(self._read(), self._beat())

    async def _read(self) -> NoReturn:
        while True:
            parts = await self._inbox.recv_multipart()
            try:
                head, body = parts
                header = self._headers.decode(head)
            except ValueError:
                continue  # without a secret, any program of this host may write here
            if self._monitor.admits(header) and (messages := self._messages.decode(body)):
                self._arrivals.put_nowait(messages)
            await asyncio.sleep(0)  # a full inbox must not hold up the beats

    async def _beat(self) -> NoReturn:
        while True:
            self.send([], beat=True)
            await asyncio.sleep(BEAT_SECONDS)
            self._monitor.tick()

    def _on_change(self, link_error: str) -> None:
        if link_error:
            _log.warning("not serving: %s", link_error)
        self._arrivals.put_nowait(RingBroken(link_error) if link_error else [])
        self.send([], beat=True)  # now, since a loss is over by the next frame
