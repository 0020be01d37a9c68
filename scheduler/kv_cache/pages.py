"""Who holds which page of the KV pool."""

import contextlib
from array import array
from collections.abc import Iterable, Iterator


def page_table(pages: Iterable[int] = ()) -> "array[int]":
    """A sequence's pages, as the words that the kernels read. So a batch copies a table in one piece."""
    return array("i", pages)


class PagePool:
    """The pages' reference counts. Each sequence that reads a page holds it, and so does the prefix cache."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.holders = [0] * size
        self.free = list(reversed(range(size)))  # a stack, so that memory never needed is never touched

    def allocate(self) -> int:
        page = self.free.pop()
        self.holders[page] = 1
        return page

    def hold(self, page: int) -> None:
        self.holders[page] += 1

    def release(self, page: int) -> None:
        self.holders[page] -= 1
        if self.holders[page] == 0:
            self.free.append(page)

    @contextlib.contextmanager
    def released_on_error(self, pages: list[int]) -> Iterator[None]:
        try:
            yield
        except BaseException:
            for page in pages:
                self.release(page)
            raise
