"""Hands an open file to another process of this user, over an abstract socket, which has no entry to leave behind."""

import contextlib
import os
import secrets
import socket
import struct
import threading
from collections.abc import Iterator

_CREDENTIALS = struct.Struct("iII")  # process, user and group
_PATIENCE_SECONDS = 60


@contextlib.contextmanager
def offering(descriptor: int) -> Iterator[str]:
    """Yields the address at which `take` gets the file, until the block ends."""
    address = f"samebit-{secrets.token_hex(16)}"
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(f"\0{address}")
        listener.listen()
        giver = threading.Thread(target=_give, args=[listener, descriptor], daemon=True)
        giver.start()
        try:
            yield address
        finally:
            listener.shutdown(socket.SHUT_RDWR)  # which ends the wait in accept
            giver.join()


def take(address: str) -> int:
    """The file's descriptor, or OSError if it is no longer on offer."""
    with socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(_PATIENCE_SECONDS)
        connection.connect(f"\0{address}")
        descriptors = socket.recv_fds(connection, 1, 1)[1]
    if not descriptors:
        raise ConnectionError("no file came")
    return descriptors[0]


def _give(listener: socket.socket, descriptor: int) -> None:
    with contextlib.suppress(OSError):
        while True:
            with listener.accept()[0] as taker, contextlib.suppress(OSError):
                # Any user can see an abstract socket, and connect to it.
                _, user, _ = _CREDENTIALS.unpack(
                    taker.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
                )
                if user == os.geteuid():
                    socket.send_fds(taker, [b" "], [descriptor])
