"""Tokenizes a long text in overlapping windows, to the same tokens as in one piece.

The tokenizer takes some 200 bytes of memory for each byte that it is given, and cannot be stopped halfway.

A cut changes the tokens next to it. So two windows are joined only at a stretch of their overlap, away from both cuts,
where they have the very same tokens. If they differ there, the first window is made wider.
"""

import bisect
import functools
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import tokenizers

from samebit.base.errors import InvalidRequest

_WINDOW = 1 << 13  # characters
_MARGIN = 1 << 8  # between a cut and the tokens that are compared, which span twice as much
_WIDEST = 1 << 19  # bytes
# Pre-tokenizers split a run of digits or of blanks by how it ends, however far off that is.
_ENDS_A_RUN = re.compile(r"[^\s\d]|\s\d|\d\s")


class Tokens(NamedTuple):
    """Consecutive tokens, and the characters that each comes from. The spans are made as they are read, once."""

    ids: list[int]
    spans: Iterable[tuple[int, int]]


class _Window:
    """The tokens of a stretch of the text.

    Their spans stay in the library's memory. As objects they would take megabytes, which Python seldom gives back.
    """

    def __init__(self, tokenizer: tokenizers.Tokenizer, text: str, first: int, end: int) -> None:
        # Unlike `encode`, the batch form lets go of the GIL.
        [self._encoding] = tokenizer.encode_batch([text[first:end]], add_special_tokens=False)
        self.first, self._ids = first, self._encoding.ids

    def span(self, number: int) -> tuple[int, int]:
        span = self._encoding.token_to_chars(number)
        assert span is not None
        return self.first + span[0], self.first + span[1]

    def starting(self, first: int, end: int) -> range:
        """The numbers of the tokens that start in this range of characters."""
        return range(*(bisect.bisect_left(range(len(self._ids)), (at, 0), key=self.span) for at in (first, end)))

    def tokens(self, numbers: range | None = None) -> Tokens:
        numbers = range(len(self._ids)) if numbers is None else numbers
        return Tokens(self._ids[numbers.start : numbers.stop], map(self.span, numbers))

    def agrees(self, other: "_Window", first: int, end: int) -> bool:
        """Whether both have the same tokens in this range of characters, and any at all."""
        own, theirs = (one.tokens(one.starting(first, end)) for one in (self, other))
        return bool(own.ids) and own.ids == theirs.ids and [*own.spans] == [*theirs.spans]


class TooManyTokens(Exception):
    """A text that was found to have more tokens than its reader will take."""


def tokenize(tokenizer: tokenizers.Tokenizer, text: str, most: int) -> Iterator[Tokens]:
    """Without special tokens. Raises TooManyTokens as soon as a window shows that there are far more than `most`."""
    window = functools.partial(_Window, tokenizer, text)
    done, end = 0, _WINDOW  # of what has been given out, and of the present window
    current = window(0, end)
    while end < len(text):
        seam = end - 3 * _MARGIN, end - _MARGIN
        settled = current.starting(done, seam[0])
        if len(settled) > most + _MARGIN:
            raise TooManyTokens
        # A run of one character is split from its left, so the next window has to begin where a token does.
        before = current.starting(done, seam[0] - _MARGIN)
        may_cut = before and _ENDS_A_RUN.search(text, *seam)
        if may_cut and current.agrees(following := window(current.span(before[-1])[0], end + _WINDOW), *seam):
            yield current.tokens(settled)
            most -= len(settled)
            done, end, current = seam[0], end + _WINDOW, following
        else:
            end += end - current.first
            if len(text[current.first : end].encode()) > _WIDEST:
                run = "a run of digits, of blanks or of one character"
                raise InvalidRequest(
                    f"a text has {run} that is too long to tokenize: over {_WIDEST // 2} bytes", "prompt"
                )
            current = window(current.first, end)
    yield current.tokens(current.starting(done, len(text) + 1) if done else None)
