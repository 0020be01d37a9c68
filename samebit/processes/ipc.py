"""A process's place in the ring on one host: a ZeroMQ inbox of its own, and an outbox to the next process."""

import contextlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, Generic, TypeVar

import msgspec
import zmq
import zmq.asyncio

from samebit.config.settings import Role
from samebit.protocol.messages import ToDetokenizer, ToManager, ToScheduler

_In = TypeVar("_In")

NEXT: dict[Role, Role] = {
    "tokenizer-manager": "scheduler",
    "scheduler": "detokenizer",
    "detokenizer": "tokenizer-manager",
}
INCOMING: dict[Role, Any] = {"tokenizer-manager": ToManager, "scheduler": ToScheduler, "detokenizer": ToDetokenizer}


class IpcLink(Generic[_In]):
    """A process's inbox and outbox.

    One frame is a list of messages. `folder` holds the sockets, and must be private to this user.
    """

    def __init__(self, folder: Path, inbox: str, incoming: Any, outbox: str) -> None:
        self._folder = folder
        self._context = zmq.Context()
        # A high-water mark could block every sender in the ring at once, so the queues have none.
        self._context.sndhwm = self._context.rcvhwm = 0
        self._inbox = self._context.socket(zmq.PULL)
        self._inbox.bind(f"ipc://{folder / inbox}")
        self._awaitable_inbox: zmq.asyncio.Socket | None = None
        self._timeout: float | None = None
        self._decoder = msgspec.msgpack.Decoder(list[incoming])
        self.send = self.sender(outbox)

    @classmethod
    def of(cls, role: Role, folder: Path) -> "IpcLink[_In]":
        return cls(folder, role, INCOMING[role], NEXT[role])

    def sender(self, name: str) -> Callable[[list[Any]], None]:
        """To the link whose inbox has this name."""
        outbox, encode = self._context.socket(zmq.PUSH), msgspec.msgpack.Encoder().encode
        outbox.connect(f"ipc://{self._folder / name}")

        def send(messages: list[Any]) -> None:
            if messages:
                outbox.send(encode(messages))

        return send

    def receive(self, timeout: float | None) -> list[_In]:
        """All that has arrived, after waiting so many seconds for the first frame. None waits as long as it takes."""
        messages: list[_In] = []
        if timeout != 0:
            if timeout != self._timeout:  # a poll before each receive would cost as much as the receive
                self._timeout, self._inbox.rcvtimeo = timeout, -1 if timeout is None else round(timeout * 1000)
            with contextlib.suppress(zmq.Again):
                messages = self._decoder.decode(self._inbox.recv())
        while self._inbox.get(zmq.EVENTS):
            messages += self._decoder.decode(self._inbox.recv())
        return messages

    async def receive_async(self) -> list[_In]:
        if self._awaitable_inbox is None:
            self._awaitable_inbox = zmq.asyncio.Socket.from_socket(self._inbox)
        await self._awaitable_inbox.poll()
        return self.receive(timeout=0)

    def close(self) -> None:
        if self._awaitable_inbox is not None:
            self._awaitable_inbox.close(linger=0)
        self._context.destroy(linger=0)
