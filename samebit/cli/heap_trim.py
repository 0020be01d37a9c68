"""Gives back the memory of requests that have ended."""

import asyncio
import ctypes
import gc
import time
from collections.abc import Callable
from typing import NoReturn

_SHARE_OF_TIME = 0.01
_M_ARENA_MAX = -8


def share_one_heap() -> None:
    """Otherwise glibc gives each thread a heap, whose end it does not trim.

    Call it before any thread starts, even the log's: later threads share the heaps that there are by then.
    """
    _libc("mallopt")(_M_ARENA_MAX, 1)


async def trim_heap() -> NoReturn:
    """A request that is cut short is left in a cycle with its exception, and its backlog with it.

    Python starts a collection by the number of containers, which a backlog of any size hardly adds to.
    """
    while True:
        began = time.thread_time()
        gc.collect()
        _libc("malloc_trim")(0)
        await asyncio.sleep(max(1, (time.thread_time() - began) / _SHARE_OF_TIME))


def _libc(name: str) -> Callable[..., object]:
    """Does nothing with a C library other than glibc."""
    return getattr(ctypes.CDLL(None), name, lambda *_: 0)
