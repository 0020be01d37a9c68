"""The replicas of --dp-size, which are this process's children. One that dies is started again."""

import asyncio
import logging
import os
import secrets
import time
from typing import NoReturn, Self

from samebit.base.errors import FatalError
from samebit.config.model_config import ModelConfig
from samebit.config.settings import Settings
from samebit.fleet.link import FleetLink
from samebit.fleet.replica import Replica
from samebit.processes.child import ReplicaConfig
from samebit.processes.supervisor import Supervisor, until_one_fails

_FIRST_WAIT, _LONGEST_WAIT = 0.5, 60.0  # seconds before a restart. It doubles with each
_STEADY_SECONDS = 10  # a replica that has lived so long starts from the first wait again
_log = logging.getLogger(__name__)


class LocalFleet(FleetLink):
    """A fleet on one host. Until all replicas have served once, a failure of any is the server's."""

    def __init__(self, settings: Settings, config: ModelConfig) -> None:
        super().__init__(quorum=settings.dp_size)
        self._settings = settings
        self._config = config
        self._secret = secrets.token_hex(32)  # any user of the host can reach a port on loopback

    async def __aenter__(self) -> Self:
        self._tasks = [asyncio.create_task(self._keep_alive(number)) for number in range(self._settings.dp_size)]
        return self

    async def __aexit__(self, *error: object) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def _carry(self) -> NoReturn:
        ended, _ = await asyncio.wait(self._tasks, return_when=asyncio.FIRST_COMPLETED)
        await ended.pop()

    async def _keep_alive(self, number: int) -> NoReturn:
        wait = _FIRST_WAIT
        while True:
            began = time.monotonic()
            try:
                await self._run(number)
            except (FatalError, OSError) as error:
                if not self.fleet.is_open:
                    raise
                wait = _FIRST_WAIT if time.monotonic() - began > _STEADY_SECONDS else wait
                _log.warning("replica %d starts again in %g s, after this: %s", number, wait, error)
            await asyncio.sleep(wait)
            wait = min(_LONGEST_WAIT, 2 * wait)

    async def _run(self, number: int) -> NoReturn:
        own = ReplicaConfig("127.0.0.1", 0, self._secret, _gpus_of(number, self._settings.tp_size))
        async with Supervisor.start(["scheduler", "detokenizer"], self._settings, self._config, own) as children:
            replica = self.fleet.join(str(number), "mixed", children.send)
            try:
                await until_one_fails(children.watch(), self._pass_on(children, replica))
            except FatalError as error:
                if self.fleet.is_open:
                    self.fleet.lose(replica, str(error))  # now, and not when all its processes have ended
                raise

    async def _pass_on(self, children: Supervisor, replica: Replica) -> NoReturn:
        while True:
            self.fleet.receive(replica, await children.receive())
            if replica.problem and not self.fleet.is_open:
                raise FatalError(f"replica {replica.name} {replica.problem}")
            await asyncio.sleep(0)  # a full inbox must not keep the others from running


def _gpus_of(replica: int, ranks: int) -> str:
    """Its share of those that this process may see. On a host without any, the numbers lead nowhere."""
    own, visible = range(replica * ranks, (replica + 1) * ranks), os.environ.get("CUDA_VISIBLE_DEVICES")
    return ",".join(map(str, own) if visible is None else visible.split(",")[own.start : own.stop])
