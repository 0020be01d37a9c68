"""A fleet in the place of the engine's ring."""

import abc
import asyncio
from typing import NoReturn, Self

from samebit.fleet.fleet import Fleet
from samebit.processes.heartbeat import BEAT_SECONDS
from samebit.processes.supervisor import until_one_fails
from samebit.protocol.messages import ToManager


class FleetLink(abc.ABC):
    """The Fleet on an event loop. A subclass brings the replicas."""

    def __init__(self, quorum: int) -> None:
        self._arrivals: asyncio.Queue[list[ToManager]] = asyncio.Queue()
        self.fleet = Fleet(self._arrivals.put_nowait, quorum)
        self.send = self.fleet.send

    @abc.abstractmethod
    async def __aenter__(self) -> Self: ...

    @abc.abstractmethod
    async def __aexit__(self, *error: object) -> None: ...

    async def receive(self) -> list[ToManager]:
        messages = await self._arrivals.get()
        while not self._arrivals.empty():
            messages += self._arrivals.get_nowait()
        return messages

    async def until_connected(self) -> None:  # noqa: B027 (a fleet's one session never breaks)
        pass

    async def watch(self) -> NoReturn:
        await until_one_fails(self._carry(), self._keep_time())

    @abc.abstractmethod
    async def _carry(self) -> NoReturn:
        """Gives the fleet what its replicas send."""

    def _tick(self) -> None:
        self.fleet.tick()

    async def _keep_time(self) -> NoReturn:
        while True:
            await asyncio.sleep(BEAT_SECONDS)
            self._tick()
