"""A stretch of the ring that runs in this process's children, as one object: started, watched and ended together."""

import asyncio
import contextlib
import shutil
from collections.abc import AsyncIterator, Coroutine, Iterator, Sequence
from pathlib import Path
from typing import Any, NoReturn

from samebit.base.errors import FatalError
from samebit.config.model_config import ModelConfig
from samebit.config.settings import Role, Settings
from samebit.processes.child import ChildConfig, ReplicaConfig, child
from samebit.processes.heartbeat import Watchdog
from samebit.processes.ipc import INCOMING, NEXT, IpcLink, socket_folder
from samebit.protocol.messages import Alive, Fatal, Ready

_OF_CHILDREN = {Alive, Fatal, Ready}  # a match on every message would add to the cost of each token


class Supervisor:
    """The parent's handle on its child processes.

    `send` leads to the first of the roles, and `receive` has what the last one sends on.
    """

    def __init__(
        self, folder: Path, link: IpcLink[Any], ends: list[asyncio.Future[NoReturn]], watchdog: Watchdog
    ) -> None:
        self.send = link.send
        self.loaded = watchdog.has_heard_all
        self._folder = folder
        self._link = link
        self._ends = ends
        self._watchdog = watchdog

    @classmethod
    @contextlib.asynccontextmanager
    async def start(
        cls, roles: Sequence[Role], settings: Settings, config: ModelConfig, replica: ReplicaConfig | None = None
    ) -> AsyncIterator["Supervisor"]:
        async with contextlib.AsyncExitStack() as stack:
            folder = stack.enter_context(socket_folder())
            link: IpcLink[Any] = IpcLink(Path(folder), NEXT[roles[-1]], INCOMING[NEXT[roles[-1]]], roles[0])
            stack.callback(link.close)
            child_config = ChildConfig(folder, settings, config, replica)
            ends = [await stack.enter_async_context(child(*one, child_config)) for one in _processes(roles, settings)]
            yield cls(Path(folder), link, ends, Watchdog(roles, settings.watchdog_timeout))

    async def receive(self) -> list[Any]:
        """Raises FatalError if a child says that it cannot go on."""
        messages = await self._link.receive_async()
        for message in [one for one in messages if type(one) in _OF_CHILDREN]:
            match message:
                case Alive():
                    self._watchdog.hear(message)
                case Fatal():
                    raise FatalError(message.reason)
                case Ready():  # every socket is connected, so from now on no way of ending can leave a file behind
                    shutil.rmtree(self._folder, ignore_errors=True)
        return [one for one in messages if type(one) is not Alive]

    async def until_connected(self) -> None:
        """Between processes of one host nothing is lost: what is sent waits for its reader."""

    async def watch(self) -> NoReturn:
        """Raises FatalError when a child ends or hangs."""
        await until_one_fails(self._watchdog.watch(), *map(_outcome, self._ends))


async def until_one_fails(*parts: Coroutine[Any, Any, NoReturn]) -> NoReturn:
    """Runs them side by side, and raises the first one's error."""
    tasks = [asyncio.create_task(part) for part in parts]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        errors = [task.exception() for task in tasks if not task.cancel()]
    assert errors[0] is not None
    raise errors[0]


async def _outcome(end: asyncio.Future[NoReturn]) -> NoReturn:
    await asyncio.shield(end)


def _processes(roles: Sequence[Role], settings: Settings) -> Iterator[tuple[str, list[str]]]:
    for role in roles:
        yield role, [f"samebit.{role}.process"]
    for rank in range(1, settings.tp_size if "scheduler" in roles else 0):
        yield f"rank {rank}", ["samebit.scheduler.rank_process", str(rank)]
