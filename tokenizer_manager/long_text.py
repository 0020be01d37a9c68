"""Tokenizes a long text in overlapping windows, to the same tokens as in one piece.

The tokenizer takes some 200 bytes of memory for each byte that it is given, and cannot be stopped halfway.

A cut changes the tokens next to it. So two windows are joined only at a stretch of their overlap, away from both cuts,
where they have the very same tokens. If they differ there, the first window is made wider.
"""

import bisect
import re
from collections.abc import Iterator
from operator import itemgetter
from typing import NamedTuple

import tokenizers

from samebit.base.errors import InvalidRequest

_WINDOW = 1 << 13  # characters
_MARGIN = 1 << 8  # between a cut and the tokens that are compared, which span twice as much
_WIDEST = 1 << 19  # bytes
# Pre-tokenizers split a run of digits or of blanks by how it ends, however far off that is.
_ENDS_A_RUN = re.compile(r"[^\s\d]|\s\d|\d\s")


class Tokens(NamedTuple):
    """Consecutive tokens, and the characters that each comes from."""

    ids: list[int]
    spans: list[tuple[int, int]]

    def starting(self, first: int, end: int) -> "Tokens":
        """Those that start in this range of characters."""
        within = slice(*(bisect.bisect_left(self.spans, at, key=itemgetter(0)) for at in (first, end)))
        return Tokens(self.ids[within], self.spans[within])


class TooManyTokens(Exception):
    """A text that was found to have more tokens than its reader will take."""


def tokenize(tokenizer: tokenizers.Tokenizer, text: str, most: int) -> Iterator[Tokens]:
    """Without special tokens. Raises TooManyTokens as soon as a window shows that there are far more than `most`."""

    def window(first: int, end: int) -> Tokens:
        # Unlike `encode`, the batch form lets go of the GIL.
        [encoding] = tokenizer.encode_batch([text[first:end]], add_special_tokens=False)
        return Tokens(encoding.ids, [(first + start, first + stop) for start, stop in encoding.offsets])

    start, done, end = 0, 0, _WINDOW  # of the present window, of what has been given out, and of that window again
    current = window(start, end)
    while end < len(text):
        seam = end - 3 * _MARGIN, end - _MARGIN
        settled = current.starting(done, seam[0])
        if len(settled.ids) > most + _MARGIN:
            raise TooManyTokens
        # A run of one character is split from its left, so the next window has to begin where a token does.
        before = settled.starting(done, seam[0] - _MARGIN).spans
        following = window(cut := before[-1][0], end + _WINDOW) if before and _ENDS_A_RUN.search(text, *seam) else None
        if following and (shared := current.starting(*seam)).ids and shared == following.starting(*seam):
            yield settled
            most -= len(settled.ids)
            start, done, end, current = cut, seam[0], end + _WINDOW, following
        else:
            end += end - start
            if len(text[start:end].encode()) > _WIDEST:
                run = "a run of digits, of blanks or of one character"
                raise InvalidRequest(
                    f"a text has {run} that is too long to tokenize: over {_WIDEST // 2} bytes", "prompt"
                )
            current = window(start, end)
    yield current.starting(done, len(text) + 1) if done else current
