"""HOST:PORT, as --ring-listen and --ring-next take it."""

import contextlib
import ipaddress
import re
import socket
from typing import NamedTuple


def listening_host(host: str) -> str:
    """`::` stands for every address of both families, so on a kernel without IPv6 it is 0.0.0.0."""
    host = host.removeprefix("[").removesuffix("]")
    return "0.0.0.0" if host == "::" and not socket.has_dualstack_ipv6() else host


class Address(NamedTuple):
    """A role's host and port."""

    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> "Address":
        given = re.fullmatch(r"(?:tcp://)?(?:\[([0-9a-f:.]+)\]|(\w[\w.-]*)):(\d{1,5})", text.strip().lower(), re.ASCII)
        if not (given and 0 < int(given[3]) < 2**16):
            raise ValueError(f"expected HOST:PORT, such as 127.0.0.1:31000 or [::1]:31000, not {text!r}")
        return cls("127.0.0.1" if given[2] == "localhost" else given[1] or given[2], int(given[3]))

    @property
    def is_ipv6(self) -> bool:
        return ":" in self.host

    @property
    def on_loopback(self) -> bool:
        """Not by a name, which may lead elsewhere the next time that it is looked up."""
        with contextlib.suppress(ValueError):
            return ipaddress.ip_address(self.host).is_loopback
        return False

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if self.is_ipv6 else f"{self.host}:{self.port}"


def listening(text: str) -> Address:
    """As --ring-listen means it."""
    host, port = Address.parse(text)
    return Address(listening_host(host), port)
