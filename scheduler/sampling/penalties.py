"""The tokens that a choice's penalties apply to."""

from __future__ import annotations

import copy
from collections import Counter
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from samebit.kernels.interface import PerToken


class History:
    """The tokens that a choice has seen, and how often it has generated each.

    A list and not a table over the vocabulary, since it travels to the device with every draw.
    """

    def __init__(self, prompt: Iterable[int], output: Iterable[int] = ()) -> None:
        counts = dict.fromkeys(prompt, 0) | Counter(output)
        self._place = {token: place for place, token in enumerate(counts)}
        self._tokens = np.fromiter(self._place, np.int32)
        self._counts: NDArray[np.float32] = np.fromiter(counts.values(), np.float32)

    def count(self, token: int) -> None:
        place = self._place.setdefault(token, len(self._place))
        if place == len(self._tokens):
            self._tokens, self._counts = np.pad(self._tokens, (0, place + 16)), np.pad(self._counts, (0, place + 16))
        self._tokens[place] = token
        self._counts[place] += 1

    def view(self) -> PerToken:
        """Valid until the next token is counted."""
        return self._tokens[: len(self._place)], self._counts[: len(self._place)]

    def __copy__(self) -> History:
        twin = History(())
        twin._place, twin._tokens, twin._counts = copy.copy(self._place), self._tokens.copy(), self._counts.copy()
        return twin
