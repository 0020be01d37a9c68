"""The scheduler or the detokenizer on a host of its own.

It is the same child as on one host. Its parent carries its messages to and from tcp, so the beats on the network go on
however long a step takes, and the watchdog stays on the host where it can end what hangs.
"""

import asyncio
import contextlib
import itertools
from typing import NoReturn

from samebit.base.errors import RingBroken
from samebit.config.model_config import ModelConfig
from samebit.config.settings import Settings
from samebit.multihost.tcp_link import TcpLink
from samebit.processes.supervisor import Supervisor, until_one_fails
from samebit.protocol.messages import Goodbye, Hello


class Relay:
    """The parent of a lone scheduler or detokenizer, which carries its messages over tcp."""

    def __init__(self, settings: Settings, config: ModelConfig, link: TcpLink) -> None:
        self.ready = asyncio.Event()  # its child is, whatever the other roles do
        self._settings = settings
        self._config = config
        self._link = link

    async def run(self) -> NoReturn:
        """Serves until it is cancelled, or raises FatalError."""
        assert self._settings.role != "all" and self._settings.role != "replica"
        async with self._link, Supervisor.start([self._settings.role], self._settings, self._config) as child:
            await until_one_fails(child.watch(), self._link.watch(), self._carry_in(child), self._carry_out(child))

    async def drain(self, seconds: float) -> None:
        """Waits at most so long for the ring to have no work. Only the tokenizer manager can turn requests away."""
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._link.until_idle(), seconds)

    async def _carry_in(self, child: Supervisor) -> NoReturn:
        greeted = False  # once anything may have been lost, nothing makes sense before the next Hello
        while True:
            try:
                messages = await self._link.receive()
            except RingBroken:
                child.send([Goodbye()] if greeted else [])
                greeted = False
                continue
            if not greeted:
                messages = list(itertools.dropwhile(lambda message: not isinstance(message, Hello), messages))
                greeted = bool(messages)
            child.send(messages)

    async def _carry_out(self, child: Supervisor) -> NoReturn:
        while True:
            messages = await child.receive()
            if child.loaded.is_set() and not self.ready.is_set():
                self._link.own_error = ""
                self.ready.set()
            self._link.send(messages)
            await asyncio.sleep(0)
