"""Which tokens a choice may draw next: min_tokens, allowed_token_ids, banned words and the grammar, as one mask."""

import numpy as np
from numpy.typing import NDArray

from samebit.protocol.messages import Generate
from samebit.scheduler.sampling.grammar import Matcher


class TokenMask:
    """A request's rules for which tokens may be drawn."""

    def __init__(self, request: Generate, vocab_size: int, grammar: Matcher | None) -> None:
        params = request.params
        self.grammar = grammar
        self._vocab_size = vocab_size
        self._min_tokens = params.min_tokens
        self._end_tokens = list(request.end_tokens)
        self._eos_tokens = list({*request.end_tokens} - {*params.stop_token_ids})
        self._only = None if params.allowed_token_ids is None else np.array(params.allowed_token_ids)
        self._banned = [(list(run[:-1]), run[-1]) for run in request.banned]

    def after(self, output: list[int], matcher: Matcher | None) -> NDArray[np.uint8] | None:
        """One bit per token id, or None if every token may follow."""
        too_short = len(output) < self._min_tokens
        banned = [last for start, last in self._banned if not start or output[-len(start) :] == start]
        if not (matcher or too_short or banned or self._only is not None):
            return None

        if matcher:
            allowed = matcher.next_tokens()
            allowed[self._eos_tokens] = False
            too_short = too_short and bool(allowed.any())  # min_tokens gives way to a grammar that is complete
            allowed[self._end_tokens] |= matcher.may_end
        else:
            allowed = np.ones(self._vocab_size, np.bool_)
        allowed[banned + self._end_tokens if too_short else banned] = False
        if self._only is not None:
            kept = allowed[self._only]
            allowed[:] = False
            allowed[self._only] = kept
        return np.packbits(allowed, bitorder="little")
