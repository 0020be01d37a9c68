"""Standard input, output and error, which may be closed, full or unread."""

import os
import sys


def open_closed_streams() -> None:
    """Puts /dev/null in their place. Otherwise the next socket gets the number, and with it whatever is printed."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
        name, mode = [("stdin", "r"), ("stdout", "w"), ("stderr", "w")][descriptor]
        setattr(sys, name, open(descriptor, mode, errors="backslashreplace", closefd=False))  # noqa: SIM115
    os.close(descriptor)


class LineWriter:
    """Writes lines to a file descriptor. It has no buffer and no lock, since a write may fail or wait for ever."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._mid_line = False

    def write(self, line: str) -> None:
        """Raises OSError. If that cuts this line short, the next one still starts on a line of its own."""
        data = b"\n" * self._mid_line + f"{line}\n".encode(errors="backslashreplace")
        while data:
            count = os.write(self._descriptor, data)
            self._mid_line, data = not data[:count].endswith(b"\n"), data[count:]
