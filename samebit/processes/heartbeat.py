"""Tells a child that hangs from one that works: its work loop sends beats, and its parent listens for them."""

import asyncio
import time
from collections.abc import Callable, Iterable
from typing import NoReturn

from samebit.base.errors import FatalError
from samebit.protocol.messages import Alive

BEAT_SECONDS = 0.25


class Heartbeat:
    """A child's sender of beats.

    Called from the work loop itself. A thread of its own would beat on while the work hangs.
    """

    def __init__(self, role: str, send: Callable[[list[Alive]], None]) -> None:
        self._role = role
        self._send = send
        self._due = 0.0

    def __call__(self) -> None:
        if (now := time.monotonic()) >= self._due:
            self._due = now + BEAT_SECONDS / 2
            self._send([Alive(self._role)])


class Watchdog:
    """A parent's count of how long each child has been silent."""

    def __init__(self, roles: Iterable[str], seconds: float) -> None:
        """`roles` are in the order of the ring."""
        self.has_heard_all = asyncio.Event()
        self._seconds = seconds
        self._silence = dict.fromkeys(roles, 0.0)
        self._unheard = set(self._silence)

    def hear(self, beat: Alive) -> None:
        self._silence[beat.role] = 0
        self._unheard.discard(beat.role)
        if not self._unheard:
            self.has_heard_all.set()

    def tick(self) -> None:
        """It counts ticks and not the clock, so that a pause of this process or of the machine is no child's fault."""
        for role in self._silence:
            self._silence[role] += BEAT_SECONDS
        if max(self._silence.values()) > self._seconds:
            # Beats pass through the roles that follow, so the last one that is silent is the one to name.
            *_, role = (role for role, silence in self._silence.items() if silence > self._seconds / 2)
            raise FatalError(f"the {role} process made no progress in {self._seconds:g} s (--watchdog-timeout)")

    async def watch(self) -> NoReturn:
        await self.has_heard_all.wait()  # loading takes as long as it takes
        while True:
            await asyncio.sleep(BEAT_SECONDS)
            self.tick()
