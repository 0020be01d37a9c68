"""Sends a trainer's actions to the scheduler, and waits for each one's answer."""

import asyncio
import secrets
from collections.abc import Callable

from samebit.base.errors import InvalidRequest, Unavailable
from samebit.protocol.commands import Action
from samebit.protocol.messages import Command, CommandResult, State, ToScheduler


class Commands:
    """The commands that await their results."""

    def __init__(self, state: State, send: Callable[[list[ToScheduler]], None]) -> None:
        self.state = state  # as of the last answer
        self._send = send
        self._open: dict[int, asyncio.Future[str]] = {}
        self._shut_down: str | None = None

    async def run(self, action: Action) -> str:
        """Returns what the scheduler says, or raises it as InvalidRequest. Cancelling does not call the action back."""
        if self._shut_down is not None:
            raise Unavailable(self._shut_down)
        # Not a count, since an earlier session's command may still be under way.
        self._send([Command(number := secrets.randbits(63), action)])
        self._open[number] = asyncio.get_running_loop().create_future()
        try:
            return await self._open[number]
        finally:
            del self._open[number]

    def receive(self, done: CommandResult) -> None:
        self.state = done.state
        if (answer := self._open.get(done.number)) and not answer.done():
            if done.ok:
                answer.set_result(done.message)
            else:
                answer.set_exception((Unavailable if done.unavailable else InvalidRequest)(done.message))

    def shut_down(self, reason: str) -> None:
        self._shut_down = reason
        for answer in self._open.values():
            if not answer.done():
                answer.set_exception(Unavailable(reason))
