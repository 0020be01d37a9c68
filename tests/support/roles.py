"""The three roles as servers of their own, on loopback or each in a network namespace."""

import contextlib
import os

from support.network import Host
from support.server import LAUNCH, free_ports, start

ROLES = MANAGER, SCHEDULER, DETOKENIZER = "tokenizer-manager", "scheduler", "detokenizer"
NEXT = dict(zip(ROLES, ROLES[1:] + ROLES[:1], strict=True))
SECRET = "a secret that is long enough\n"


class Roles(contextlib.ExitStack):
    def __init__(self, model, *flags):
        super().__init__()
        self.servers = {}
        self.ports = dict(zip(ROLES, free_ports(3), strict=True))
        self.inboxes = dict(zip(ROLES, (f"127.0.0.1:{port}" for port in free_ports(3)), strict=True))
        self._model, self._flags = model, flags

    def start(self, role, *flags, model=None, secret=SECRET):
        """Without waiting for it."""
        place = ["--role", role, "--ring-listen", self.inboxes[role], "--ring-next", self.inboxes[NEXT[role]]]
        arguments = [*place, "--port", self.ports[role], *self._flags, *flags]
        env = os.environ | ({"SAMEBIT_RING_SECRET": secret} if secret else {})
        server = self.enter_context(start(model or self._model, *arguments, command=self.command(role), env=env))
        server.url = f"http://127.0.0.1:{self.ports[role]}"
        self.servers[role] = server
        return server

    def command(self, role):
        return None


class Hosts(Roles):
    """A wire for each hop, and no other way in or out. This thread moves to the tokenizer manager's host."""

    def __enter__(self):
        self._hosts = {role: self.enter_context(Host(role)) for role in ROLES}
        for number, (role, following) in enumerate(NEXT.items()):
            near, far = self._hosts[role], self._hosts[following]
            near.ip(f"link add outbound up type veth peer name inbound netns {far.name}")
            near.ip(f"address add 192.0.2.{4 * number + 1}/30 dev outbound")
            far.ip(f"address add 192.0.2.{4 * number + 2}/30 dev inbound", "link set inbound up")
            self.inboxes[following] = f"192.0.2.{4 * number + 2}:31000"
        self.enter_context(self._hosts[MANAGER].visited())
        return self

    def command(self, role):
        return [*self._hosts[role].prefix, *LAUNCH]

    def set_wire(self, role, state):
        """The one from this role to the next."""
        self._hosts[role].ip(f"link set outbound {state}")
