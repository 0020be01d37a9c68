"""Finds stop strings in text that arrives in pieces."""

from typing import NamedTuple


class Match(NamedTuple):
    """A stop string that was found."""

    start: int  # in the whole text
    stop: str


class StopMatcher:
    """One choice's search for its stop strings."""

    def __init__(self, stops: tuple[str, ...]) -> None:
        self.undecided = ""  # the longest end of the text that may yet become a stop string
        self._stops = stops
        self._length = 0

    def feed(self, text: str) -> Match | None:
        """Of the stop strings that `text` completes, the one that starts first."""
        if not self._stops:
            return None
        window, old = self.undecided + text, len(self.undecided)
        self._length += len(text)
        begins = 0
        while begins < len(window) and not self._may_grow(window[begins:]):
            begins += 1
        self.undecided = window[begins:]

        found = [(window.find(stop, max(0, old - len(stop) + 1)), stop) for stop in self._stops]
        matches = [Match(self._length - len(window) + start, stop) for start, stop in found if start >= 0]
        return min(matches, default=None)

    def _may_grow(self, text: str) -> bool:
        return any(len(stop) > len(text) and stop.startswith(text) for stop in self._stops)
