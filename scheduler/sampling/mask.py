"""Which tokens a choice may draw next: min_tokens, allowed_token_ids, banned words and the grammar, as one mask."""

import functools
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from samebit.protocol.messages import Generate
from samebit.scheduler.grammar.interface import Mask, Reply
from samebit.scheduler.sampling.bad_words import BadWords

_Bits = NDArray[np.uint8]


class TokenMask:
    """A request's rules for which tokens may be drawn. Its tables are made when they are first needed."""

    def __init__(self, request: Generate, vocab_size: int) -> None:
        self._request = request
        self._vocab_size = vocab_size
        self._bad_words = BadWords(request.banned) if request.banned else None

    @property
    def restricts(self) -> bool:
        """Whether it ever rules out a token without a grammar."""
        params = self._request.params
        return bool(params.min_tokens or self._bad_words or params.allowed_token_ids is not None)

    def after(self, output: list[int], grammar: Reply | None) -> _Bits | None:
        """One bit per token id, or None if every token may follow. It is not to be written to."""
        too_short = len(output) < self._request.params.min_tokens
        banned = list(self._bad_words.after(output)) if self._bad_words else []
        if not (grammar or too_short or banned):
            return self._always

        allowed = self._of_grammar(grammar, too_short) if grammar else ~self._end if too_short else self._all.copy()
        for places, kept in banned:
            allowed[places] &= kept
        allowed &= self._all if self._always is None else self._always
        return allowed

    def _of_grammar(self, grammar: Reply, too_short: bool) -> _Bits:
        if not isinstance(grammar, Mask):
            return np.zeros_like(self._all)
        allowed = np.frombuffer(grammar.bits, np.uint8, len(self._all)) & self._all_but_eos
        if too_short and allowed.any():  # min_tokens gives way to a grammar that is complete
            return allowed & ~self._end
        return allowed | self._end if grammar.may_end else allowed

    @functools.cached_property
    def _always(self) -> _Bits | None:
        only, never = self._request.params.allowed_token_ids, self._bad_words.completing if self._bad_words else []
        if only is None and not never:
            return None
        return (self._all if only is None else self._bits(only)) & ~self._bits(never)

    @functools.cached_property
    def _all(self) -> _Bits:
        return np.packbits(np.ones(self._vocab_size, np.bool_), bitorder="little")

    @functools.cached_property
    def _end(self) -> _Bits:
        return self._bits(self._request.end_tokens)

    @functools.cached_property
    def _all_but_eos(self) -> _Bits:
        return self._all & ~self._bits({*self._request.end_tokens} - {*self._request.params.stop_token_ids})

    def _bits(self, tokens: Iterable[int]) -> _Bits:
        flags = np.zeros(self._vocab_size, np.bool_)
        flags[np.fromiter(tokens, np.intp)] = True
        return np.packbits(flags, bitorder="little")
