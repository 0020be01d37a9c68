"""Tells a child that hangs from one that works: its work loop sends beats, and the first process listens for them."""

import asyncio
import time
from collections.abc import Callable, Iterable
from typing import NoReturn

from samebit._errors import StartupError
from samebit._messages import Alive

BEAT_SECONDS = 0.25


class Heartbeat:
    """Called from the work loop itself. A thread of its own would beat on while the work hangs."""

    def __init__(self, role: str, send: Callable[[list[Alive]], None]) -> None:
        self._role = role
        self._send = send
        self._due = 0.0

    def __call__(self) -> None:
        if (now := time.monotonic()) >= self._due:
            self._due = now + BEAT_SECONDS / 2
            self._send([Alive(self._role)])


class Watchdog:
    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._silence = {"detokenizer": 0.0, "scheduler": 0.0}

    def hear(self, messages: Iterable[object]) -> None:
        for message in messages:
            if isinstance(message, Alive):
                self._silence[message.role] = 0

    def tick(self) -> None:
        """It counts ticks and not the clock, so that a pause of this process or of the machine is no child's fault."""
        for role in self._silence:
            self._silence[role] += BEAT_SECONDS
        if self._silence["scheduler"] > self._seconds:
            # Its beats pass through the detokenizer, so if that is silent too, it is the one to name.
            role = "detokenizer" if self._silence["detokenizer"] > self._seconds / 2 else "scheduler"
            raise StartupError(f"the {role} process made no progress in {self._seconds:g} s (--watchdog-timeout)")

    async def watch(self) -> NoReturn:
        while True:
            await asyncio.sleep(BEAT_SECONDS)
            self.tick()
