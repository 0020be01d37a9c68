"""Prompt lookup: guesses that a sequence goes on as it did the last time that it ended in the same tokens.

A draft only adds rows to a step. Each token is still drawn as it would be without, and a row is used only if the draws
before it gave the draft's tokens. So speculation changes no bit, at any temperature.
"""

import sys

from samebit.scheduler.batching.kv_manager import KVManager
from samebit.scheduler.batching.sequence import Sequence

_SPARE_ROWS = 12  # up to about so many rows, a step mostly waits for the weights, and one more costs little
_MATCH_LENGTHS = (3, 6, 12)  # a draft is as long as the match that it rests on


class _Lookup:
    def __init__(self) -> None:
        self._text = ""  # one character per token, for the sake of str's search
        self._doubt = 0  # how many drafts in a row were wrong from their first token
        self._last_guess: tuple[int, int] | None = None  # a position, and its token

    def draft(self, tokens: list[int], limit: int) -> list[int]:
        self._text += "".join(chr(token % sys.maxunicode) for token in tokens[len(self._text) :])
        if self._last_guess and self._last_guess[0] < len(tokens):  # preemption may have dropped that token's draw
            position, guess = self._last_guess
            self._doubt = 0 if tokens[position] == guess else self._doubt + 1
        source, length = self._longest_match()
        # A guess is made and judged even while it is not trusted, so that trust can return at no cost.
        self._last_guess = (len(tokens), tokens[source]) if length else None
        period = len(tokens) - source
        return [tokens[source + i % period] for i in range(min(length >> self._doubt, limit))]

    def _longest_match(self) -> tuple[int, int]:
        """Where the latest one ends, and its length."""
        text, match = self._text, (0, 0)
        for length in _MATCH_LENGTHS:
            if (start := text.rfind(text[-length:], 0, -1)) < 0:
                break
            match = start + length, length
        return match


class Speculator:
    """The source of draft tokens for the sequences of a small step."""

    def __init__(self, kv_manager: KVManager, enabled: bool) -> None:
        self.drafted = 0  # tokens
        self.accepted = 0
        self._kv_manager = kv_manager
        self._enabled = enabled
        self._lookups: dict[Sequence, _Lookup] = {}

    def drafts(self, plan: dict[Sequence, int]) -> dict[Sequence, list[int]]:
        """For a step that has rows to spare. The sequences get the pages for them."""
        share = _SPARE_ROWS // len(plan) - 1
        if not (self._enabled and share > 0 and all(sequence.decoding for sequence in plan)):
            return {}
        drafts = {}
        for sequence in plan:
            # Trying out a draft on a matcher could change when it reaches llguidance's limits.
            if sequence.request.grammar is None:
                lookup = self._lookups.setdefault(sequence, _Lookup())
                awaited = int(sequence.awaits_token)  # the first guess is for that one, which has its row already
                draft = lookup.draft(sequence.tokens, min(share + awaited, sequence.tokens_left - 1))[awaited:]
                if draft and self._kv_manager.reserve(sequence, spare=len(plan), ahead=len(draft)):
                    drafts[sequence] = draft
                    self.drafted += len(draft)
        return drafts

    def forget(self, sequence: Sequence) -> None:
        self._lookups.pop(sequence, None)
