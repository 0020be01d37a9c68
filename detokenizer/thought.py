"""Follows the thought at the start of a reply, for the requests whose stop strings do not count in it."""

from typing import Literal

from samebit.detokenizer.stop_strings import Match
from samebit.text.markup import END_THINK, THINK


class ThoughtTracker:
    """Where one choice's thought ends. The newlines after its closing tag belong to it, as they do in a chat."""

    def __init__(self, is_open: bool) -> None:
        self._state: Literal["undecided", "open", "closing", "over"] = "open" if is_open else "undecided"
        self._recent = ""  # what may yet become the next tag
        self._end = 0  # in the whole text

    @property
    def undecided(self) -> bool:
        """Whether the text so far may be the start of a thought, or of an answer."""
        return self._state == "undecided"

    def feed(self, text: str, length: int) -> None:
        """`text` may be a tag that the whole text leaves out. `length` is that of the whole text, so far."""
        if self._state == "over":
            return
        text = self._recent + text
        if self._state == "undecided":
            text = text.lstrip()
            if not text.startswith(THINK):
                self._state, self._recent = "undecided" if THINK.startswith(text) else "over", text
                return
            self._state = "open"
        if self._state == "open":
            _, closed, after = text.partition(END_THINK)
            self._recent, self._end = "" if closed else text[-len(END_THINK) :], length
            if not closed:
                return
            text = after
        answer = text.lstrip("\n")
        self._state, self._end = "over" if answer else "closing", length - len(answer)

    def covers(self, match: Match) -> bool:
        """A stop string that names the closing tag is meant for the thought, and always counts."""
        return match.start < self._end and END_THINK not in match.stop
