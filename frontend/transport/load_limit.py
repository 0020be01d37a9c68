"""Bounds the work that the server has taken on, and sees it out before the server stops."""

import asyncio
import contextlib
from collections.abc import Callable, Iterator

from samebit.base.errors import Overloaded, Unavailable
from samebit.config.limits import flag
from samebit.config.settings import Settings

_BYTES_PER_CHOICE = 16  # a choice takes about as much memory as so many bytes of a prompt come to


class LoadLimit:
    """The count of open requests and of their bytes, which turns new ones away when it is full.

    A request counts from its first byte to the last of its response.

    While there is any room, one of any size gets in, so a large one has the same chance as a small one.
    """

    def __init__(self, settings: Settings) -> None:
        self.requests = 0
        self.draining = False
        self._bytes = 0
        self._settings = settings
        self._empty = asyncio.Event()

    @contextlib.contextmanager
    def admit(self, open_choices: int, replicas: int = 1) -> Iterator[Callable[[int], None]]:
        """Yields a function that counts the request's bytes as they come."""
        self.check_open()
        self._check("max_queued_requests", self.requests + 1 - replicas * self._settings.max_running_requests)
        self._check("max_queued_bytes", self._bytes + _BYTES_PER_CHOICE * open_choices)
        own = 0

        def count(size: int) -> None:
            nonlocal own
            own, self._bytes = own + size, self._bytes + size
            # Many may have got in before they had a size. Up to twice the limit, none of them is turned out again.
            self._check("max_queued_bytes", (self._bytes - own) // 2)

        self.requests += 1
        self._empty.clear()
        try:
            yield count
        finally:
            self.requests, self._bytes = self.requests - 1, self._bytes - own
            if not self.requests:
                self._empty.set()

    def check_open(self) -> None:
        if self.draining:
            raise Unavailable("the server is shutting down")

    async def drain(self, seconds: float) -> None:
        """Lets nothing more in, and waits at most so long for what is inside."""
        self.draining = True
        if self.requests:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._empty.wait(), seconds)

    def _check(self, limit: str, value: int) -> None:
        if value > (most := getattr(self._settings, limit)):
            raise Overloaded(f"the queue is full ({flag(limit)} {most}); try again")
