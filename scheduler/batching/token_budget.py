"""How many tokens each sequence of a batch computes in one step."""

import math

from samebit.base.integers import ceil_div
from samebit.scheduler.batching.sequence import Sequence


class TokenBudget:
    """One step's tokens. Each decode gets one, and the prefills share a fixed number in order of priority.

    A prompt that needs several whole steps takes only half of what is left, so that shorter ones behind it get on. With
    512 tokens, prompts of 2,000 and 100 take 256 and 100. The 156 that nobody took then go to the first as well.
    """

    def __init__(self, prefill_tokens: int) -> None:
        self._whole = self._left = prefill_tokens
        self._plan: dict[Sequence, int] = {}
        self._first_long: Sequence | None = None
        self._shortest_long = math.inf  # what a long prompt leaves is only for shorter ones

    def has_room_for(self, prompt_tokens: int) -> bool:
        return self._left > 0 and prompt_tokens < self._shortest_long

    def add_decode(self, sequence: Sequence) -> None:
        if sequence.sampler.matcher and sequence.awaits_mask():
            return
        if not sequence.in_flight or sequence.tokens_left > 1:  # or else its last token is on its way
            self._plan[sequence] = 1

    def add_prefill(self, sequence: Sequence) -> None:
        if sequence.awaits_mask():
            return
        if sequence.runs_ahead:
            self._plan[sequence] = 1
        elif not sequence.awaits_token:
            self._add_chunk(sequence, sequence.uncomputed - sequence.in_flight)

    def finish(self) -> dict[Sequence, int]:
        if self._first_long:
            self._plan[self._first_long] += self._left
        return self._plan

    def _add_chunk(self, sequence: Sequence, needed: int) -> None:
        if not self.has_room_for(needed):
            return
        self._plan[sequence] = min(needed, self._left)
        if needed > self._whole:
            self._plan[sequence], self._shortest_long = ceil_div(self._left, 2), needed
            self._first_long = self._first_long or sequence
        self._left -= self._plan[sequence]
