"""Each position's routed experts, kept in host memory under the numbers of its KV page and slot."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from samebit.kernels.interface import PAGE_SIZE, Contents
from samebit.protocol.messages import RouteFormat


class RouteStore:
    """Routes are written and copied with their pages. So whoever is given a page, from the cache too, has them."""

    def __init__(self, pages: int, form: RouteFormat) -> None:
        self._rows = np.zeros((pages, PAGE_SIZE, form.layers, form.top_k), form.dtype)
        self._bytes = self._rows.reshape(pages, -1).view(np.uint8)
        self.page_bytes: int = self._bytes.shape[1]

    def write(self, pages: Sequence[int], start: int, rows: NDArray[Any]) -> None:
        self._rows[_slots(pages, start, start + len(rows))] = rows

    def read(self, pages: Sequence[int], start: int, end: int) -> bytes:
        return self._rows[_slots(pages, start, end)].tobytes() if start < end else b""

    def write_pages(self, pages: list[int], contents: Contents) -> None:
        self._bytes[pages] = contents

    def read_pages(self, pages: list[int]) -> Contents:
        return self._bytes[pages]

    def copy_page(self, source: int, target: int) -> None:
        self._rows[target] = self._rows[source]


def _slots(pages: Sequence[int], start: int, end: int) -> tuple[Any, Any]:
    first = start // PAGE_SIZE
    if first == (end - 1) // PAGE_SIZE:  # as for every decode, which a slice serves many times faster
        return pages[first], slice(start % PAGE_SIZE, end - first * PAGE_SIZE)
    numbers, slots = np.divmod(np.arange(start, end), PAGE_SIZE)
    return np.array(pages[first : numbers[-1] + 1])[numbers - first], slots
