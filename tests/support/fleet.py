"""A fleet's tokenizer manager and replicas as servers of their own, on loopback or each in a network namespace."""

import asyncio
import contextlib
import itertools
import os

from prometheus_client.parser import text_string_to_metric_families

from support.client import until_status
from support.network import Host
from support.roles import SECRET
from support.server import LAUNCH, free_ports, start


class Servers(contextlib.ExitStack):
    def __init__(self, model, *flags):
        super().__init__()
        self._model, self._flags = model, flags
        self._ports = free_ports(2)
        self._hub = f"127.0.0.1:{self._ports[1]}"

    def manager(self):
        """Like `replica`, it does not wait. A second one takes the ports of the first."""
        return self._start(self._ports[0], None, "--role", "tokenizer-manager", "--ring-listen", self._hub)

    def replica(self, *flags):
        port, own = free_ports(2)
        return self._start(port, None, *self._joining(f"127.0.0.1:{own}"), *flags)

    def _joining(self, listen):
        return "--role", "replica", "--ring-listen", listen, "--ring-next", self._hub

    def _start(self, port, command, *flags):
        env = os.environ | {"SAMEBIT_RING_SECRET": SECRET}
        server = self.enter_context(start(self._model, "--port", port, *self._flags, *flags, command=command, env=env))
        server.url = f"http://127.0.0.1:{port}"
        return server


class Lan(Servers):
    """Each replica has a host of its own, with one wire to a bridge on the manager's. This thread moves there."""

    def __enter__(self):
        self._numbers, self._wires, self._hub = itertools.count(2), {}, "192.0.2.1:31000"
        self._centre = self.enter_context(Host("manager"))
        self._centre.ip("link add lan up type bridge", "address add 192.0.2.1/24 dev lan")
        self.enter_context(self._centre.visited())
        return self

    def manager(self):
        flags = "--role", "tokenizer-manager", "--ring-listen", self._hub
        return self._start(self._ports[0], [*self._centre.prefix, *LAUNCH], *flags)

    def replica(self, *flags):
        host = self.enter_context(Host(f"replica-{(number := next(self._numbers))}"))
        self._centre.ip(f"link add wire{number} up master lan type veth peer name wire netns {host.name}")
        host.ip(f"address add 192.0.2.{number}/24 dev wire", "link set wire up")
        server = self._start(30000 + number, [*host.prefix, *LAUNCH], *self._joining("0.0.0.0:31001"), *flags)
        self._wires[server.port] = host, f"wire{number}"
        return server

    def set_wire(self, replica, state):
        self._centre.ip(f"link set {self._wires[replica.port][1]} {state}")

    def block(self, replica, other):
        """The two can still reach the manager."""
        self._wires[replica.port][0].ip(f"route add unreachable 192.0.2.{other.port - 30000}")


async def series(client, name):
    """A metric's value for each replica, by the port in its name."""
    async with client.get("/metrics") as response:
        samples = (one for family in text_string_to_metric_families(await response.text()) for one in family.samples)
    return {one.labels["replica"].rpartition(":")[2]: one.value for one in samples if one.name == name}


async def until_serving(client, count):
    await until_status(client, "/live", 200)
    async with asyncio.timeout(120):
        while sum((await series(client, "samebit:replica_serving")).values()) != count:  # noqa: ASYNC110
            await asyncio.sleep(0.05)
