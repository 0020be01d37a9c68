"""Finds stop strings in text that arrives in pieces."""

import bisect
import functools
from collections import deque
from typing import NamedTuple


class Match(NamedTuple):
    """A stop string that was found, and where it lies in the whole text."""

    start: int
    stop: str
    end: int


@functools.lru_cache(16)  # a request's choices share them
def _prepared(stops: tuple[str, ...]) -> tuple[list[str], tuple[bytes, ...], frozenset[str]]:
    """In order; as bytes, which compare at the same speed whatever characters they hold; and their initials."""
    return sorted(stops), tuple(stop.encode() for stop in stops), frozenset(stop[0] for stop in stops)


class StopMatcher:
    """One choice's search for its stop strings.

    A character costs one comparison with all of them, and two binary searches on average, each in one library call.
    """

    def __init__(self, stops: tuple[str, ...]) -> None:
        self._stops = stops
        self._sorted, self._encoded, self._initials = _prepared(stops)
        self._tail = ""  # the longest end of the text that may yet become a stop string
        self._places: deque[int] = deque()  # of its characters, in the whole text
        self._length = 0

    def __copy__(self) -> "StopMatcher":
        twin = StopMatcher(self._stops)
        twin._tail, twin._places, twin._length = self._tail, self._places.copy(), self._length
        return twin

    @property
    def decided(self) -> int:
        """How much of the text no later stop string can begin in."""
        return self._places[0] if self._places else self._length

    def feed(self, text: str) -> list[Match]:
        """The stop strings that `text` completes."""
        matches = []
        for character in text:
            self._length += 1
            if self._tail or character in self._initials:
                matches += self._extend(character, self._length - 1)
        return matches

    def feed_skipped(self, spelling: str) -> list[Match]:
        """A special token that the text leaves out. It counts, as a whole, if a stop string names it."""
        return self._extend(spelling, self._length) if any(spelling in stop for stop in self._stops) else []

    def _extend(self, unit: str, place: int) -> list[Match]:
        tail = self._tail + unit
        self._places.extend([place] * len(unit))
        matches = []
        if (data := tail.encode()).endswith(self._encoded):
            ended = (stop for stop, own in zip(self._stops, self._encoded, strict=True) if data.endswith(own))
            matches = [Match(self._places[-len(stop)], stop, self._length) for stop in ended if len(stop) >= len(unit)]
        while tail and not self._may_grow(tail):
            tail = tail[1:]
            self._places.popleft()
        self._tail = tail
        return matches

    def _may_grow(self, text: str) -> bool:
        """The strings that begin with a text come right after it in sorted order."""
        after = bisect.bisect_right(self._sorted, text)
        return after < len(self._sorted) and self._sorted[after].startswith(text)
