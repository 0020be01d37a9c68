"""Questions and answers between replicas, over ZeroMQ. KV pages and weights travel this way.

Each question has a connection of its own, so a long answer holds up no other, and nothing is kept about a peer.
An answer is a header, with its frames' sizes or the reason for a failure, and then the frames in pieces.
"""

import asyncio
import collections
import contextlib
import functools
import logging
import socket
import threading
import uuid
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future

import msgspec
import numpy as np
import zmq
from zmq.asyncio import Context, Poller, Socket
from zmq.utils.monitor import parse_monitor_message

from samebit.base.errors import FatalError
from samebit.multihost.address import Address, listening_host
from samebit.multihost.secret import RingSecret
from samebit.multihost.sockets import bind

Frames = Sequence[bytes | memoryview]

# Heartbeats pass only between messages, and CURVE copies a message whole. So no message is larger than this.
_PIECE_BYTES = 8 << 20
_HEADER = msgspec.msgpack.Decoder(list[int] | str)
_FAILURES: dict[int, str] = {
    zmq.Event.CONNECT_RETRIED: "it refused the connection, or cannot be reached",
    zmq.Event.HANDSHAKE_FAILED_NO_DETAIL: "the handshake failed: it is dead or frozen, or has another --ring-secret",
    zmq.Event.HANDSHAKE_FAILED_PROTOCOL: "the handshake failed: it is no replica, or has another --ring-secret",
    zmq.Event.HANDSHAKE_FAILED_AUTH: "the handshake failed: it has another --ring-secret",
    zmq.Event.DISCONNECTED: "the connection broke, or fell silent",
}
_CLOSED = "the transport is closed"
_log = logging.getLogger(__name__)


class ZmqTransport:
    """A scheduler's transport. A thread of its own has all the sockets, and calls `wake` when something has come."""

    def __init__(self, listen: Address, secret: str | None, silence: float, wake: Callable[[], None]) -> None:
        self._listen = Address(listening_host(listen.host), listen.port)
        self._secret = None if secret is None else RingSecret(secret)
        self._milliseconds, self._wake = round(1000 * silence), wake
        self._questions: collections.deque[tuple[bytes, bytes]] = collections.deque()  # each with its asker
        self._tasks: set[asyncio.Task[Frames] | asyncio.Task[None]] = set()
        self._lock, self._closed, self._stop = threading.Lock(), False, asyncio.Event()
        bound: Future[Address] = Future()
        self._thread = threading.Thread(target=asyncio.run, args=[self._run(bound)], name="transport", daemon=True)
        self._thread.start()
        self.address = str(bound.result())

    def ask(self, address: str, question: bytes, seconds: float) -> Future[Frames]:
        """From any thread. The future cannot be cancelled, and fails only with an OSError."""
        future: Future[Frames] = Future()
        future.set_running_or_notify_cancel()

        def start() -> None:
            task = asyncio.create_task(self._fetch(address, question, seconds))
            self._tasks.add(task)
            task.add_done_callback(functools.partial(self._settle, address, future))

        if not self._post(start):
            future.set_exception(OSError(f"no answer from {address}: {_CLOSED}"))
        return future

    def serve(self, answer: Callable[[bytes], Frames]) -> None:
        """An exception in `answer` fails that question alone, unless it is a FatalError."""
        for _ in range(len(self._questions)):
            asker, question = self._questions.popleft()
            try:
                frames = [memoryview(frame).cast("B") for frame in answer(question)]
                header: list[int] | str = [len(frame) for frame in frames]
            except FatalError:
                raise
            except Exception as error:
                _log.exception("cannot answer another replica")
                frames, header = [], f"it failed with {error!r}"
            self._post(functools.partial(self._send, asker, header, frames))

    def close(self) -> None:
        """Open questions fail, at both ends."""
        with self._lock:
            if not self._closed:
                self._closed = True
                self._loop.call_soon_threadsafe(self._stop.set)
        self._thread.join()

    def _post(self, work: Callable[[], None]) -> bool:
        """Hands work to the transport's thread, unless that has been told to stop."""
        with self._lock:
            if not self._closed:
                self._loop.call_soon_threadsafe(work)
            return not self._closed

    async def _run(self, bound: Future[Address]) -> None:
        self._loop = asyncio.get_running_loop()
        with contextlib.ExitStack() as stack:
            try:
                bound.set_result(self._open(stack))
            except Exception as error:
                bound.set_exception(error)
                return
            self._tasks.add(asyncio.create_task(self._read()))
            await self._stop.wait()
            for task in self._tasks:
                task.cancel()
            await asyncio.wait(self._tasks)

    def _open(self, stack: contextlib.ExitStack) -> Address:
        context = self._context = Context()
        stack.callback(context.destroy)
        context.set(zmq.MAX_SOCKETS, context.get(zmq.SOCKET_LIMIT))  # an open question takes three
        context.sndhwm = context.rcvhwm = context.linger = 0  # nothing may block, and no piece may be dropped
        context.heartbeat_ivl, context.heartbeat_timeout = self._milliseconds // 4, self._milliseconds
        context.connect_timeout = context.handshake_ivl = self._milliseconds
        context.tcp_maxrt = self._milliseconds  # no heartbeat gets past an answer that a frozen asker does not read
        inbox = self._inbox = context.socket(zmq.ROUTER)
        if self._secret:
            stack.callback(self._secret.guard(inbox).stop)
        return bind(inbox, self._listen)

    async def _read(self) -> None:
        while True:
            asker, *parts = await self._inbox.recv_multipart()
            if len(parts) == 1:  # without a secret, any program of this host may write here
                self._questions.append((asker, parts[0]))
                self._wake()
            await asyncio.sleep(0)  # a full inbox must not hold up the answers

    def _send(self, asker: bytes, header: list[int] | str, frames: list[memoryview]) -> None:
        """ZeroMQ reads the frames where they lie, and drops them if the asker has gone."""
        pieces = [frame[at : at + _PIECE_BYTES] for frame in frames for at in range(0, len(frame), _PIECE_BYTES)]
        for message in [msgspec.msgpack.encode(header), *pieces]:
            self._inbox.send_multipart([asker, message], copy=False)

    async def _fetch(self, address: str, question: bytes, seconds: float) -> Frames:
        try:
            async with asyncio.timeout(seconds):
                peer = await self._resolve(Address.parse(address))
                with self._context.socket(zmq.DEALER) as line, _monitored(line) as monitor:
                    if self._secret:
                        self._secret.present(line)
                    line.ipv6 = peer.is_ipv6
                    line.connect(f"tcp://{peer}")
                    await line.send(question, copy=False)
                    header = _HEADER.decode(await _receive(line, monitor))
                    if isinstance(header, str):
                        raise OSError(header)
                    return [await _receive_frame(line, monitor, size) for size in header]
        except TimeoutError:
            raise TimeoutError(f"{seconds:g} s have passed") from None

    async def _resolve(self, peer: Address) -> Address:
        """Left to ZeroMQ, a slow look-up would hold up every connection and its heartbeats."""
        family = socket.AF_UNSPEC if peer.is_ipv6 or self._listen.is_ipv6 else socket.AF_INET
        found = await self._loop.getaddrinfo(peer.host, None, family=family, type=socket.SOCK_STREAM)
        return Address(str(found[0][4][0]), peer.port)

    def _settle(self, address: str, future: Future[Frames], task: asyncio.Task[Frames]) -> None:
        self._tasks.remove(task)
        if error := _CLOSED if task.cancelled() else task.exception():
            future.set_exception(OSError(f"no answer from {address}: {error}"))
        else:
            future.set_result(task.result())
        self._wake()


@contextlib.contextmanager
def _monitored(line: Socket) -> Iterator[Socket]:
    """A socket that gets the line's failures, after which ZeroMQ would only connect again."""
    with line.get_monitor_socket(sum(_FAILURES), f"inproc://{uuid.uuid4()}") as monitor:
        try:
            yield monitor
        finally:
            line.disable_monitor()  # an event that nobody can read would block ZeroMQ's thread


async def _receive(line: Socket, monitor: Socket) -> memoryview:
    poller = Poller()
    poller.register(line, zmq.POLLIN)
    poller.register(monitor, zmq.POLLIN)
    if line not in dict(await poller.poll()):
        raise OSError(_FAILURES[parse_monitor_message(await monitor.recv_multipart())["event"]])
    return (await line.recv(copy=False)).buffer


async def _receive_frame(line: Socket, monitor: Socket, size: int) -> memoryview:
    frame, filled = np.empty(size, np.uint8), 0  # unlike a bytearray, it is not zeroed, and is filled without the GIL
    while filled < size:
        piece = np.frombuffer(await _receive(line, monitor), np.uint8)
        if len(piece) != min(size - filled, _PIECE_BYTES):
            raise OSError("its frames do not match their header")
        if len(piece) == size:
            return piece.data
        frame[filled : filled + len(piece)] = piece
        filled += len(piece)
    return frame.data
