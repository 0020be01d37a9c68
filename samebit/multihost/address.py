"""HOST:PORT, as --ring-listen and --ring-next take it."""

import contextlib
import ipaddress
import re
from typing import NamedTuple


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
