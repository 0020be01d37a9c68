"""Follows the thought at the start of a reply, for the requests whose stop strings do not count in it."""

import abc
from typing import ClassVar, Literal

from samebit.detokenizer.stop_strings import Match
from samebit.text.markup import harmony, think
from samebit.text.markup.think import END_THINK, THINK


class ThoughtTracker(abc.ABC):
    """Where one choice's thought ends."""

    tags: ClassVar[tuple[str, ...]]
    _closing: ClassVar[str]

    def __init__(self, is_open: bool) -> None:
        self._state: Literal["undecided", "header", "open", "closing", "over"] = "open" if is_open else "undecided"
        self._recent = ""  # what may yet become the next tag
        self._end = 0  # in the whole text

    @property
    def undecided(self) -> bool:
        """Whether the text so far may be the start of a thought, or of an answer."""
        return self._state == "undecided"

    def covers(self, match: Match) -> bool:
        """A stop string that names the closing tag is meant for the thought, and always counts."""
        return match.start < self._end and self._closing not in match.stop

    @staticmethod
    @abc.abstractmethod
    def is_open_after(text: str) -> bool: ...

    @abc.abstractmethod
    def feed(self, text: str, length: int) -> None:
        """`text` may be a tag that the whole text leaves out. `length` is that of the whole text, so far."""

    def _after_thought(self, text: str, length: int) -> str | None:
        """What follows the closing tag, if that has come."""
        _, closed, after = text.partition(self._closing)
        self._recent, self._end = "" if closed else text[-len(self._closing) :], length - len(after)
        return after if closed else None


class ThinkTracker(ThoughtTracker):
    """A thought between <think> tags. The newlines after its closing tag belong to it, as they do in a chat."""

    tags, _closing = (THINK, END_THINK), END_THINK
    is_open_after = staticmethod(think.ends_in_thought)

    def feed(self, text: str, length: int) -> None:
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
            if (after := self._after_thought(text, length)) is None:
                return
            text = after
        answer = text.lstrip("\n")
        self._state, self._end = "over" if answer else "closing", length - len(answer)


class HarmonyTracker(ThoughtTracker):
    """Messages in the channel `analysis`. The header of the first other message belongs to the thought."""

    tags, _closing = harmony.TAGS, harmony.END
    is_open_after = staticmethod(harmony.ends_in_thought)
    _OPENINGS = (harmony.START, harmony.CHANNEL, harmony.TO)

    def feed(self, text: str, length: int) -> None:
        rest: str | None = self._recent + text
        while rest is not None and self._state != "over":
            rest = self._step(rest, length)

    def _step(self, text: str, length: int) -> str | None:
        """What is left of the text for the next state."""
        if self._state == "open":
            after = self._after_thought(text, length)
            self._state = "open" if after is None else "undecided"
            return after
        self._recent = text = text.lstrip()
        if not text.startswith(self._OPENINGS):
            self._state = "undecided" if any(opening.startswith(text) for opening in self._OPENINGS) else "over"
            return None
        header, ended, after = text.partition(harmony.MESSAGE)
        is_thought = (header + ended).removeprefix(harmony.ASSISTANT) == harmony.THOUGHT
        self._state, self._end = "open" if is_thought else "over" if ended else "header", length - len(after)
        return after if ended else None
