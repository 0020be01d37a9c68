"""Which tokens would complete a banned run. A token costs what its output matches, however many runs there are."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

Bits = tuple[NDArray[np.intp], NDArray[np.uint8]]
"""Some bytes of a mask, and the bits to keep in each."""


class BadWords:
    """A trie of the runs, read backwards from their last token but one. A node is built when an output reaches it."""

    def __init__(self, runs: Sequence[tuple[int, ...]], depth: int = 0) -> None:
        self._runs = runs
        self._depth = depth

    def after(self, output: list[int]) -> Iterator[Bits]:
        """For the runs of two tokens or more."""
        node: BadWords | None = self
        for token in reversed(output):
            assert node is not None
            if (node := node._children.get(token)) is None:
                return
            if node.completing:
                yield node._bits

    @functools.cached_property
    def completing(self) -> list[int]:
        """The last tokens of the runs that are matched up to there. At the root, those are never allowed."""
        return [run[-1] for run in self._runs if len(run) == self._depth + 1]

    @functools.cached_property
    def _children(self) -> dict[int, BadWords]:
        groups = defaultdict(list)
        for run in self._runs:
            if len(run) > self._depth + 1:
                groups[run[-2 - self._depth]].append(run)
        return {token: BadWords(runs, self._depth + 1) for token, runs in groups.items()}

    @functools.cached_property
    def _bits(self) -> Bits:
        kept: dict[int, int] = {}
        for token in self.completing:
            kept[token // 8] = kept.get(token // 8, 0xFF) & ~(1 << token % 8)
        return np.fromiter(kept, np.intp), np.fromiter(kept.values(), np.uint8)
