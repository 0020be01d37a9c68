"""Prompt lookup: guesses that a choice goes on as it, or another choice of its prompt, did after the same tokens."""

import sys
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass

from samebit.scheduler.batching.sequence import Sequence

_MATCH_LENGTHS = (2, 3, 6, 12, 24)
_EVEN_ODDS = 3  # in real rollouts, the guess after a match of n tokens is right about n times in n + 3
_DECAY = 0.9  # of a guess's weight in the hit rate, with each later one
_MOST_FINISHED = 1 << 15  # tokens that a group keeps
_END = chr(sys.maxunicode)  # of a finished output. No token is spelled so


@dataclass(eq=False, slots=True)
class Group:
    """The choices of one prompt, and the latest outputs of those that have finished."""

    key: Hashable
    open: int = 0  # choices
    finished: str = ""

    def keep(self, sequence: Sequence) -> None:
        own = _text_of(sequence.tokens[_output_start(sequence) :])
        self.finished = (self.finished + own + _END)[-_MOST_FINISHED:]


class Lookup:
    """One choice's tokens as a text to search, and how often its guesses have been right."""

    def __init__(self, sequence: Sequence, group: Group) -> None:
        self.group = group
        self._tokens = sequence.tokens
        self._output_start = _output_start(sequence)
        self._text = ""
        self._hits = self._expected_hits = 0.0
        self._last_guess: tuple[int, int, float] | None = None  # a position, its token, and the chance of that

    def catch_up(self) -> None:
        """With the choice's new tokens. A guess is judged even if it got no row, so trust can return at no cost."""
        self._text += _text_of(self._tokens[len(self._text) :])
        if self._last_guess and self._last_guess[0] < len(self._tokens):  # preemption may have dropped that draw
            position, guess, chance = self._last_guess
            self._hits = _DECAY * self._hits + (self._tokens[position] == guess)
            self._expected_hits = _DECAY * self._expected_hits + chance
        self._last_guess = None

    def guesses(self, running: Iterable["Lookup"], most: int) -> Iterator[tuple[int, float]]:
        """The next tokens, each with the chance that it and those before it are right."""
        siblings = [(one._text, one._output_start) for one in running if one.group is self.group and one is not self]
        text, end, length = self._longest_match([(self._text, 0), *siblings, (self.group.finished, 0)])
        following = text[end : end + most].partition(_END)[0]
        if text is self._text:  # a match that runs into the present is a loop
            following = (following * most)[:most]
        if following:
            self._last_guess = len(self._text), ord(following[0]), _chance_after(length)
        chance = min(1, (self._hits + 1) / (self._expected_hits + 1))
        for matched, character in enumerate(following, start=length):
            chance *= _chance_after(matched)
            yield ord(character), chance

    def _longest_match(self, sources: Iterable[tuple[str, int]]) -> tuple[str, int, int]:
        """The first text that has it from the given place on, where its latest one ends there, and its length."""
        match, lengths = ("", 0, 0), iter(_MATCH_LENGTHS)
        ending = self._text[-next(lengths) :]
        for text, first in sources:
            while (start := text.rfind(ending, first, -1)) >= 0:
                match = text, start + len(ending), len(ending)
                if not (length := next(lengths, 0)):
                    return match
                ending = self._text[-length:]
        return match


def _chance_after(matched: int) -> float:
    return matched / (matched + _EVEN_ODDS)


def _output_start(sequence: Sequence) -> int:
    """With enough of the prompt for the longest match."""
    return max(0, len(sequence.prompt) - _MATCH_LENGTHS[-1])


def _text_of(tokens: list[int]) -> str:
    """One character per token, for the sake of str's search."""
    return "".join([chr(token % sys.maxunicode) for token in tokens])
