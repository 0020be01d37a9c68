"""The packets between the scheduler and a worker. An order travels in a file in memory, since it may be large."""

import socket
from collections.abc import Sequence

import msgspec

from samebit.config.limits import Limits
from samebit.processes.memory_file import memory_file
from samebit.scheduler.grammar.interface import Compile, Follow


class Start(msgspec.Struct, frozen=True, tag=True):
    """The order for the tokenizer's process."""

    tokenizer_json: str
    vocab_size: int
    limits: Limits


_decode = msgspec.msgpack.Decoder(Start | Compile | Follow | int).decode


def socket_pair() -> tuple[socket.socket, socket.socket]:
    return socket.socketpair(type=socket.SOCK_SEQPACKET)


def send_order(channel: socket.socket, order: Start | Compile | Follow, sockets: Sequence[socket.socket] = ()) -> None:
    with open(memory_file(), "wb") as file:
        file.write(msgspec.msgpack.encode(order))
        file.flush()
        socket.send_fds(channel, [b"order"], [file.fileno(), *(one.fileno() for one in sockets)])


def send_token(channel: socket.socket, token: int) -> None:
    channel.send(msgspec.msgpack.encode(token))


def receive_order(channel: socket.socket) -> tuple[Start | Compile | Follow | int | None, list[socket.socket]]:
    """An order with its sockets, or a token. None once the scheduler has closed its end."""
    packet, descriptors, _, _ = socket.recv_fds(channel, 16, 3)
    if descriptors:
        with open(descriptors[0], "rb") as file:
            file.seek(0)
            packet = file.read()
    return _decode(packet) if packet else None, [socket.socket(fileno=one) for one in descriptors[1:]]
