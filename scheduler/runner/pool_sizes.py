"""How many pages the KV pool has, and the sliding pool beside it, out of one budget of memory."""

import bisect
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from samebit.base.errors import FatalError
from samebit.base.integers import ceil_div
from samebit.kernels.interface import PAGE_SIZE
from samebit.protocol.messages import SlidingPool

_MOST = 2**31
_WINDOWS_APART = 8  # the cache can keep a window for each prefix that is so many times as long
_KEPT_SHARE = 3 / 4  # of their memory, by the sliding layers. It bounds what sequences shorter than a window lose


class TokenBytes(NamedTuple):
    """What a token takes in the layers without a window, and in those with one."""

    full: int
    sliding: int


@dataclass(frozen=True)
class Windows:
    """What decides how many pages a model's sliding layers need."""

    window: int  # the widest
    context_length: int
    max_running: int
    tokens_in_flight: int  # of prefills, at most

    def pool(self, pages: int, limit: int) -> SlidingPool:
        """The one that goes with so many full pages. Within `limit`, it has a window for each running sequence."""
        reach, chunk = ceil_div(self.window - 1, PAGE_SIZE), ceil_div(self.tokens_in_flight, PAGE_SIZE)
        most_held = reach + 1 + chunk
        alone = most_held + 1  # with a copy of its last page. The first in priority must always get on
        running = self.max_running * (reach + 3) + 2 * chunk
        cached = ceil_div(pages * (reach + 1), min(_WINDOWS_APART * (reach + 1), self._context_pages))
        return SlidingPool(min(pages, max(alone, min(running, limit), cached)), reach, most_held)

    @property
    def _context_pages(self) -> int:
        return ceil_div(self.context_length, PAGE_SIZE)


def size_pools(
    token_bytes: TokenBytes,
    windows: Windows | None,
    room: tuple[int, int],
    tokens: int | None,
    least: Callable[[int], int] = int,
) -> tuple[int, SlidingPool | None]:
    """For so many `tokens`, or else for the first of `room`: the pools' usual share in bytes, and the most that fits.

    A page is the same tokens on every rank, so the one with the `least` room decides.
    """

    def tokens_in(budget: int, limit: int) -> int:
        def cost(count: int) -> int:
            window_pages = windows.pool(ceil_div(count, PAGE_SIZE), limit).pages if windows else 0
            return count * token_bytes.full + window_pages * PAGE_SIZE * token_bytes.sliding

        return least(bisect.bisect_right(range(1, _MOST), budget, key=cost))

    usual, most = room
    limit = _MOST if tokens else least(int(_KEPT_SHARE * usual / sum(token_bytes) / PAGE_SIZE))
    tokens, fitting = tokens or max(PAGE_SIZE, tokens_in(usual, limit)), tokens_in(most, limit)
    if tokens > fitting:
        raise FatalError(f"--max-total-tokens {tokens} needs more memory than is free; {fitting} tokens would fit")
    pages = ceil_div(tokens, PAGE_SIZE)
    return pages, windows.pool(pages, limit) if windows else None
