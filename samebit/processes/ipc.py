"""A process's place in the ring on one host: a ZeroMQ inbox of its own, and an outbox to the next process."""

import os
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Generic, TypeVar

import msgspec
import zmq
import zmq.asyncio

from samebit.base.errors import FatalError
from samebit.config.settings import Role
from samebit.protocol.messages import ToDetokenizer, ToManager, ToScheduler

_In = TypeVar("_In")
_LONGEST_SOCKET_FOLDER = 60  # a Unix socket's whole path has to fit in about 100 bytes
_NOTHING = msgspec.msgpack.encode([])
_split = msgspec.msgpack.Decoder(list[msgspec.Raw]).decode

NEXT: dict[Role, Role] = {
    "tokenizer-manager": "scheduler",
    "scheduler": "detokenizer",
    "detokenizer": "tokenizer-manager",
}
INCOMING: dict[Role, Any] = {"tokenizer-manager": ToManager, "scheduler": ToScheduler, "detokenizer": ToDetokenizer}


def socket_folder() -> tempfile.TemporaryDirectory[str]:
    """A new folder that is private to this user."""
    try:
        fits = len(os.fsencode(tempfile.gettempdir())) <= _LONGEST_SOCKET_FOLDER
        return tempfile.TemporaryDirectory(prefix="samebit-", dir=None if fits else "/tmp")
    except OSError as error:
        raise _no_folder(error) from None


def _no_folder(error: Exception) -> FatalError:
    return FatalError(
        f"no temporary folder can hold the processes' sockets ({error}); "
        f"set TMPDIR to a writable folder whose path has at most {_LONGEST_SOCKET_FOLDER} bytes"
    )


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
        try:
            self._inbox.bind(f"ipc://{folder / inbox}")
        except zmq.ZMQError as error:
            self._context.destroy(linger=0)
            raise _no_folder(error) from None
        self._awaitable_inbox: zmq.asyncio.Socket | None = None
        self._timeout: float | None = None
        self._decoder = msgspec.msgpack.Decoder(list[incoming])
        self._message_decoder = msgspec.msgpack.Decoder(incoming)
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

    def waker(self) -> Callable[[], None]:
        """For one other thread of this process, to end a wait in `receive`."""
        self._inbox.bind("inproc://waker")
        outbox = self._context.socket(zmq.PUSH)
        outbox.connect("inproc://waker")
        return lambda: outbox.send(_NOTHING)

    def receive(self, timeout: float | None) -> list[_In]:
        """All that has arrived, after waiting so many seconds for the first frame. None waits as long as it takes."""
        messages: list[_In] = [] if timeout == 0 else self._decoder.decode(self._next_frame(timeout))
        while self._inbox.get(zmq.EVENTS):
            messages += self._decoder.decode(self._inbox.recv())
        return messages

    def receive_frame(self, timeout: float | None) -> Iterator[_In]:
        """The next frame alone. Each message is decoded when it is taken, so its objects stay in the CPU's cache."""
        return map(self._message_decoder.decode, _split(self._next_frame(timeout)))

    async def receive_async(self) -> list[_In]:
        if self._awaitable_inbox is None:
            self._awaitable_inbox = zmq.asyncio.Socket.from_socket(self._inbox)
        await self._awaitable_inbox.poll()
        return self.receive(timeout=0)

    def _next_frame(self, timeout: float | None) -> bytes:
        if timeout != self._timeout:  # a poll before each receive would cost as much as the receive
            self._timeout, self._inbox.rcvtimeo = timeout, -1 if timeout is None else round(timeout * 1000)
        try:
            return self._inbox.recv()
        except zmq.Again:
            return _NOTHING

    def close(self) -> None:
        if self._awaitable_inbox is not None:
            self._awaitable_inbox.close(linger=0)
        self._context.destroy(linger=0)
